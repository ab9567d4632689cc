import pickle
import signal

import pytest
import torch

from autopilot.integrations.lightning import AutopilotCallback
from tests import toy
from tests.integrations import kit
from tests.integrations.kit import QUIET, Job


@pytest.fixture
def lightning():
    return kit.Lightning()


def logging_as(name):
    class Module(kit.Module):
        def validation_step(self, batch, batch_idx):
            self.log(name, self.net(**batch)["loss"])

    return Module


class Manual(kit.Module):
    def __init__(self, job):
        super().__init__(job)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.net(**batch)["loss"])
        self.optimizers().step()


def test_a_stop_overrides_min_steps_for_this_fit_only(lightning):
    callback = AutopilotCallback(QUIET | {"defaults": "bold"})
    lightning.train(kit.overfitting(settings={"min_steps": 200, "min_epochs": 40}), callback)
    assert lightning.steps == callback.pilot.decisions[0].step < 100
    assert (lightning.trainer.min_steps, lightning.trainer.min_epochs) == (200, 40)


@pytest.mark.parametrize("name", ["val/loss", "valid_loss", "loss"])
def test_usual_names_for_the_validation_loss_are_understood(lightning, name):
    callback = AutopilotCallback(QUIET)
    net = lightning.train(Job(2, validate_every=2), callback, module=logging_as(name))
    assert kit.series(callback.pilot, "val_loss", "eval") == [kit.validation_loss(net)]


def test_a_validation_without_a_loss_is_pointed_out(lightning):
    callback = AutopilotCallback(QUIET)
    lightning.train(Job(2, validate_every=2), callback, module=logging_as("val_nll"))
    assert "monitor to one of: val_nll" in kit.warnings(callback.pilot)


def test_a_policy_can_read_what_training_step_logs(lightning):
    class Module(kit.Module):
        def training_step(self, batch, batch_idx):
            self.log("entropy", 10.0 - batch_idx)
            return super().training_step(batch, batch_idx)

    policy = {"when": {"metric": "entropy", "below": 7}, "do": "stop"}
    callback = AutopilotCallback(QUIET | {"policies": [policy]})
    lightning.train(Job(validate_every=2), callback, module=Module)
    assert lightning.steps == 5
    assert set(kit.observed(callback.pilot, "eval")[0].metrics) == {"val_loss"}


def test_batches_that_training_step_skips_change_nothing(lightning):
    class Module(kit.Module):
        def training_step(self, batch, batch_idx):
            return None if batch_idx % 3 == 1 else super().training_step(batch, batch_idx)

    plain = kit.weights(lightning.train(Job(clip=0.3), module=Module))
    callback = AutopilotCallback(QUIET)
    assert torch.equal(kit.weights(lightning.train(Job(clip=0.3), callback, module=Module)), plain)
    assert callback.pilot.decisions == []


def test_clipping_by_value_stays_with_the_trainer(lightning):
    job = Job(clip=0.01, settings={"gradient_clip_algorithm": "value"})
    plain = kit.weights(lightning.train(job))
    assert torch.equal(kit.weights(lightning.train(job, AutopilotCallback(QUIET))), plain)


def test_weight_gives_each_part_its_share(lightning):
    def limit(module, args):
        if len(args[0]) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory")

    job = Job(3, lr=0.5, sgd=True, dropout=0.0)
    for row in job.data[::3]:
        row["labels"] = torch.tensor(-100)
    whole = kit.weights(lightning.train(job))
    job.prepare = lambda net: net.first.register_forward_pre_hook(limit)
    callback = AutopilotCallback(QUIET, weight=lambda part: (part["labels"] >= 0).sum())
    torch.testing.assert_close(kit.weights(lightning.train(job, callback)), whole)


def test_manual_optimization_is_guarded(lightning):
    job = Job(precision="fp16", after_step=kit.ruin_at(8))
    callback = AutopilotCallback(QUIET)
    net = lightning.train(job, callback, module=Manual)
    assert [d.restored_step for d in callback.pilot.decisions] == [0]
    assert kit.series(callback.pilot, "loss")[0] == pytest.approx(0.7, abs=0.1)  # not scaled
    assert kit.weights(net).isfinite().all()


def test_manual_optimization_is_told_what_to_change_when_memory_runs_out(lightning):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    callback = AutopilotCallback(QUIET)
    job = Job(prepare=lambda net: net.last.register_forward_hook(fail))
    with pytest.raises(torch.OutOfMemoryError, match="does not fit even with recomputation"):
        lightning.train(job, callback, module=Manual)
    assert kit.decided(callback.pilot) == [(1, "oom", ["alert"])]


def test_lightnings_exit_on_sigterm_is_not_recorded_as_a_finish(lightning):
    callback = AutopilotCallback(QUIET)
    job = Job(after_step=lambda net, step: step == 4 and signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        lightning.train(job, callback)
    end = kit.ending(callback.pilot)
    assert (end.step, end.status, end.message) == (4, "interrupted", "SIGTERM")


def test_several_optimizers_are_rolled_back_together(lightning):
    class Two(Manual):
        def configure_optimizers(self):
            parts = (self.net.first, self.net.last)
            return [torch.optim.Adam(part.parameters(), 0.01) for part in parts]

        def training_step(self, batch, batch_idx):
            if batch_idx == 5:
                self.net.last.weight.data[0, 0] = torch.nan
            self.zero_grad()
            self.manual_backward(self.net(**batch)["loss"])
            for optimizer in self.optimizers():
                optimizer.step()

    callback, job = AutopilotCallback(QUIET), Job(12)  # Lightning counts each optimizer's step
    net = lightning.train(job, callback, module=Two)
    assert [(d.step, d.restored_step) for d in callback.pilot.decisions] == [(6, 0)]
    assert toy.same(net.state_dict(), job.build().state_dict()) and kit.replays(callback.pilot)
    assert len(kit.series(callback.pilot, "loss")) == 6


def test_after_a_fit_the_trainer_validates_saves_and_pickles(lightning):
    callback = AutopilotCallback(QUIET)
    lightning.train(Job(4, validate_every=2), callback)
    trainer = lightning.trainer
    trainer.validate(trainer.lightning_module, trainer.val_dataloaders, verbose=False)
    assert len(kit.observed(callback.pilot, "eval")) == 2
    assert pickle.loads(pickle.dumps(callback)).pilot is None

    trainer.save_checkpoint("saved/step=4.ckpt")
    lightning.train(Job(6, resume_from=4), callback)
    assert callback.pilot.steps == 6
    assert kit.replays(callback.pilot)
