"""The commands that only read a run stay light."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SCRIPT = """
import sys
from autopilot.cli import app

from autopilot.views import console, notify
reading = ("replay run", "replay run --config run.yaml", "report run", "scan run", "runs .")
for command in (*reading, "schema"):
    assert not app(command.split(), standalone_mode=False), command
loaded = {"torch", "mlflow", "wandb", "autopilot.trackers"} & set(sys.modules)
assert not loaded, loaded
"""


def test_reading_a_run_loads_neither_torch_nor_a_tracker():
    shutil.copytree(ROOT / "tests/samples/format-2", "run")
    Path("run.yaml").write_text("clip_norm: 1.0")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
