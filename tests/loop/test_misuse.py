"""Setups that cannot be served are refused at once, and the refusal leaves nothing behind."""

from pathlib import Path

import pytest
import torch

import autopilot
from autopilot.views.console import ConsoleReporter
from tests import toy

MISUSES = {
    "needs a closure": lambda m, o: toy.wrap(m, torch.optim.LBFGS(m.parameters())),
    "none of this model's": lambda m, o: toy.wrap(toy.network(), o),
    "must be a torch.nn.Module": lambda m, o: toy.wrap(o, m),
    "parameters in common": lambda m, o: toy.wrap(m, [o, o]),
    "must be a GradScaler": lambda m, o: toy.wrap(m, o, scaler=2.0),
    "another optimizer": lambda m, o: toy.wrap(
        m, o, torch.optim.lr_scheduler.StepLR(torch.optim.SGD(m.parameters()), 1)
    ),
    r"state\['step'\] is a int": lambda m, o: toy.wrap(m, o, state={"step": 0}),
    "no GradScaler": lambda m, o: toy.wrap(m, o, policies={"when": "nan", "do": "reset_scaler"}),
    "no dropout": lambda m, o: toy.wrap(
        m, o, policies={"when": "overfitting", "do": {"scale_dropout": 2}}
    ),
    "weight decay is 0": lambda m, o: toy.wrap(
        m, o, policies={"when": "overfitting", "do": {"scale_weight_decay": 2}}
    ),
    "total_steps": lambda m, o: autopilot.wrap(m, o, total_steps=-1),
    "cannot read": lambda m, o: autopilot.wrap(m, o, config="missing.yaml"),
}


@pytest.fixture
def setup():
    model = toy.network()
    return model, torch.optim.SGD(model.parameters(), 0.1)


@pytest.mark.parametrize("message", MISUSES)
def test_it_is_refused_with_the_cause(message, setup):
    with pytest.raises(autopilot.AutopilotError, match=message):
        MISUSES[message](*setup)
    assert not list(Path().iterdir()) and not setup[1]._optimizer_step_pre_hooks


def test_an_optimizer_is_wrapped_once(setup):
    with toy.wrap(*setup), pytest.raises(autopilot.AutopilotError, match="already wrapped"):
        toy.wrap(*setup)


@pytest.mark.parametrize("value", [torch.zeros(3), "high", None, [1.0]])
def test_a_metric_is_one_number(value, setup):
    with toy.wrap(*setup) as pilot, pytest.raises(autopilot.AutopilotError, match="accuracy"):
        pilot.observe(accuracy=value)


def test_a_loss_is_one_number(setup):
    with toy.wrap(*setup) as pilot, pytest.raises(autopilot.AutopilotError, match=r"\(32, 3\)"):
        pilot.step(lambda part: setup[0](part[0]), toy.batch(0))


def test_a_metric_that_the_config_names_and_never_comes_is_pointed_out(setup):
    with toy.wrap(*setup, detectors={"overfitting": {"monitor": "val_acc"}}) as pilot:
        toy.train(pilot, *setup, 2)
        pilot.observe(val_accuracy=0.5)
    assert "'val_acc', which never came" in toy.warnings(pilot)[0]


def test_a_fault_in_the_display_does_not_end_training(setup, monkeypatch):
    for method in ("tick", "tell", "banner"):
        monkeypatch.setattr(ConsoleReporter, method, lambda *args: 1 / 0)
    with toy.wrap(*setup) as pilot:
        toy.train(pilot, *setup, 100, before=toy.bad_batches(5))
    assert toy.val_loss(setup[0]) < 0.5 and len(pilot.decisions) == 1 and toy.verified(pilot)


def test_a_detector_that_raises_is_switched_off(setup, monkeypatch):
    monkeypatch.setattr("autopilot.engine.detectors.damage.LossSpike.check", lambda *args: 1 / 0)
    with toy.wrap(*setup) as pilot:
        toy.train(pilot, *setup, 10, before=toy.bad_batches(5))
    assert len(pilot.decisions) == 1 and "loss_spike failed (ZeroDiv" in toy.warnings(pilot)[0]


def test_a_closure_and_a_subclass_are_judged_once_for_each_update(setup):
    class Wrapped(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    model = setup[0]
    optimizer = Wrapped(model.parameters(), 0.1)
    calls = []

    def closure():
        calls.append(toy.loss_of(model)(toy.batch(0)) * (torch.nan if calls else 1))
        calls[-1].backward()
        return calls[-1]

    with toy.wrap(model, optimizer) as pilot:
        assert optimizer.step(closure) is calls[0]
        optimizer.step(closure=closure)
    assert len(calls) == 2 and toy.acts(pilot) == [(2, "nan", ["skip_step"])]
