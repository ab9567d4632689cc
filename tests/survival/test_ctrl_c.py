"""After Ctrl-C at any moment, a notebook's loop can go on and the run still replays."""

import collections
import contextlib
import random
import signal
import sys

import pytest
import torch

import autopilot
from autopilot import journal, signals
from tests import toy

CONFIG = toy.QUIET | {
    "snapshots": {"every_steps": 2, "trust_after": 1},
    "checkpoint": {"every_steps": 7},
}


@pytest.fixture(autouse=True)
def python_handles_sigint(monkeypatch):
    monkeypatch.setattr(signals, "_runs", set())  # other tests leave pilots open
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


class Interrupter:
    """Counts the function calls in a block, and sends a real SIGINT at the one numbered `at`."""

    def __init__(self, at=None, number=signal.SIGINT):
        self.at, self.number, self.calls, self.interrupted = at, number, 0, False

    def __call__(self, frame, event, argument):
        if event == "call":
            self.calls += 1
            if self.calls == self.at:
                sys.setprofile(None)
                signal.raise_signal(self.number)

    def run(self, work):
        sys.setprofile(self)
        try:
            work()
        except KeyboardInterrupt:
            self.interrupted = True
        finally:
            sys.setprofile(None)


def trial(moment, style, at, folder, number=signal.SIGINT):
    model = toy.network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    pilot = autopilot.wrap(model, optimizer, config=CONFIG, run_dir=folder, resume=True)

    def train(steps=1):
        toy.train(pilot, model, optimizer, steps, style=style, first=pilot.steps + 1)

    train(5)
    toy.poison(model, 0)(0, None, None)
    train({"rollback": 0, "checkpoint": 2, "update at a cut rate": 3, "close": 3}[moment])
    interrupter = Interrupter(at, number)
    interrupter.run(pilot.close if moment == "close" else train)
    assert interrupter.interrupted == (at is not None and interrupter.calls >= at)
    assert optimizer.param_groups[0]["lr"] == 0.01
    if moment != "close":
        train(3)
    pilot.close()
    assert all(p.isfinite().all() for p in model.parameters())
    assert len({int(state["step"]) for state in optimizer.state.values()}) == 1
    assert list(journal.read(pilot.run_dir))[-1].status == "finished" and toy.verified(pilot)
    with autopilot.wrap(model, optimizer, config=CONFIG, run_dir=folder, resume=True) as again:
        assert again.steps == pilot.steps
    return interrupter.calls


@pytest.mark.parametrize("style", ["own", "step"])
@pytest.mark.parametrize("moment", ["update at a cut rate", "rollback", "checkpoint", "close"])
def test_a_sweep_of_interrupt_points(moment, style):
    trial(moment, style, None, "warm")  # the first has the imports in it
    calls = trial(moment, style, None, "whole")
    for at in random.Random(0).sample(range(1, calls), 4):
        trial(moment, style, at, f"at-{at}")


def test_a_timer_that_raises_keyboard_interrupt_is_held_back_too():
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        trial("rollback", "own", None, "warm")
        calls = trial("rollback", "own", None, "whole")
        for at in range(calls // 7, calls, calls // 7):
            trial("rollback", "own", at, f"at-{at}", signal.SIGALRM)
    finally:
        assert signal.signal(signal.SIGALRM, before) is signal.default_int_handler


def test_ctrl_c_is_raised_wherever_it_meets_the_saving_of_the_state():
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 3)
        pilot.state_dict()
        (whole := Interrupter()).run(pilot.state_dict)
        for at in range(whole.calls // 4, whole.calls * 3 // 4, whole.calls // 16):
            (interrupter := Interrupter(at)).run(pilot.state_dict)
            assert interrupter.interrupted


def test_a_rate_set_by_hand_after_a_failed_update_stands():
    model = toy.network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 3, before=toy.poison(model, 3))
        hook = optimizer.register_step_pre_hook(lambda *_: 1 / 0)
        with contextlib.suppress(ZeroDivisionError):
            toy.train(pilot, model, optimizer, 1)
        hook.remove()
        with pytest.raises(KeyboardInterrupt):  # that update no longer holds it back
            signal.raise_signal(signal.SIGINT)
        optimizer.param_groups[0]["lr"] = 1e-4
        toy.train(pilot, model, optimizer, 1)
    assert optimizer.param_groups[0]["lr"] == 1e-4


