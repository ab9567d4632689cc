"""A `wrap` that is interrupted, cannot start, or is never closed leaves nothing in the way."""

import random
import signal
import threading
from pathlib import Path

import pytest
import torch

import autopilot
from autopilot.signals import Sigterm
from tests import toy
from tests.survival.test_ctrl_c import Interrupter, python_handles_sigint  # noqa: F401


def test_wrap_can_be_called_again_after_ctrl_c_in_wrap():
    def attempt(at, folder):
        def wrap():
            pilots.append(autopilot.wrap(model, optimizer, config=toy.QUIET, run_dir=folder))

        model, pilots, interrupter = toy.network(), [], Interrupter(at)
        optimizer = torch.optim.Adam(model.parameters())
        interrupter.run(wrap)
        assert interrupter.interrupted == (at is not None)
        if interrupter.interrupted:
            wrap()
        with pilots[0] as pilot:
            toy.train(pilot, model, optimizer, 2)
        assert pilot.steps == 2 and toy.verified(pilot)
        return interrupter.calls

    attempt(None, "warm")
    calls = attempt(None, "whole")
    for at in random.Random(0).sample(range(1, calls * 9 // 10), 12):
        attempt(at, f"at-{at}")


@pytest.mark.parametrize("run_dir", [None, "run"])
def test_a_deleted_working_directory_is_named(run_dir, monkeypatch):
    model, gone = toy.network(), Path("gone").resolve()
    optimizer = torch.optim.SGD(model.parameters())
    gone.mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    with pytest.raises(autopilot.AutopilotError, match="working directory has been deleted"):
        autopilot.wrap(model, optimizer, config=toy.QUIET, run_dir=run_dir)


def test_the_sigterm_handlers_of_dropped_pilots_do_not_pile_up():
    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        handlers = [Sigterm() for _ in range(5)]
        for handler in handlers:
            handler.install(before_own_handler=False)
        for handler in handlers:  # as the monitor thread of each dropped pilot does
            (thread := threading.Thread(target=handler.remove)).start()
            thread.join()
        assert signal.getsignal(signal.SIGTERM)._previous is signal.SIG_DFL
    finally:
        signal.signal(signal.SIGTERM, before)
