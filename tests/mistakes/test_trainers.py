"""Mistakes are named under both trainers too."""

import pytest
import torch
import transformers

from autopilot.integrations.transformers import AutopilotCallback
from benchmarks.mistakes import runner, tasks
from tests import toy


@pytest.mark.parametrize(
    "name",
    [
        *("DetachedBranch", "OneCycleNeverStepped"),
        *("ViewForPermute", "KeysWithPrefix", "TrunkDetachedInTheLoop"),
    ],
)
def test_under_lightning(name):
    [decision] = runner.run(name, "lightning", ".").named
    assert decision.detector == runner.CASES[name].detector


def test_under_the_hugging_face_trainer():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).bfloat16()
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(20, (32, 8))]
    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=2, num_train_epochs=1, lr_scheduler_type="constant"
    )
    callback = AutopilotCallback(toy.QUIET)
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[callback]).train()
    [decision] = callback.pilot.decisions
    assert decision.detector == "lost_updates" and "ln_1.weight" in decision.message


def test_labels_shifted_twice_under_the_hugging_face_trainer():
    rows = [{"input_ids": ids[:-1], "labels": ids[1:]} for ids in tasks.TEXT[:64]]
    arguments = transformers.TrainingArguments("out", num_train_epochs=1)
    callback = AutopilotCallback(toy.QUIET)
    transformers.Trainer(tasks.gpt2(), arguments, train_dataset=rows, callbacks=[callback]).train()
    [decision] = callback.pilot.decisions
    assert (decision.detector, decision.evidence["offset"]) == ("data_misuse", 2)
