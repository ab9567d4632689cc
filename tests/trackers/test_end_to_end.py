"""Real training through `wrap`, read back from the trackers."""

import json
import math
from pathlib import Path

import mlflow
import torch
import wandb
from typer.testing import CliRunner

import autopilot
from autopilot import trackers
from autopilot.cli import app
from tests.integrations.script.launch import forked_python
from tests.trackers.support import PATIENCE, OfflineRun, curve


def train(tracker, steps=30, **keywords):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    inputs = torch.randn(steps, 8, 4)
    inputs[9] = math.nan
    config = {"tracker": tracker, "checkpoint": {"every_steps": 10}, "close_seconds": PATIENCE}
    # Some of the default policies go by the clock and by memory.
    config |= {"defaults": False, "policies": [{"when": "nan", "do": "skip_step"}]}
    with autopilot.wrap(model, optimizer, config=config, run_dir="run", **keywords) as pilot:
        for batch in pilot.batches(inputs):
            pilot.step(lambda x: (model(x) - x[:, :1]).square().mean(), batch)
        pilot.observe(val_loss=0.25)
    return pilot


def run_ids():
    places = json.loads(Path("run/trackers.json").read_text())["places"]
    return [cursor["run_id"] for cursor in places]


def test_a_run_reaches_both_trackers_and_replays_from_mlflow(client):
    pilot = train(["mlflow", "wandb"])
    mlflow_id, wandb_id = run_ids()
    found = client.get_run(mlflow_id)
    assert found.info.status == "FINISHED"
    assert "Step 10, nan" in found.data.tags["mlflow.note.content"]
    names = {"loss", "val_loss", "grad_norm", "lr", "step_time", "interventions"}
    assert {f"autopilot/{name}" for name in names} <= set(found.data.metrics)
    assert "autopilot/report.html" in [
        f.path for f in client.list_artifacts(mlflow_id, "autopilot")
    ]
    offline = OfflineRun(wandb_id)
    assert offline.curve("autopilot/val_loss") == [(30, 0.25)] and offline.exit_codes == [0]
    assert all("up to date" in line for line in trackers.sync(Path("run"))[:2])

    done = CliRunner().invoke(app, ["replay", f"mlflow:{mlflow_id}", "--json"])
    replayed = json.loads(done.stdout)
    assert done.exit_code == 0 and replayed["verified"]
    assert [d["step"] for d in replayed["decisions"]] == [d.step for d in pilot.decisions] == [10]


def test_auto_joins_both_open_runs(client, users_run):
    with wandb.init() as mine:
        train("auto")
        mine.log({"mine": 1}, step=0)
    assert run_ids() == [users_run, mine.id]
    assert mlflow.active_run().info.run_id == users_run
    assert client.get_run(users_run).data.metrics["autopilot/interventions"] == 1
    (row,) = OfflineRun(mine.id).history
    assert (row["mine"], row["autopilot/interventions"]) == (1, 1)


def test_resume_goes_on_in_the_same_run(client):
    train("auto", steps=20)
    (run_id,) = run_ids()
    pilot = train("auto", steps=40, resume=True)
    assert run_ids() == [run_id] and pilot.steps > 20
    steps = [step for step, _ in curve(client, run_id, "autopilot/lr")]
    assert steps == sorted(set(steps)) and (steps[0], steps[-1]) == (1, pilot.steps)


NEVER_CLOSED = f"""
import autopilot, torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
config = dict(tracker=["mlflow", "wandb"], close_seconds={PATIENCE})
pilot = autopilot.wrap(model, optimizer, config=config, run_dir="run")
for _ in range(5):
    pilot.step(lambda x: model(x).square().mean(), torch.ones(2, 4))
raise KeyError("a bug in the script")
"""


def test_a_crashed_script_ends_its_runs_as_failed(client):
    done = forked_python(NEVER_CLOSED)
    assert done.returncode == 1 and done.stderr.count("Traceback") == 1
    mlflow_id, wandb_id = run_ids()
    assert client.get_run(mlflow_id).info.status == "FAILED"
    offline = OfflineRun(wandb_id)
    assert offline.summary["autopilot/status"] == "failed" and offline.exit_codes == [1]
    assert len(offline.curve("autopilot/loss")) == 5


def test_an_error_after_the_run_has_closed_reaches_its_tracker(client):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    config = {"close_seconds": 1e9}  # for "no limit", since an infinity is refused
    with autopilot.wrap(model, optimizer, config=config, run_dir="run") as pilot:
        pilot.step(lambda x: model(x).square().mean(), torch.ones(2, 4))
    pilot._run._late_errors.save(KeyError("a typo in the last line"))
    found = client.get_run(*run_ids())
    assert found.info.status == "FAILED" and "last.pt" in found.data.tags["mlflow.note.content"]
