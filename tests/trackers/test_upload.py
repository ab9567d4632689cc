"""How a tracker starts in a process that has not imported it. Each test has a new process."""

import os
import subprocess
import sys
from importlib.metadata import requires
from pathlib import Path

import psutil
import pytest

from tests.trackers.support import PATIENCE, until

PRELUDE = """
import os, random, signal, sys
import numpy, psutil
from tests.trackers.support import Run, until

def helpers():
    return [one for one in psutil.Process().children() if "trackers.upload" in str(one.cmdline())]
"""


def run_script(script):
    root = {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-W", "ignore:This process", "-c", PRELUDE + script]  # of a fork
    done = subprocess.run(command, env=os.environ | root, capture_output=True, timeout=2 * PATIENCE)
    assert done.stderr == b"", done.stderr.decode()
    return done


def test_training_never_imports_mlflow_and_one_helper_serves_every_run_until_it_is_idle(client):
    done = run_script("""
from autopilot.trackers import upload
def state():
    return random.getstate(), numpy.random.get_state()[1].tolist(), dict(os.environ)

before, said = state(), []
run = Run("first", "auto", inform=said.append).train(5).decide()
if (child := os.fork()) == 0:
    run.publisher.close(600)
    os._exit(len(run.warnings))
assert os.waitpid(child, 0)[1] == 0
until(lambda: said)
(helper,) = helpers()
helper.send_signal(signal.SIGTERM)  # as a scheduler does to a whole job
run.train(5).validate(val_loss=0.5).end()
second = Run("second", "mlflow").train(3)
assert helpers() == [helper]
upload._IDLE_SECONDS = 0.05
second.end("failed")
until(lambda: not psutil.Process().children())
third = Run("third", "mlflow").train(3).end()
assert run.warnings == second.warnings == third.warnings == []
assert not {"mlflow", "sqlalchemy", "wandb", "torch"} & set(sys.modules)
assert state() == before and run.cursor["complete"] == run.journal.stat().st_size
print(run.id, second.id, third.id)
""")
    first, *later = map(client.get_run, done.stdout.decode().split())
    assert [run.info.status for run in (first, *later)] == ["FINISHED", "FAILED", "FINISHED"]
    assert first.data.metrics["autopilot/loss"] == 0.1
    assert first.data.metrics["autopilot/final/val_loss"] == 0.5


def test_a_helper_that_dies_costs_one_warning_and_no_wait():
    done = run_script("""
run = Run(tracker="mlflow").train(5)
helpers()[0].kill()
until(lambda: run.warnings)
print(*run.train(5).decide().end().warnings, sep="\\n")
""")
    (warning,) = done.stdout.decode().splitlines()
    assert "exited with status -9" in warning and "autopilot sync" in warning


def test_the_helper_ends_with_a_killed_run_whose_loader_workers_linger():
    done = run_script("""
run = Run(tracker="mlflow").train(5)
if (child := os.fork()) == 0:
    os.close(1), os.close(2)
    signal.pause()
print(helpers()[0].pid, child, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
""")
    helper, worker = map(int, done.stdout.split())

    def helper_is_gone():
        try:
            return psutil.Process(helper).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    try:
        assert until(helper_is_gone)
    finally:
        psutil.Process(worker).kill()


@pytest.mark.skipif(
    any(need.startswith("sentry") for need in requires("wandb")),
    reason="older W&B releases import Sentry's integrations in init",
)
def test_starting_a_wandb_run_imports_nothing_on_its_thread():
    done = run_script("""
import threading

class Watch:
    def find_spec(self, name, path=None, target=None):
        if threading.current_thread().name == "autopilot-wandb":
            imported.append(name)

imported = []
sys.meta_path.insert(0, Watch())
run = Run("run", "wandb").train(5)
until(lambda: run.cursor["offset"])
print(imported)
run.end()
""")
    assert done.stdout.decode().strip() == "[]"
