"""Writes go through the real client, offline. Only `wandb.Api`, which needs a server, is faked."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import wandb

from autopilot import journal, trackers
from autopilot.config.trackers import Trackers
from autopilot.errors import AutopilotError
from autopilot.records import End
from tests.trackers.support import EPOCH, PATIENCE, OfflineRun, Run, until


def test_an_own_run_gets_curves_summary_alerts_and_files():
    run = Run(tracker={"wandb": {"project": "digits"}}).train(500).train(1, loss=50.0)
    run.decide("loss_spike", "Ask <!channel>.").train(500)
    (run.dir / "report.html").write_text("<p>report</p>")
    run.end("gave_up")

    found = OfflineRun(run.id)
    assert run.publisher.destinations == ["W&B (project digits, offline)"]
    assert (501, 50) in found.curve("autopilot/loss")
    assert {(500, 0), (501, 1), (1001, 1)} <= set(found.curve("autopilot/interventions"))
    assert found.summary["autopilot/headline"].startswith("Gave up after 1,001 steps, with 1 ")
    assert found.summary["autopilot/verdict"].startswith("Needs attention. ")
    table = next(found.files.rglob("intervention_table*.json"))
    assert "skipped the update" in table.read_text()
    (alert,) = found.alerts
    assert alert.title == "autopilot: loss_spike" and "Step 501: Ask &lt;!channel" in alert.text
    assert (found.files / "autopilot/decisions.jsonl").read_bytes() == run.journal.read_bytes()
    assert (found.files / "autopilot/report.html").exists()
    assert found.exit_codes == [1] and wandb.run is None and run.warnings == []
    assert "up to date" in trackers.sync(run.dir)[0]


def test_the_summary_describes_the_weights_that_were_kept():
    with wandb.init() as mine:  # it finishes before the pilot closes, as a trainer's run can
        run = Run(tracker="auto").train(4).validate(val_loss=0.52).train(4).validate(val_loss=0.81)
        run.decide("overfitting", actions=["restore_best", "stop"], restored_step=4)
    run.end("stopped")
    summary = OfflineRun(mine.id).summary
    assert summary["autopilot/final/val_loss"] == 0.52
    assert summary["autopilot/weights"].startswith("The model holds the weights of step 4, rest")


@pytest.mark.parametrize(("private", "status"), [(False, "failed"), (True, "finished")])
def test_a_joined_run_that_is_still_open_hears_of_a_crash_after_the_close(private, status):
    with wandb.init() as mine:
        run = Run(tracker="auto").train(5).end()
        if private:
            (run.dir / trackers.PRIVATE).touch()
        writer = journal.Writer(run.journal, pytest.fail)
        writer.write(End(5, EPOCH + 1, "failed", "NameError: tpyo"))
        writer.close()
        trackers.publish_late_end(Trackers(), run.dir, PATIENCE)
    found = OfflineRun(mine.id)
    assert found.summary["autopilot/status"] == status and found.exit_codes == [0]
    assert ("tpyo" in found.summary["autopilot/verdict"]) != private


def test_each_metric_gets_its_axis_by_name_beside_a_trainers_pattern():
    with wandb.init() as mine:
        mine.define_metric("*", step_metric="train/global_step")
        Run(tracker="auto").train(5).end()
    found = OfflineRun(mine.id)
    logged = {name for name in found.history[0] if name.startswith("autopilot/")}
    charted = {name for name in logged if "/curve/" not in name} - {"autopilot/step"}
    assert {found.axes[name] for name in charted} == {"autopilot/step"}
    assert [name for name in found.axes if "*" in name] == ["*"]


def test_a_separate_run_beside_a_sweeps_trial(monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
    monkeypatch.setenv("WANDB_RUN_ID", "trial1")
    with wandb.init() as trial:
        run = Run(tracker={"wandb": {"join": False}}).train(5).end()
        assert wandb.setup().settings.sweep_id == "sweep1"
    assert trial.id == "trial1" != run.id and run.warnings == []
    assert len(OfflineRun(run.id).curve("autopilot/loss")) == 5
    assert OfflineRun("trial1").history == []


def test_joining_loses_none_of_the_users_data():
    mine = wandb.init()
    run = Run(tracker="auto")
    for step in range(1, 7):
        mine.log({"mine": step}, step=step)
        run.train(3).decide()
        until(lambda: run.cursor["offset"] == run.journal.stat().st_size)
    run.end()
    mine.log({"mine": 7}, step=7)
    mine.finish()

    found = OfflineRun(mine.id)
    assert found.curve("mine", axis="_step") == [(step, step) for step in range(1, 8)]
    assert [step for step, _ in found.curve("autopilot/loss")] == [3, 6, 9, 12, 15, 18]
    assert not Path("mlflow.db").exists() and run.warnings == []


def test_the_user_may_finish_first():
    with wandb.init() as mine:
        run = Run(tracker="auto").train(5).train(1, loss=50.0).train(5).decide().train(2)
    run.end()

    found = OfflineRun(mine.id)
    (row,) = found.history
    assert (row["autopilot/step"], row["autopilot/interventions"]) == (13, 1)
    assert row["autopilot/peak/loss"] == 50
    assert [6, 50] in json.loads(next(found.files.rglob("loss_table*")).read_text())["data"]
    assert len(found.alerts) == 1 and run.warnings == []
    assert "up to date" in trackers.sync(run.dir)[0]


def test_what_follows_the_users_finish_is_left_for_sync():
    with wandb.init() as mine:
        run = Run(tracker={"wandb": {"commit": True}}).train(5)
    run.train(5).end()
    assert len(OfflineRun(mine.id).curve("autopilot/loss")) == 5
    assert len(run.warnings) == 1 and "finished before training" in run.warnings[0]
    trackers.sync(run.dir)
    assert len(OfflineRun(run.id).curve("autopilot/loss")) == 10


def test_a_missing_key_warns_instead_of_prompting(monkeypatch, tmp_path):
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "absent"))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1")
    monkeypatch.setattr(wandb, "init", None)  # whatever happens, this test stays offline
    run = Run(tracker={"wandb": {"mode": "online"}}).train(3).end()
    assert len(run.warnings) == 1 and "wandb login" in run.warnings[0]


def serve(monkeypatch, run_id):
    found = OfflineRun(run_id)

    def file(name):
        def download(root, replace):
            target = Path(root, name)
            target.parent.mkdir(parents=True)
            target.write_bytes((found.files / name).read_bytes())
            return target.open()

        return SimpleNamespace(size=int((found.files / name).exists()), download=download)

    run = SimpleNamespace(
        config=found.config,
        scan_history=lambda: found.history,
        files=lambda names: map(file, names),
    )
    monkeypatch.setattr(wandb, "Api", lambda timeout: SimpleNamespace(run={"e/p/id": run}.get))


def test_an_own_run_reads_back_on_its_own_axis(monkeypatch, tmp_path):
    run = Run(tracker="wandb").train(200).end()
    serve(monkeypatch, run.id)
    copy = trackers.fetch_journal("wandb:e/p/id", tmp_path / "copy")
    assert copy.read_bytes() == run.journal.read_bytes()
    rows = [row for row in trackers.fetch_history("wandb:e/p/id") if "autopilot/loss" in row]
    assert rows[-1]["step"] == 200 and all(row["autopilot/loss"] == 1 / row["step"] for row in rows)


def test_history_of_a_run_that_never_used_autopilot(monkeypatch, tmp_path):
    with wandb.init() as mine:
        mine.log({"loss": 1, "phase": "warm-up", "done": False}, step=10)
        mine.log({"loss": math.inf}, step=20)
    serve(monkeypatch, mine.id)
    rows = list(trackers.fetch_history("wandb:e/p/id"))
    assert rows == [{"step": 10, "loss": 1}, {"step": 20, "loss": math.inf}]
    with pytest.raises(AutopilotError, match="has no autopilot/decisions"):
        trackers.fetch_journal("wandb:e/p/id", tmp_path)


def test_a_disabled_wandb_stays_silent():
    own = Run("own", {"wandb": {"mode": "disabled"}}).train(3).decide().end()
    with wandb.init(mode="disabled"):
        joined = Run("joined", "auto").train(3).decide().end()
    assert own.warnings == joined.warnings == []
    assert not list(Path().rglob("*.wandb"))


@pytest.mark.parametrize(
    ("argument", "kept"), [("s3://bucket/a", True), ("s3://me:pw@bucket/a", False)]
)
def test_a_command_line_with_a_secret_stays_out_of_an_own_run(monkeypatch, argument, kept):
    monkeypatch.setattr("sys.argv", ["train.py", "--resume", argument])
    Run(tracker="wandb").train(2).end()
    stored = b"".join(file.read_bytes() for file in Path("wandb").rglob("*.wandb"))
    assert (argument.encode() in stored) == kept
