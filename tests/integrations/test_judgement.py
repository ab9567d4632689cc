"""The tests against a snapshot, and the notice of deliberate changes, under both trainers."""

import copy

import lightning
import pytest
import torch
import torchmetrics
import transformers
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch import nn

from autopilot import journal
from autopilot.records import Note
from tests.integrations import kit
from tests.integrations.kit import QUIET, Job
from tests.integrations.test_out_of_memory import short_of_memory

ALERTS = QUIET | {
    "policies": {"when": ["loss_spike", "divergence", "gradient_explosion"], "do": "alert"}
}


def scrambled(**settings):
    def scramble(net):
        net.last.weight.copy_(8 * net.last.weight.roll(1, 0))

    return Job(**{"steps": 85, "lr": 0.003, "damage": scramble} | settings)


def with_batch_norm(net):
    net.first = nn.Sequential(net.first, nn.BatchNorm1d(48))


def gains(pilot):
    tests = (seen.facts for seen in kit.observed(pilot, "test"))
    return [facts["paired_gain"] for facts in tests if "paired_gain" in facts]


def assert_same_state(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_finite_damage_is_confirmed_by_the_paired_test_and_rolled_back(trainer, accumulate):
    callback = trainer.Callback(QUIET)
    net = trainer.train(scrambled(accumulate=accumulate), callback)
    (rollback,) = (d for d in callback.pilot.decisions if d.restored_step is not None)
    assert rollback.evidence["cause"] == "weights" and rollback.restored_step < 65
    # The snapshot has about the normal loss, so the gain is the rise, on the reported scale.
    losses, tests = kit.series(callback.pilot, "loss"), kit.observed(callback.pilot, "test")
    assert tests[-1].facts["paired_gain"] == pytest.approx(losses[tests[-1].step - 1], rel=0.35)
    assert rollback.evidence["paired_gain"] > 1
    assert kit.validation_loss(net) < 0.3 and kit.replays(callback.pilot)


def test_a_split_batch_gives_the_gain_of_the_whole(trainer):
    whole, split = trainer.Callback(ALERTS), trainer.Callback(ALERTS)
    job = scrambled(dropout=0.0, sgd=True, lr=0.1)
    trainer.train(job, whole)
    job.prepare = short_of_memory("forward", 3, from_call=60)  # after the same snapshot
    trainer.train(job, split)
    assert "oom" in {decision.detector for decision in split.pilot.decisions}
    assert gains(whole.pilot) and gains(split.pilot) == pytest.approx(gains(whole.pilot), rel=1e-3)


def test_a_change_of_task_keeps_its_bits(trainer):
    def prepare(net):
        net.flipped = False
        flip = lambda net, _, batch: ((), batch | {"labels": batch["labels"] ^ net.flipped})  # noqa: E731
        net.register_forward_pre_hook(flip, with_kwargs=True)

    job = Job(90, lr=0.003, prepare=prepare)
    job.after_step = lambda net, step: setattr(net, "flipped", step >= 65)
    callback = trainer.Callback(QUIET)
    assert_same_state(trainer.train(job, callback), trainer.train(job))
    assert kit.observed(callback.pilot, "test")
    assert not any(decision.intervention for decision in callback.pilot.decisions)


class Bookkeeping(kit.Module):
    def __init__(self, job):
        super().__init__(job)
        self.mean, self.seen = torchmetrics.MeanMetric(), torchmetrics.CatMetric()
        self.outputs, self.rows, self.calls, self.logged = [], torch.zeros(()), 0, []

    def training_step(self, batch, batch_idx):
        labels = batch.pop("labels")
        loss = self.net(batch["x"].mul_(2), labels)["loss"]
        self.mean.update(loss.detach())
        self.seen.update(loss.detach())
        self.outputs.append(loss.item())
        self.rows += len(labels)
        self.calls += 1
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=len(labels))
        return loss

    def on_train_epoch_end(self):
        self.logged.append({key: float(v) for key, v in self.trainer.callback_metrics.items()})


