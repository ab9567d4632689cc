"""Checkpoints of an optimizer that wraps another, as 0.1.0 wrote them and as they are now."""

import pytest
import torch

import autopilot
from autopilot._torch import wrappers
from tests import toy


class SAM(torch.optim.Optimizer):
    """Sharpness-aware minimization, laid out as its usual implementation is."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})
        self.base_optimizer = torch.optim.Adam(self.param_groups)
        self.param_groups = self.base_optimizer.param_groups
        self.defaults.update(self.base_optimizer.defaults)

    def first_step(self):
        for p in self.param_groups[0]["params"]:
            self.state[p]["old_p"] = p.data.clone()
            p.data += 0.01 * p.grad

    def step(self, closure=None):
        self.first_step()
        self.zero_grad()
        self.backward()
        for p in self.param_groups[0]["params"]:
            p.data.copy_(self.state[p]["old_p"])
        self.base_optimizer.step()

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.base_optimizer.param_groups = self.param_groups


def train_with_sam(steps, run_dir="run", poisoned=None):
    model = toy.network()
    optimizer = SAM(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    config = toy.QUIET | {"checkpoint": {"every_steps": 30}}
    options = {"config": config, "run_dir": run_dir, "resume": True}
    with autopilot.wrap(model, optimizer, scheduler, **options) as pilot:
        resumed = pilot.steps, toy.weights(model)
        for step in pilot.batches(range(pilot.steps, steps)):
            toy.poison(model, poisoned)(step, None, None)
            optimizer.backward = lambda step=step: toy.loss_of(model)(toy.batch(step)).backward()
            optimizer.zero_grad()
            optimizer.backward()
            optimizer.step()
            scheduler.step()
    assert optimizer.base_optimizer.param_groups[0]["lr"] == pytest.approx(0.01 * 0.99**steps)
    return pilot, resumed, model


def test_a_checkpoint_of_sam_itself_resumes_and_its_snapshots_can_be_restored(monkeypatch):
    with monkeypatch.context() as release:  # it guarded the wrapper, and not the base optimizer
        release.setattr(wrappers, "optimizer_chain", lambda optimizer: [optimizer])
        *_, first = train_with_sam(60)
    pilot, (step, weights), model = train_with_sam(80, poisoned=62)
    assert step == 60 and toy.same(weights, toy.weights(first))
    (rollback,) = (d for d in pilot.decisions if d.detector == "nan")
    assert rollback.restored_step < 60 and toy.val_loss(model) < 0.5 and toy.warnings(pilot) == []


def test_todays_checkpoint_of_sam_resumes_with_the_same_bits():
    train_with_sam(30)
    assert toy.same(*(toy.weights(train_with_sam(45, name)[2]) for name in ("run", "whole")))
