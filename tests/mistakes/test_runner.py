"""What the checks say, what they cost, and what they leave behind."""

import contextlib
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import autopilot
from autopilot.loop import meter
from autopilot.mistakes.base import MistakeDetector
from autopilot.mistakes.families.input_leak import InputLeak
from autopilot.mistakes.families.stale_gradients import StaleGradientsCheck
from autopilot.mistakes.runner import CheckRunner
from autopilot.views import wording
from tests import toy


def never_zeroing(model, optimizer, steps):
    for step in range(steps):
        toy.loss_of(model)(toy.batch(step)).backward()
        optimizer.step()


def test_an_alert_has_the_users_line_and_replays():
    model = toy.network()
    optimizer = torch.optim.Adam(model.parameters())
    with toy.wrap(model, optimizer) as pilot:
        never_zeroing(model, optimizer, 20)
    [decision] = pilot.decisions
    line = inspect.getsourcelines(never_zeroing)[1] + 2
    assert decision.message.endswith(f"test_runner.py:{line})")
    assert "0.weight" in decision.message and "zero_grad()" in decision.advice[0]
    assert decision.step == 5 and toy.verified(pilot)


def test_a_policy_can_stop_on_a_mistake():
    model = toy.network()
    optimizer = torch.optim.Adam(model.parameters())
    pilot = toy.wrap(model, optimizer, policies=[{"when": "stale_gradients", "do": "stop"}])
    with pytest.raises(autopilot.TrainingStopped, match="stale_gradients at step 5"):
        never_zeroing(model, optimizer, 20)
    pilot.close()
    assert toy.verified(pilot)


def test_a_known_mistake_is_cited_and_no_rate_is_cut():
    model = toy.network().half()
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(autopilot.TrainingStopped), toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 30, before=lambda step, x, y: (x.half() * 1e-4, y))
    first, *later = pilot.decisions
    assert (first.step, first.evidence["kind"]) == (1, "eps_underflow")
    assert [decision.actions for decision in later] == [["rollback"]] * 2 + [["rollback", "stop"]]
    [advice] = wording.advice(later[0])
    assert "scaler_misuse" in advice and toy.verified(pilot)


def test_momentum_without_zero_grad_is_not_blamed_on_the_rate():
    model = toy.network()
    model[2] = nn.ReLU()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    with contextlib.suppress(autopilot.TrainingStopped), toy.wrap(model, optimizer) as pilot:
        never_zeroing(model, optimizer, 600)
    first, *later = pilot.decisions
    assert first.detector == "stale_gradients" and later
    for decision in later:
        assert "scale_lr" not in decision.actions
        assert "stale_gradients" in wording.advice(decision)[0]


@pytest.mark.parametrize("method", ["setup", "before_update", "triggered"])
def test_a_check_that_fails_costs_only_itself(monkeypatch, method):
    monkeypatch.setattr(StaleGradientsCheck, "armed", property(bool, lambda *_: None), False)
    monkeypatch.setattr(StaleGradientsCheck, method, lambda self: 1 / 0)
    model = nn.Sequential(toy.network(), nn.Softmax(1))
    optimizer = torch.optim.Adam(model.parameters())
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 30)
    assert [decision.detector for decision in pilot.decisions] == ["loss_misuse"]
    [warning] = toy.warnings(pilot)
    assert re.match("a check for stale_gradients failed .ZeroDivisionError", warning)


def with_idle_layer():
    """Every check that hooks, traces or reads something has work to do on this one."""
    model = toy.network(batch_norm=True, dropout=0.2)
    model[0].idle = nn.Linear(2, 2)
    return model.bfloat16()


def test_the_bits_are_kept_with_no_read_added_and_no_hook_left(monkeypatch):
    reads, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(meter, "_is_cpu", lambda _: False)  # so they are read as a device's
    monkeypatch.setattr(InputLeak, "checks", ())  # its one probe does read

    def train(watched):
        reads.clear()
        model = with_idle_layer()
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        pilot = toy.wrap(model, optimizer) if watched else None
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "tolist", lambda t: reads.append(1) or tolist(t))
            for name in ("item", "__bool__", "__float__", "__int__", "numpy"):
                real = getattr(torch.Tensor, name)
                patch.setattr(torch.Tensor, name, lambda t, f=real: reads.append(1) or f(t))
            for step in range(20):
                x, y = toy.batch(step)
                optimizer.zero_grad(set_to_none=False)
                toy.loss_of(model)((x.bfloat16(), y)).backward()
                optimizer.step()
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
        if pilot:
            pilot.close()
            assert pilot.decisions == [] and toy.warnings(pilot) == []
        return toy.weights(model) | {"next draw": torch.rand(1)}

    bare = train(watched=False)
    assert toy.same(bare, train(watched=True))
    with_checks = len(reads)
    for family in MistakeDetector.__subclasses__():
        monkeypatch.setattr(family, "checks", ())
    train(watched=True)
    assert len(reads) == with_checks > 20


@pytest.mark.parametrize("given", ["compiled", "plain"])
def test_nothing_is_compiled_again(given):
    torch._dynamo.reset()
    model, counter = toy.network(dropout=0.1), CompileCounter()
    model[0].idle = nn.Linear(2, 2)
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    optimizer = torch.optim.Adam(model.parameters())
    with toy.wrap(compiled if given == "compiled" else model, optimizer) as pilot:
        toy.train(pilot, compiled, optimizer, 25)
    assert counter.frame_count == 1 and pilot.decisions == []


def test_a_preflight_in_mid_run_is_not_taken_for_a_validation_in_train_mode():
    model = toy.network(batch_norm=True)
    optimizer = torch.optim.Adam(model.parameters())
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 10)
        assert autopilot.preflight(model, optimizer, toy.loss_of(model), toy.batch(0)).ok
        toy.train(pilot, model, optimizer, 10)
    assert pilot.decisions == []


def test_a_mistake_is_judged_again_in_a_replay_that_loads_no_torch():
    model = nn.Sequential(toy.network(), nn.Softmax(1))
    optimizer = torch.optim.Adam(model.parameters())
    with toy.wrap(model, optimizer) as pilot:
        never_zeroing(model, optimizer, 10)
    assert {d.detector for d in pilot.decisions} == {"loss_misuse", "stale_gradients"}
    script = (
        "import sys, autopilot.mistakes.base, autopilot.cli\n"
        "assert not autopilot.cli.app(['replay', sys.argv[1]], standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(autopilot.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", script, pilot.run_dir], env=environment, check=True)


def test_most_updates_are_not_looked_at_and_a_change_of_mode_is_still_named(monkeypatch):
    looked_at, before_read = [], CheckRunner.before_read

    def counted(self, step, *rest):
        looked_at.extend([step] * (step >= self.due))
        return before_read(self, step, *rest)

    monkeypatch.setattr(CheckRunner, "before_read", counted)
    model = toy.network(dropout=0.1)
    optimizer = torch.optim.Adam(model.parameters())
    config = {"policies": [{"when": "wrong_mode", "do": "alert"}], "defaults": False}
    with toy.wrap(model, optimizer, **config) as pilot:
        toy.train(pilot, model, optimizer, 100)
        assert len([step for step in looked_at if step > 20]) == 10
        model.eval()
        toy.train(pilot, model, optimizer, 12)
    assert [decision.evidence["kind"] for decision in pilot.decisions] == ["left_in_eval"]
