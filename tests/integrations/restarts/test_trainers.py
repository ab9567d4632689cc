"""A trainer in a job's second attempt. The attempts are in one process, which shares the `Job`."""

import contextlib
import itertools
from pathlib import Path

import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import Trainer, TrainingArguments

from autopilot.attempts import Job
from autopilot.config.model import Checkpoints
from autopilot.integrations.restarts import checkpoints
from autopilot.integrations.restarts import lightning as lightning_restarts
from autopilot.integrations.restarts import transformers as transformers_restarts
from tests import toy
from tests.survival.job import CrashError
from tests.survival.launch import assert_same_bits

STEPS = 18  # three epochs


class Model(nn.Module):
    def __init__(self, dies_after):
        super().__init__()
        self.network, self.left, self.passes = toy.network(dropout=0.2), dies_after, 0

    def forward(self, x, labels):
        if self.passes == self.left:
            raise CrashError
        self.passes += 1
        return {"loss": toy.loss_of(self.network)((x, labels))}


def fit(model, resuming):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(*batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    module, arguments = Module(), {}
    module.model = model
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", **quiet)
    loader = DataLoader(TensorDataset(*toy.batch(0, 48)), 8, shuffle=True)
    with resuming(lightning_restarts, trainer, arguments):
        trainer.fit(module, loader, **arguments)


def train(model, resuming):
    rows = [{"x": x, "labels": y} for x, y in zip(*toy.batch(0, 48), strict=True)]
    settings = TrainingArguments("out", max_steps=STEPS - 1, use_cpu=True, disable_tqdm=True)
    trainer, arguments = Trainer(model, settings, train_dataset=rows), {}
    with resuming(transformers_restarts, trainer, arguments):
        trainer.train(**arguments)


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    numbers = itertools.count()

    def run(style, dies_after=None, **settings):
        monkeypatch.setattr(checkpoints, "_fits", itertools.count())
        job = Job(tmp_path, next(numbers))
        plan = checkpoints.FitCheckpoints(job, Checkpoints(**settings), contextlib.nullcontext)
        model = Model(dies_after)
        with contextlib.suppress(CrashError):
            style(model, lambda module, trainer, given: module.resuming(trainer, plan, given))
        return model

    return run


def undisturbed(style):
    """It also leaves checkpoints of another job where the script writes its own."""
    model = Model(None)
    style(model, lambda *_: contextlib.nullcontext())
    return model


@pytest.mark.parametrize("style", [fit, train])
def test_it_goes_on_from_the_newest_checkpoint_with_the_same_bits(style, attempt):
    expected = undisturbed(style)
    attempt(style, 3, every_steps=2)  # in the first epoch,
    attempt(style, 5, every_steps=2)  # just after its end,
    attempt(style, 5, every_steps=2)  # and in the second
    model = attempt(style, every_steps=2)
    assert model.passes == expected.passes - 10
    assert_same_bits(model.state_dict(), expected.state_dict())
    again = attempt(style)  # as after an error in the script's last line
    assert again.passes == 0
    assert_same_bits(again.state_dict(), expected.state_dict())


@pytest.mark.parametrize("style", [fit, train])
def test_a_checkpoint_that_was_cut_short_is_passed_over(style, attempt):
    expected = undisturbed(style)
    attempt(style, 11, every_steps=2)
    (newest,) = Path().glob(f"**/{checkpoints.FOLDER}/*-10*")
    cut = newest / "optimizer.pt" if newest.is_dir() else newest
    cut.write_bytes(cut.read_bytes()[:-100])
    model = attempt(style)
    assert model.passes == expected.passes - 8
    assert_same_bits(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("style", [fit, train])
def test_a_script_that_writes_none_gets_checkpoints(style, attempt):
    attempt(style, 3)
    assert attempt(style).passes < undisturbed(style).passes
