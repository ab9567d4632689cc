"""Runs in real processes, steered from this one or from a shell."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import autopilot
from autopilot import steering
from autopilot.cli import support
from autopilot.cli.steering import steer
from autopilot.errors import AutopilotError
from autopilot.journal import JournalError
from autopilot.loop.recorder import Recorder
from autopilot.records import Observation, Start
from autopilot.steering import SteeringError
from tests import toy
from tests.distributed import cluster
from tests.survival import launch


def train_until_stopped(steps=None, pause_at=None):
    model = toy.network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with autopilot.wrap(model, optimizer, config=toy.QUIET, run_dir="run", resume=True) as pilot:
        for step in pilot.batches(itertools.islice(itertools.count(pilot.steps + 1), steps)):
            pilot.step(toy.loss_of(model), toy.batch(step))
            time.sleep(launch.DEADLINE if step == pause_at else 0.02)


@pytest.fixture(autouse=True)
def no_process_outlives_its_test(monkeypatch):
    """These runs train until they are stopped, so a failing test would leave them running."""
    started, start_process = [], launch.start

    def start_and_note(*args, **kwargs):
        started.append(start_process(*args, **kwargs))
        return started[-1]

    monkeypatch.setattr(launch, "start", start_and_note)
    yield
    for process in started:
        process.kill()
        process.join()


def is_live():
    return Path("run/steering/live").exists()


def start(**options):
    process = launch.start(train_until_stopped, **options)
    launch.wait_until(is_live)
    return process


def send(*actions, config=None, timeout=launch.DEADLINE):
    steer("run", list(actions), config, None, timeout, as_json=False)


def rates():
    return {r.step: r.metrics["lr"] for r in launch.records("run", Observation) if r.kind == "step"}


def has_trained():
    with contextlib.suppress(JournalError):  # it is not written yet
        return bool(rates())
    return False


def test_a_cut_from_a_shell_survives_a_kill_and_a_stop_can_be_resumed():
    process = start()
    shell = [sys.executable, "-m", "autopilot", "steer", "run", "scale_lr: 0.5", "--json"]
    cut = json.loads(subprocess.check_output(shell))["step"]
    launch.wait_until(lambda: launch.checkpoints("run"))  # which the change asks for
    os.kill(process.pid, signal.SIGKILL)
    launch.finish(process)
    with pytest.raises(SteeringError, match="is not live"):
        send("stop")

    process = launch.start(train_until_stopped)
    launch.wait_until(lambda: len(launch.records("run", Start)) == 2)
    send("stop")
    assert launch.finish(process) == [0] and launch.ending("run").status == "stopped"
    assert not Path("run/steering").exists()
    with pytest.raises(SteeringError, match="is not live"):
        send("stop")

    stopped = launch.ending("run").step
    assert launch.run(train_until_stopped, steps=3) == 0
    assert rates() == {step: 0.01 if step <= cut else 0.005 for step in range(1, stopped + 4)}
    assert launch.verified("run") == [
        (cut, "operator", ["scale_lr"]),
        (stopped, "operator", ["stop"]),
    ]


def test_a_command_that_a_busy_run_does_not_take_is_withdrawn():
    process = start(pause_at=1)
    launch.wait_until(has_trained)
    with pytest.raises(SteeringError, match=r"withdrawn after 3 s"):
        send("stop", timeout=3)
    assert [path.name for path in Path("run", steering.FOLDER).iterdir()] == ["live"]
    os.kill(process.pid, signal.SIGKILL)
    launch.finish(process)


def start_slowly():
    """Holds back the journal until the file `go` appears."""
    open_journal = Recorder.open

    def open_later(*args):
        launch.wait_until(Path("go").exists)
        open_journal(*args)

    Recorder.open = open_later
    train_until_stopped()


def test_a_command_waits_for_a_run_that_is_starting(monkeypatch):
    process = launch.start(start_slowly)
    launch.wait_until(is_live)
    with pytest.raises(AutopilotError, match="is still starting after 0 s"):
        send("stop", timeout=0)
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: Path("go").touch())
    monkeypatch.setattr(support, "time", clock)
    send("stop")
    assert launch.finish(process) == [0] and launch.ending("run").status == "stopped"


def test_a_folder_without_a_run_is_refused_at_once():
    Path("run").mkdir()
    with pytest.raises(JournalError, match="is not a run folder"):
        send("stop")


def two_ranks():
    job = cluster.Job("ddp")
    with job.wrap("run") as pilot:
        for step in pilot.batches(itertools.count(1)):
            pilot.step(job.loss_fn, job.batch(step))
            pilot.observe(pressure=float(job.rank))  # only new policies make the ranks share it
            time.sleep(0.02)
    decisions = job.assert_agreement()
    assert [(d.detector, d.actions) for d in decisions] == [
        ("operator", ["rollback", "scale_lr"]),
        ("operator", ["load_policies"]),
        ("pressure > 0.25", ["stop"]),
    ]


def test_two_ranks_take_commands_at_the_same_step():
    meeting = Path("meeting").resolve()
    ranks = [launch.start(cluster._enter, rank, 2, meeting, two_ranks, ()) for rank in range(2)]
    launch.wait_until(is_live)
    send("rollback", "scale_lr: 0.5")
    Path("new.yaml").write_text("policies: [{when: {metric: pressure, above: 0.25}, do: stop}]")
    send(config=Path("new.yaml"))
    assert launch.finish(*ranks) == [0, 0]
