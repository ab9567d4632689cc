import os
import subprocess
import sys
from pathlib import Path

from tests.trackers.support import PATIENCE

FRESH_PROCESS = """
import importlib._bootstrap, os, random, sys
import numpy
from autopilot.trackers import upload_worker
from tests.trackers.support import PATIENCE, Run

upload_worker._FORK_WAIT_SECONDS = PATIENCE
assert not {"mlflow", "wandb", "torch"} & set(sys.modules)

def state():
    settings = {name: value for name, value in os.environ.items() if "MLFLOW" in name}
    return random.getstate(), numpy.random.get_state()[1].tolist(), settings

before = state()
run = Run(tracker=["mlflow", "wandb"]).train(5).decide()
if (child := os.fork()) == 0:
    assert "sqlalchemy.orm" in sys.modules
    locks = importlib._bootstrap._module_locks.keys() & sys.modules.keys()  # half imported
    held = [name for name in locks if not name.startswith(("mlflow", "wandb"))]
    run.publisher.wake()
    run.publisher.close(600)
    os._exit(len(held) + len(run.warnings))
assert os.waitpid(child, 0)[1] == 0  # W&B has children of its own
run.train(5).end()

import mlflow, wandb
from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_MAX_RETRIES as retries

assert state() == before and run.warnings == []
assert (mlflow.active_run(), mlflow.is_tracking_uri_set(), wandb.run) == (None, False, None)
assert retries.get() == retries.default
(found,) = mlflow.search_runs(experiment_names=["autopilot"], output_format="list")
assert (found.info.status, found.data.metrics["autopilot/loss"]) == ("FINISHED", 0.1)
"""


def test_publishing_leaves_generators_globals_and_forked_children_alone(client):
    root = {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", FRESH_PROCESS]
    done = subprocess.run(command, env=os.environ | root, capture_output=True, timeout=2 * PATIENCE)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b""), done.stderr.decode()