def test_lightnings_logs_metrics_and_counters_show_no_trace():
    def train(*callbacks):
        framework = kit.Lightning()
        framework.train(scrambled(prepare=with_batch_norm), *callbacks, module=Bookkeeping)
        module = framework.trainer.lightning_module
        metrics = float(module.mean.compute()), module.seen.compute().tolist()
        progress = framework.trainer.fit_loop.epoch_loop.state_dict()
        kept = module.outputs, float(module.rows), module.calls, module.logged
        return module.net, (metrics, progress, kept, torch.get_rng_state().tolist())

    callback = kit.Lightning.Callback(ALERTS)
    (net, guarded), (plain_net, plain) = train(callback), train()
    assert max(gains(callback.pilot)) > 1 and guarded == plain
    assert_same_state(net, plain_net)
    assert "wrong_mode" not in {d.detector for d in callback.pilot.decisions}


class Counting(transformers.Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.rows, self.by_mode = 0, {"train": {"loss": []}}

    def compute_loss(self, model, inputs, **kwargs):
        loss = super().compute_loss(model, inputs, **kwargs)
        self.rows += len(inputs["x"])
        self.by_mode["train"]["loss"].append(loss.item())
        self.log({"own": loss.item()})
        return loss


def test_the_trainers_logs_and_counters_show_no_trace():
    def train(*callbacks):
        framework = kit.Transformers()
        net = framework.train(scrambled(prepare=with_batch_norm), *callbacks, trainer=Counting)
        own = framework.trainer
        logs = own.state.log_history[:-1]  # the last has timings
        return net, (own.rows, own.by_mode, logs, torch.get_rng_state().tolist())

    callback = kit.Transformers.Callback(ALERTS)
    (net, guarded), (plain_net, plain) = train(callback), train()
    assert max(gains(callback.pilot)) > 1 and guarded == plain
    assert_same_state(net, plain_net)


def test_a_trainer_with_a_step_of_its_own_gets_the_gradient_test_only():
    class OwnStep(transformers.Trainer):
        def training_step(self, *args):
            calls.append(self.state.global_step)
            return super().training_step(*args)

    calls, callback = [], kit.Transformers.Callback(QUIET)
    kit.Transformers().train(scrambled(), callback, trainer=OwnStep)
    assert calls == list(range(85))
    assert [d.evidence["cause"] for d in callback.pilot.decisions if d.restored_step] == ["weights"]


class Swapping(lightning.Callback):
    """Validates other weights through `load_state_dict`, as many recipes for an average do."""

    def on_validation_start(self, trainer, module):
        self.trained = copy.deepcopy(module.state_dict())
        module.load_state_dict({name: 0.9 * value for name, value in self.trained.items()})

    def on_validation_end(self, trainer, module):
        module.load_state_dict(self.trained)


def assert_no_change(pilot):
    notes = [r.message for r in journal.read(pilot.run_dir) if isinstance(r, Note)]
    assert kit.observed(pilot, "change") == [] and not any("baseline" in note for note in notes)


@pytest.mark.parametrize("averaging", [Swapping, lambda: EMAWeightAveraging(decay=0.5)])
def test_the_swaps_of_an_average_are_no_change(averaging):
    callback = kit.Lightning.Callback(QUIET)
    kit.Lightning().train(kit.overfitting(validate_every=12), callback, averaging())
    assert_no_change(callback.pilot)
    losses = {seen.step: seen.metrics["val_loss"] for seen in kit.observed(callback.pilot, "eval")}
    assert callback.pilot.summary().best_step == min(losses, key=losses.get)


def test_a_resume_and_the_load_of_the_best_model_are_no_change(trainer):
    settings = {"load_best_model_at_end": True} if isinstance(trainer, kit.Transformers) else {}
    job = Job(8, validate_every=4, save_every=4, settings=settings)
    trainer.train(job, trainer.Callback(QUIET, "run"))
    job.steps, job.resume_from = 16, 8
    trainer.train(job, callback := trainer.Callback(QUIET, "run"))
    assert_no_change(callback.pilot)
    assert callback.pilot.steps == 16 and callback.pilot.best_state_dict() is not None
