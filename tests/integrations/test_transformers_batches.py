"""Which of the Trainer's batches are split when memory runs out, and which are not."""

from functools import wraps

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models

from autopilot.integrations.transformers import AutopilotCallback
from tests.integrations import kit
from tests.integrations.kit import QUIET, Job

TOKENS = torch.randint(3, 32, (16, 2, 6), generator=torch.Generator().manual_seed(0)).tolist()
LLAMA = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "pad_token_id": 0}
LLAMA |= {"num_hidden_layers": 1, "num_attention_heads": 2}


def fail_once(module):
    def fail(*_):
        handle.remove()
        raise torch.OutOfMemoryError("CUDA out of memory")

    handle = module.register_forward_pre_hook(fail)


def train_with_trl(kind, config, model, rows, *callbacks):
    kit.reset_accelerate()
    words = Tokenizer(models.WordLevel({str(i): i for i in range(32)}, unk_token="1"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="2"
    )
    settings = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.3, "use_cpu": True}
    settings |= {"bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
    arguments = config("saved", report_to="none", disable_tqdm=True, **settings)
    data = Dataset.from_list(rows)
    given = {"train_dataset": data, "processing_class": tokenizer, "callbacks": [*callbacks]}
    kind(model, arguments, **given).train()
    return kit.weights(model)


def test_chosen_and_rejected_rows_give_the_same_update():
    def train(callback):
        torch.manual_seed(0)
        config = transformers.LlamaConfig(**LLAMA, num_labels=1)
        model = transformers.LlamaForSequenceClassification(config)
        if callback:
            fail_once(model.score)
        rows = [{"chosen_ids": good, "rejected_ids": bad} for good, bad in TOKENS]
        return train_with_trl(trl.RewardTrainer, trl.RewardConfig, model, rows, *callback)

    callback = AutopilotCallback(QUIET)
    torch.testing.assert_close(train([callback]), train([]), atol=1e-6, rtol=1e-5)
    (decision,) = callback.pilot.decisions
    assert decision.effects["micro_batch"] is None and "recomputation" in decision.effects


def test_supervised_fine_tuning_is_split_and_gives_the_same_update():
    def llama():
        torch.manual_seed(0)
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA))

    rows = [{"input_ids": ids[: 3 + i % 4]} for i, (ids, _) in enumerate(TOKENS)]
    whole = train_with_trl(trl.SFTTrainer, trl.SFTConfig, llama(), rows)
    model, callback = llama(), AutopilotCallback(QUIET)
    fail_once(model.model.norm)
    split = train_with_trl(trl.SFTTrainer, trl.SFTConfig, model, rows, callback)
    assert kit.decided(callback.pilot) == [(1, "oom", ["halve_batch"])]
    torch.testing.assert_close(split, whole, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize(
    ("extra", "split_batches"), [({"pixel_values": torch.zeros(64, 12)}, True), ({}, False)]
)
def test_a_batch_that_is_not_row_wise_is_not_split(extra, split_batches):
    def with_extra(*args, **kwargs):
        def collate(rows):
            return torch.utils.data.default_collate(rows) | extra

        return transformers.Trainer(*args, data_collator=collate, **kwargs)

    def prepare(net):
        forward = net.forward
        net.forward = wraps(forward)(lambda pixel_values=None, **inputs: forward(**inputs))
        net.last.register_forward_hook(lambda module, args, output: rows.add(len(output)))
        fail_once(net.middle)

    callback, rows = AutopilotCallback(QUIET, split_batches=split_batches), set()
    kit.Transformers().train(Job(2, prepare=prepare), callback, trainer=with_extra)
    assert kit.decided(callback.pilot) == [(1, "oom", ["halve_batch"])] and rows == {8}
