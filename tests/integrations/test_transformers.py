import json
import weakref
from pathlib import Path

import peft
import pytest
import torch
import transformers

from autopilot._torch.tensors import tensors_in
from autopilot.integrations.transformers import AutopilotCallback
from tests.integrations import kit
from tests.integrations.kit import QUIET, Job


def gpt():
    torch.manual_seed(0)
    still = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    size = {"vocab_size": 32, "n_positions": 12, "n_embd": 16, "n_layer": 2, "n_head": 2}
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**size, **still, **tokens))


def texts():
    """Rows with very different numbers of labels, some with none."""
    ids = torch.randint(32, (64, 12), generator=torch.Generator().manual_seed(0))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(12) >= 5 * i % 13, -100)}
        for i, row in enumerate(ids)
    ]


def train(model, *callbacks, kind=transformers.Trainer, resume=None, **settings):
    kit.reset_accelerate()
    usual = {"max_steps": 3, "gradient_accumulation_steps": 2, "logging_steps": 1}
    usual |= {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments("saved", **usual | settings)
    trainer = kind(model, arguments, train_dataset=texts(), callbacks=[*callbacks])
    trainer.train(resume)
    return trainer


def logged(trainer, name):
    return [row[name] for row in trainer.state.log_history if name in row]


class IgnoringTheCount(transformers.Trainer):
    """The usual way to write a loss of one's own. It is a mean, whatever the Trainer expects."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logits = model(inputs["input_ids"]).logits[:, :-1]
        return torch.nn.functional.cross_entropy(logits.transpose(1, 2), inputs["labels"][:, 1:])


def test_a_language_model_keeps_its_bits_and_its_log():
    settings = {"learning_rate": 0.01, "weight_decay": 0.1, "max_grad_norm": 0.3}
    plain = train(gpt(), **settings)
    callback = AutopilotCallback(QUIET)
    watched = train(gpt(), callback, **settings, save_strategy="steps", save_steps=2)
    assert torch.equal(kit.weights(watched.model), kit.weights(plain.model))
    assert logged(watched, "grad_norm") == logged(plain, "grad_norm")
    assert min(logged(plain, "grad_norm")) > 0.3
    for name in ("loss", "grad_norm"):
        assert kit.series(callback.pilot, name) == pytest.approx(logged(plain, name), rel=1e-5)
    assert vars(watched).keys() == vars(plain).keys()

    saved = Path("saved/checkpoint-2")
    assert torch.load(saved / "training_args.bin", weights_only=False).max_grad_norm == 0.3
    state = json.loads((saved / "trainer_state.json").read_text())
    assert json.loads(state["stateful_callbacks"]["autopilot"])["step"] == 2


@pytest.mark.parametrize("kind", [transformers.Trainer, IgnoringTheCount])
def test_a_split_batch_is_weighed_by_its_tokens(kind):
    def fail(_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def limit(module, args, output):
        calls.append(len(output))
        if len(calls) > 1 and len(output) > 2:
            output.register_hook(fail)

    calls = []
    settings = {"kind": kind, "optim": "sgd", "learning_rate": 0.3, "max_grad_norm": 0}
    whole = train(gpt(), **settings)
    model, callback = gpt(), AutopilotCallback(QUIET)
    model.transformer.h[0].mlp.register_forward_hook(limit)
    split = train(model, callback, **settings)
    assert [d.actions for d in callback.pilot.decisions] == [["halve_batch"]] * 2
    torch.testing.assert_close(kit.weights(model), kit.weights(whole.model), atol=1e-6, rtol=1e-5)
    assert logged(split, "loss") == pytest.approx(logged(whole, "loss"), rel=1e-5)


def test_lora_snapshots_only_the_adapters_and_rolls_them_back():
    class Saboteur(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 1:
                store = callback.pilot.updates.snapshots.store
                self.held = sum(t.numel() for t in tensors_in(store.get(0)["weights"]))
                adapters[0].data.fill_(torch.nan)

    lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(gpt(), lora)
    adapters = [p for p in model.parameters() if p.requires_grad]
    callback, saboteur = AutopilotCallback(QUIET), Saboteur()
    train(model, callback, saboteur)
    assert saboteur.held == sum(p.numel() for p in adapters) < kit.weights(model).numel() / 20
    assert [d.restored_step for d in callback.pilot.decisions] == [0]
    assert kit.weights(model).isfinite().all()


@pytest.mark.parametrize("monitor", ["eval_accuracy", "val_accuracy"])
def test_evaluation_metrics_go_by_either_name(monitor):
    class Scored(transformers.Trainer):
        def evaluation_loop(self, *args, **kwargs):
            output = super().evaluation_loop(*args, **kwargs)
            output.metrics["eval_accuracy"] = 1 / self.state.global_step
            output.metrics["eval_report"] = {"not": "a number"}
            output.metrics["eval_loss"] = 1.0  # overfitting waits while any metric improves
            return output

    callback = AutopilotCallback(
        QUIET | {"defaults": "bold", "detectors": {"overfitting": {"monitor": monitor}}}
    )
    framework = kit.Transformers()
    framework.train(Job(40, validate_every=2), callback, trainer=Scored)
    assert callback.pilot.decisions[0].restored_step == 2
    assert framework.steps == 8
    assert set(kit.observed(callback.pilot, "eval")[0].metrics) == {
        monitor,
        "val_accuracy",
        "val_loss",
    }
    assert "eval_loss" in framework.trainer.evaluate()  # with the pilot closed


def test_the_callback_survives_restore_callback_states():
    settings = {"save_strategy": "steps", "save_steps": 2}
    train(gpt(), AutopilotCallback(QUIET), **settings)
    callback = AutopilotCallback(QUIET)
    settings["restore_callback_states_from_checkpoint"] = True
    train(gpt(), callback, resume="saved/checkpoint-2", **settings)
    assert callback.pilot.steps == 3


def test_a_subclass_that_clips_for_itself_still_does():
    class ByValue(transformers.Trainer):
        def _clip_grad_norm(self, model):
            torch.nn.utils.clip_grad_value_(model.parameters(), 1e-3)

    job, framework = Job(4, clip=1.0, sgd=True), kit.Transformers()
    plain = kit.weights(framework.train(job, trainer=ByValue))
    guarded = kit.weights(framework.train(job, AutopilotCallback(QUIET), trainer=ByValue))
    assert torch.equal(guarded, plain)


def test_a_hopeless_trial_does_not_end_a_search_and_no_trial_keeps_its_memory():
    class Watcher(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            left_over.append(sum(tensor() is not None for tensor in held))

        def on_step_end(self, args, state, control, model, optimizer, **kwargs):
            tensors = [model.last.weight, *optimizer.state.get(model.last.weight, {}).values()]
            held.extend(map(weakref.ref, tensors))

        def on_train_end(self, args, state, control, **kwargs):
            pilots.append(callback.pilot)

    def model_init(trial):
        net = Job().build()
        if trial and trial.number == 1:
            net.last.register_forward_hook(lambda module, args, output: output * torch.nan)
        return net

    held, left_over, pilots = [], [], []
    callback = AutopilotCallback(
        QUIET | {"policies": {"when": "nan", "do": "rollback", "limit": 1}}
    )
    kit.reset_accelerate()
    settings = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    trainer = transformers.Trainer(
        args=transformers.TrainingArguments("saved", max_steps=6, **settings),
        model_init=model_init,
        train_dataset=kit.rows(64, 0),
        eval_dataset=kit.VALIDATION,
        callbacks=[Watcher(), callback],
    )
    best = trainer.hyperparameter_search(lambda trial: {}, lambda m: m["eval_loss"], n_trials=3)
    assert [pilot.summary().status for pilot in pilots] == ["finished", "gave_up", "finished"]
    assert best.run_id != "1"
    assert left_over == [0, 0, 0]