def test_a_second_ctrl_c_is_not_held_back():
    model, reached = toy.network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def press_twice(*_):
        for press in (1, 2):
            signal.raise_signal(signal.SIGINT)
            reached.append(press)

    with toy.wrap(model, optimizer), pytest.raises(KeyboardInterrupt):
        optimizer.register_step_pre_hook(press_twice)
        toy.train(None, model, optimizer, 1)
    assert reached == [1]


def test_the_handler_is_set_once_and_again_after_a_notebook_has_put_pythons_back(monkeypatch):
    model, calls, set_handler = toy.network(), [], signals._signal.signal
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with toy.wrap(model, optimizer), monkeypatch.context() as spying:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        spying.setattr(signals._signal, "signal", lambda *a: calls.append(a[0]) or set_handler(*a))
        toy.train(None, model, optimizer, 5)
        assert calls == [signal.SIGINT]
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_a_handler_that_the_script_sets_after_wrap_is_called_at_once_and_stays():
    def own(number, frame):
        order.append("own")
        previous(number, frame)

    def press(*_):
        signal.raise_signal(signal.SIGINT)
        order.append("held back")

    model, order = toy.network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with toy.wrap(model, optimizer):
        previous = signal.signal(signal.SIGINT, own)
        with optimizer.register_step_pre_hook(press), pytest.raises(KeyboardInterrupt):
            toy.train(None, model, optimizer, 1)
    assert order == ["own"] and signal.signal(signal.SIGINT, previous) is own
    with pytest.raises(KeyboardInterrupt):  # the handler that it has put back outlives the run
        signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def test_ctrl_c_inside_an_update_at_a_cut_rate_leaves_the_users_rate():
    model = toy.network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    (group,), rates = optimizer.param_groups, []

    def press(*_):
        rates.append(group["lr"])
        signal.raise_signal(signal.SIGINT)

    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 3, before=toy.poison(model, 3))
        with optimizer.register_step_pre_hook(press), pytest.raises(KeyboardInterrupt):
            toy.train(pilot, model, optimizer, 1)
        assert rates[0] < group["lr"] == 0.01
        group["lr"] = 1e-4
        toy.train(pilot, model, optimizer, 1)
    assert group["lr"] == 1e-4 and toy.verified(pilot)


def test_ctrl_c_while_a_rollback_refills_the_optimizer_leaves_its_state_whole():
    class Pressing(collections.defaultdict):
        """An optimizer's state that sends one SIGINT when an entry is put into it."""

        armed = False

        def __missing__(self, key):  # newer Pythons go past `__setitem__` here
            self[key] = {}
            return self[key]

        def __setitem__(self, key, value):
            super().__setitem__(key, value)
            if self.armed:
                self.armed = False
                signal.raise_signal(signal.SIGINT)

    model = toy.network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    optimizer.state = Pressing(dict)
    with autopilot.wrap(model, optimizer, config=CONFIG) as pilot:
        toy.train(pilot, model, optimizer, 5)
        optimizer.state.armed = True
        with pytest.raises(KeyboardInterrupt):
            toy.train(pilot, model, optimizer, 1, first=6, before=toy.poison(model, 6))
        steps = [int(optimizer.state[p]["step"]) for p in model.parameters()]
        assert steps == [pilot.decisions[0].restored_step] * 4
        toy.train(pilot, model, optimizer, 3, first=7)
    assert toy.verified(pilot)
