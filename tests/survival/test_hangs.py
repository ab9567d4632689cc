import io
import os
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import autopilot
from autopilot.engine.detectors.resources import Hang
from autopilot.loop import hangs
from tests import toy
from tests.survival import launch
from tests.survival.launch import decided, ending, verified

SECONDS = 1.0
PLACES = ("data", "forward", "backward", "between_epochs")


def wrap(model, run_dir="run", **config):
    config = toy.QUIET | {"detectors": {"hang": {"seconds": SECONDS}}} | config
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return autopilot.wrap(model, optimizer, config=config, run_dir=run_dir)


def stay_until_it_is_recorded(place):
    while not any(d.evidence["where"] == place for d in decided(place, "hang")):
        time.sleep(0.5)


class Rows(torch.utils.data.Dataset):
    def __init__(self, stall):
        self.stall = stall

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 3:
            self.stall("data")
        return toy.batch(index)


def hang_in(place):
    def stall(here):
        if here == place and (here == "data" or pilot.steps >= 2):
            stay_until_it_is_recorded(place)

    model = toy.network()
    model[2].register_forward_hook(lambda *_: stall("forward"))
    model[0].weight.register_hook(lambda _: stall("backward"))
    loader = DataLoader(Rows(stall), None, num_workers=1, multiprocessing_context="fork")
    with wrap(model, place) as pilot:
        for _ in range(2):
            for batch in pilot.batches(loader):
                pilot.step(toy.loss_of(model), batch)
            stall("between_epochs")


def test_a_hang_is_recorded_while_the_loop_is_stuck_and_says_where():
    assert launch.finish(*(launch.start(hang_in, place) for place in PLACES)) == [0] * 4
    for place in PLACES:
        facts = next(d.evidence for d in decided(place, "hang") if d.evidence["where"] == place)
        assert facts["host_memory"] > 0 and facts["host_free"] > 0
        assert "test_hangs.py" in facts["line"]
        stacks = Path(place, facts["stacks"]).read_text()
        assert "Thread MainThread" in stacks and "Thread autopilot-monitor" in stacks
        assert place != "data" or facts["workers"][0].endswith(" MB")
        assert (ending(place).status, ending(place).step) == ("finished", 8)
        verified(place)


def hang_for_good(scratch):
    tempfile.tempdir = scratch  # such an exit tidies nothing

    def stall(_):
        Path("worker").write_text(str(os.getpid()))
        time.sleep(2 * launch.DEADLINE)

    model = toy.network()
    loader = DataLoader(Rows(stall), None, num_workers=1, multiprocessing_context="fork")
    with wrap(model, policies=[{"when": "hang", "do": "restart"}]) as pilot:
        for batch in pilot.batches(loader):
            pilot.step(toy.loss_of(model), batch)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_restart_exits_and_leaves_no_worker_behind():
    with tempfile.TemporaryDirectory() as scratch:
        assert launch.run(hang_for_good, scratch) == 75
    assert verified("run") == [(4, "hang", ["restart"])]
    assert ending("run").message == "exited to be restarted"
    launch.wait_until(lambda: is_gone(int(Path("worker").read_text())))


class Clock:
    """The watchdog's time. Only the long work moves it, so a busy machine adds no pause."""

    def __init__(self):
        self.now, self.read = 0.0, threading.Event()

    def monotonic(self):
        self.read.set()
        return self.now

    def spend(self, seconds, work=lambda: None):
        for _ in range(round(10 * seconds / SECONDS)):
            work()
            self.now += SECONDS / 10
            self.read.clear()
            assert self.read.wait(launch.DEADLINE)


def pause_for(reason):
    hangs.time = clock = Clock()

    class SlowFile(io.BytesIO):
        def write(self, data):
            if not self.tell():
                clock.spend(3 * SECONDS)
            return super().write(data)

    def slow_compiler(graph, inputs):
        clock.spend(3 * SECONDS)
        return graph

    model, x = toy.network(), toy.batch(0)[0]
    with wrap(model, reason) as pilot:
        pilot.step(toy.loss_of(model), toy.batch(0))
        if reason == "validation":
            clock.spend(3 * SECONDS, torch.no_grad()(lambda: model(x)))
        elif reason == "scoring":
            model.eval()
            clock.spend(3 * SECONDS)
        elif reason == "compilation":
            torch.compile(model, backend=slow_compiler)(x)
        elif reason == "saving":
            torch.save(model.state_dict(), SlowFile())
        elif reason == "long_phase":
            with pilot.long_phase():
                clock.spend(3 * SECONDS)
        else:
            clock.spend(3 * SECONDS)
        pilot.step(toy.loss_of(model), toy.batch(1))


def test_long_work_raises_no_alarm():
    reasons = ("validation", "scoring", "compilation", "saving", "long_phase", "none")
    assert launch.finish(*(launch.start(pause_for, reason) for reason in reasons)) == [0] * 6
    assert [reason for reason in reasons if decided(reason, "hang")] == ["none"]


def test_the_timeout_is_learned_from_the_longest_pause(monkeypatch, tmp_path):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(hangs, "time", SimpleNamespace(monotonic=lambda: clock.now))
    pulse, model = hangs.Heartbeat(), toy.network()
    dog = hangs.Watchdog(Hang.Settings(), pulse, tmp_path, rank=0, ranks=1)

    def first_alarm(seconds):
        pulse.beat()
        for second in range(0, seconds, 2):
            clock.now += 2
            if dog.poll(model, 1):
                return second
        return None

    assert first_alarm(5000) == 300
    assert first_alarm(100) is None  # the hang itself has taught it nothing
    assert first_alarm(5000) == 1000
    dog.disarm()


@pytest.mark.parametrize("style", ["batches", "observe"])
def test_no_updates(style):
    model = toy.network()
    with wrap(model, detectors={"no_updates": {"batches": 20}}) as pilot:
        for index in pilot.batches(range(50)) if style == "batches" else range(50):
            pilot.observe(loss=toy.loss_of(model)(toy.batch(index)))
    assert verified("run") == [(1, "no_updates", ["alert"])]


def test_accumulation_and_validation_are_not_no_updates():
    model = toy.network()
    with wrap(model, detectors={"no_updates": {"batches": 20}}) as pilot:
        model.eval()
        assert len(list(pilot.batches(range(50)))) == 50
        model.train()
        for index in pilot.batches(range(100)):
            if index in (15, 99):
                pilot.step(toy.loss_of(model), toy.batch(index))
    assert verified("run") == []
