import copy

import pytest
import torch
import transformers
from lightning.pytorch.callbacks import EMAWeightAveraging, StochasticWeightAveraging
from torch.optim.swa_utils import AveragedModel

from autopilot.integrations import lightning as for_lightning
from autopilot.integrations import transformers as for_transformers
from tests.integrations import kit
from tests.integrations.kit import QUIET, Job


def ruining_update(step):
    """Callbacks run before the module's own hook, so the damage must come with the update."""

    class Module(kit.Module):
        def optimizer_step(self, *args, **kwargs):
            super().optimizer_step(*args, **kwargs)
            kit.ruin_at(step)(self.net, self.global_step)

    return Module


def test_lightnings_ema_is_rolled_back_and_a_healthy_one_keeps_its_bits():
    def train(*callbacks, module=kit.Module):
        average = EMAWeightAveraging(decay=0.9)
        return kit.Lightning().train(Job(50), *callbacks, average, module=module)

    guarded = train(for_lightning.AutopilotCallback(QUIET))
    assert torch.equal(kit.weights(guarded), kit.weights(train()))
    callback = for_lightning.AutopilotCallback(QUIET)
    net = train(callback, module=ruining_update(5))
    assert [d.actions[0] for d in callback.pilot.decisions] == ["rollback"]
    assert kit.validation_loss(net) < 0.4


def test_restore_best_leaves_the_average_that_was_validated():
    callback = for_lightning.AutopilotCallback(QUIET | {"defaults": "bold"})
    net = kit.Lightning().train(kit.overfitting(), callback, EMAWeightAveraging(decay=0.5))
    assert callback.pilot.decisions[-1].actions == ["restore_best", "stop"]
    assert kit.validation_loss(net) == min(kit.series(callback.pilot, "val_loss", "eval"))


@pytest.mark.parametrize("first_epoch", [2, 4])
def test_swa_that_took_in_a_nan_is_rolled_back(first_epoch):
    config = QUIET | {"snapshots": {"every_steps": 10, "trust_after": 1}}
    callback = for_lightning.AutopilotCallback(config)
    swa = StochasticWeightAveraging(0.01, swa_epoch_start=first_epoch)
    job = Job(-1, settings={"max_epochs": 4})
    net = kit.Lightning().train(job, callback, swa, module=ruining_update(60))  # an epoch's last
    assert [d.actions[0] for d in callback.pilot.decisions] == ["rollback"]
    assert kit.validation_loss(net) < 0.3


class Averaging(transformers.TrainerCallback):
    def __init__(self, average):
        self.average = average

    def on_step_end(self, args, state, control, model, **kwargs):
        kit.ruin_at(5)(model, state.global_step)
        for mine, theirs in zip(self.average.parameters(), model.parameters(), strict=True):
            mine.data.lerp_(theirs.data, 0.1)


@pytest.mark.parametrize("kind", ["AveragedModel", "given as state", "plain copy"])
def test_an_average_under_the_trainer_is_rolled_back(kind):
    average = (AveragedModel if kind == "AveragedModel" else copy.deepcopy)(Job().build())
    state = {"ema": average} if kind == "given as state" else None
    callback = for_transformers.AutopilotCallback(QUIET, state=state)
    kit.Transformers().train(Job(), callback, Averaging(average))
    assert [d.actions[0] for d in callback.pilot.decisions] == ["rollback"]
    assert kit.weights(average).isfinite().all()


def test_an_average_inside_the_lightning_module_is_rolled_back():
    class Module(ruining_update(5)):
        def __init__(self, job):
            super().__init__(job)
            self.average = AveragedModel(self.net)

        def on_train_batch_end(self, *args):
            self.average.update_parameters(self.net)

    framework = kit.Lightning()
    framework.train(Job(), for_lightning.AutopilotCallback(QUIET), module=Module)
    assert kit.weights(framework.trainer.lightning_module.average).isfinite().all()
