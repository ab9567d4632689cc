import json
import math
import os
from pathlib import Path
from urllib.parse import unquote

import mlflow
import pytest

from autopilot import trackers
from autopilot.errors import AutopilotError
from autopilot.records import End, Outcome
from autopilot.trackers import follower
from autopilot.trackers.mlflow import MlflowSink
from tests.trackers.support import Run, curve, new_store, until

DESCRIPTION = "mlflow.note.content"


def test_a_run_shows_what_was_done_when_and_why(client):
    settings = {"experiment": "digits", "run_name": "first", "tags": {"seed": 3}}
    run = Run(tracker={"mlflow": settings}).train(99).train(1, loss=math.inf)
    run.decide(evidence={"count": 1, "diagnosis": {"summary": "The input held NaN."}})
    run.train(100).writer.write(Outcome(1, 200, "recovered", "Fine again."))
    (run.dir / "report.html").write_text("<p>report</p>")
    run.end()

    found = client.get_run(run.id)
    assert run.publisher.destinations == ["MLflow at sqlite:///mlflow.db"]
    assert (found.info.status, found.info.run_name) == ("FINISHED", "first")
    assert client.get_experiment(found.info.experiment_id).name == "digits"
    assert (found.data.tags["seed"], found.data.params) == ("3", {"autopilot.model": "Linear"})
    loss = dict(curve(client, run.id, "autopilot/loss"))
    assert (loss[1], loss[200]) == (1, 1 / 200) and math.isnan(loss[100])
    stairs = dict(curve(client, run.id, "autopilot/interventions"))
    assert (stairs[99], stairs[100], stairs[200]) == (0, 1, 1)
    description = found.data.tags[DESCRIPTION]
    assert description.startswith("autopilot: Recovered. The model holds the weights of step 200.")
    assert "The input held NaN. Autopilot skipped the update. The run recovered." in description
    assert "/artifacts/autopilot/report.html?workflowType=machine_learning)" in description
    files = Path(client.download_artifacts(run.id, "autopilot"))
    assert (files / "decisions.jsonl").read_bytes() == run.journal.read_bytes()
    assert (files / "report.html").read_text() == "<p>report</p>"
    (row,) = json.loads((files / "interventions.json").read_text())["data"]
    assert row[:4] == [100, "nan", "skipped the update", "recovered"]
    assert run.warnings == [] and mlflow.active_run() is None


def stop_early(run):
    run.train(40).validate(val_loss=0.52, accuracy=0.9).train(40).validate(val_loss=0.81)
    return run.decide("overfitting", actions=["restore_best", "stop"], restored_step=40)


def test_the_final_metrics_are_those_of_the_weights_that_were_kept(client):
    run = stop_early(Run(tracker="mlflow")).end("stopped")
    data = client.get_run(run.id).data
    assert data.metrics["autopilot/val_loss"] == 0.81
    assert {k: v for k, v in data.metrics.items() if "/final/" in k} == {
        "autopilot/final/val_loss": 0.52,
        "autopilot/final/accuracy": 0.9,
    }
    assert data.tags["autopilot.verdict"] == "Stopped by policy"
    assert not any(
        "final" in name for row in trackers.fetch_history(f"mlflow:{run.id}") for name in row
    )

    Run(tracker="mlflow", resume_at=40).train(10).validate(val_loss=0.4).end()
    data = client.get_run(run.id).data
    assert data.metrics["autopilot/final/val_loss"] == 0.4
    assert math.isnan(data.metrics["autopilot/final/accuracy"])
    assert data.tags[DESCRIPTION].count("The model holds") == 1


def test_the_link_names_the_run_and_the_training_view(client):
    said = []
    run = Run(tracker="mlflow", inform=said.append).train(1).end()
    experiment = client.get_run(run.id).info.experiment_id
    assert set(said) == {
        f"to view the run, start `mlflow ui --backend-store-uri {client.tracking_uri}` and open "
        f"http://127.0.0.1:5000/#/experiments/{experiment}/runs/{run.id}"
        "?workflowType=machine_learning"
    }
    assert run.publisher.url is None  # nobody else could open it


def test_a_deleted_experiment_gets_a_successor(client):
    client.delete_experiment(client.create_experiment("autopilot"))
    run = Run(tracker="mlflow").train(3).end()
    experiment = client.get_experiment(client.get_run(run.id).info.experiment_id)
    assert experiment.name == "autopilot-2" and run.warnings == []


def test_databricks_gets_an_absolute_experiment_name(client, monkeypatch):
    monkeypatch.setattr("autopilot.trackers.mlflow_store.connect", lambda uri: client)
    run = Run(tracker={"mlflow": {"uri": "databricks"}}).train(1).end(None)
    experiment = client.get_experiment(client.get_run(run.id).info.experiment_id)
    assert experiment.name == "/Shared/autopilot"


def test_a_store_that_refuses_overwrites_gets_the_whole_journal(client, monkeypatch, tmp_path):
    from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

    def write_once(self, file, folder, write=LocalArtifactRepository.log_artifact):
        if Path(self.artifact_dir, folder, Path(file).name).exists():
            raise Exception("UserError: Resource Conflict: ArtifactId already exists")
        write(self, file, folder)

    monkeypatch.setattr(LocalArtifactRepository, "log_artifact", write_once)
    Run(tracker="mlflow").train(1).decide().end()
    for done in (1, 101):
        run = Run(tracker="mlflow", resume_at=done, decisions=1).train(100).decide().end()
        copy = trackers.fetch_journal(f"mlflow:{run.id}", tmp_path / "copy")
        assert copy.read_bytes() == run.journal.read_bytes() and run.warnings == []


def test_a_backlog_that_outlasts_close_does_not_leave_the_run_running(client, monkeypatch):
    def too_slow(self, batch, retry):
        raise follower._PastDeadline

    run = Run().train(12_000).end("gave_up")
    monkeypatch.setattr(MlflowSink, "log", too_slow)
    with pytest.raises(AutopilotError, match="did not finish in time"):
        trackers.sync(run.dir)
    found = client.get_run(run.id)
    assert found.info.status == "FAILED" and "Gave up after 12,000" in found.data.tags[DESCRIPTION]


def test_a_decision_shows_without_waiting_for_the_next_round(client, monkeypatch):
    monkeypatch.setattr(follower, "_POLL_SECONDS", math.inf)
    run = Run(tracker="auto")
    until(lambda: run.id and DESCRIPTION in client.get_run(run.id).data.tags)  # the first round
    run.train(10).decide()
    until(lambda: run.id and "Step 10" in client.get_run(run.id).data.tags.get(DESCRIPTION, ""))
    assert client.get_run(run.id).info.status == "RUNNING"
    with pytest.raises(AutopilotError, match="is live"):
        trackers.sync(run.dir)
    run.end("gave_up")
    assert client.get_run(run.id).info.status == "FAILED"


def test_two_pilots_share_the_users_run_and_leave_it_open(client, users_run, tmp_path):
    mlflow.log_metric("loss", 7, step=1)
    first = Run("first", "auto").train(5).decide()
    until(lambda: first.cursor["offset"])
    second = Run("second", "mlflow").train(5, loss=9.0).decide("stall")
    first.end(), second.end()

    found = client.get_run(users_run)
    assert found.info.status == "RUNNING"
    metrics = found.data.metrics
    assert (metrics["loss"], metrics["autopilot/loss"], metrics["autopilot/2/loss"]) == (7, 0.2, 9)
    description = found.data.tags[DESCRIPTION]
    assert description.startswith("My *notes*.")
    assert description.count("Step 5, nan") == description.count("Step 5, stall") == 1
    copy = trackers.fetch_journal(f"mlflow:{users_run}/2", tmp_path / "copy")
    assert copy.read_bytes() == second.journal.read_bytes()
    assert list(trackers.fetch_history(f"mlflow:{users_run}/2"))[-1]["autopilot/loss"] == 9


def test_a_run_can_be_handed_over_or_declined(client, users_run):
    other = client.create_run(client.get_run(users_run).info.experiment_id).info.run_id
    handed = Run("handed", "auto", mlflow_run=(client.tracking_uri, other)).train(3).end()
    apart = Run("apart", {"mlflow": {"join": False}}).train(3).end()
    assert handed.id == other and client.get_run(other).info.status == "RUNNING"
    assert client.get_run(apart.id).data.metrics["autopilot/lr"] == 0.1
    assert client.get_run(users_run).data.metrics == {}


def test_a_resume_with_join_false_leaves_the_run_that_was_joined(client, users_run):
    Run(tracker="mlflow").train(3).end()
    run = Run(tracker={"mlflow": {"join": False}}, resume_at=3).train(3).end()
    assert run.id != users_run and len(curve(client, users_run, "autopilot/loss")) == 3


def test_a_resumed_run_goes_on_without_going_back(client, monkeypatch):
    first = Run(tracker="mlflow").train(15).decide().train(5).end(None)
    run_id = first.id
    assert client.get_run(run_id).info.status == "KILLED"
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    Run(first.dir, "mlflow", resume_at=10).train(5).decide().train(15).decide("stall").end()

    found = client.get_run(run_id)
    assert found.info.status == "FINISHED" and not any(Path().iterdir())
    assert [step for step, _ in curve(client, run_id, "autopilot/loss")] == list(range(1, 31))
    assert found.data.metrics["autopilot/interventions"] == 2


def test_two_pilots_create_one_store_where_they_started(tmp_path, monkeypatch):
    runs = [Run(name, "auto").train(3) for name in "ab"]
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert [run.end().warnings for run in runs] == [[], []]
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    assert [client.get_run(run.id).info.run_name for run in runs] == ["a", "b"]
    assert not any(Path().iterdir())
    assert sorted(file.name for file in tmp_path.iterdir()) == [
        "a",
        "b",
        "elsewhere",
        "mlflow.db",
        "mlruns",
    ]


def test_any_metric_name_arrives(client):
    names = ["acc@1", "acc#1", "/a//b/../", "", "x" * 300, "interventions", "größe", "a:b"]
    run = Run(tracker="mlflow").train(1, **{name: 10.0 + i for i, name in enumerate(names)}).end()
    metrics = client.get_run(run.id).data.metrics
    assert sorted(value for value in metrics.values() if value >= 10) == list(range(10, 18))
    assert metrics["autopilot/größe"] == 16 and run.warnings == []


def test_a_refused_metric_costs_no_other(client, monkeypatch):
    monkeypatch.setattr("mlflow.utils.validation.MAX_ENTITY_KEY_LENGTH", 40)
    run = Run(tracker="mlflow").train(3, **{"x" * 50: 1.0}).end()
    assert len(curve(client, run.id, "autopilot/loss")) == 3
    assert len(run.warnings) == 1 and "refuses the metrics xxx" in run.warnings[0]


def test_a_refused_metric_does_not_silence_a_later_loss(client, monkeypatch):
    monkeypatch.setattr("mlflow.utils.validation.MAX_ENTITY_KEY_LENGTH", 40)
    run = Run(tracker="mlflow").train(3, **{"x" * 50: 1.0}).decide()
    until(lambda: run.warnings)
    client.delete_run(run.id)
    run.train(3).end()
    assert len(run.warnings) == 2 and "autopilot sync" in run.warnings[1]


@pytest.mark.parametrize("fate", ["deleted", "unknown"])
def test_a_resumed_run_whose_tracker_run_is_gone_is_published_afresh(client, fate):
    first = Run(tracker="mlflow").train(5).end()
    old, state = first.id, first.dir / "trackers.json"
    client.delete_run(old)
    if fate == "unknown":
        state.write_text(state.read_text().replace(old, "0" * 32))
    run = Run(tracker="mlflow", resume_at=5).train(5).end()
    assert run.warnings == [] and run.id != old
    assert [step for step, _ in curve(client, run.id, "autopilot/loss")] == list(range(1, 11))


def test_the_active_experiment_counts_in_its_own_store_only(client, monkeypatch):
    mine = client.create_experiment("mine", "mine")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", mine)
    new_store("other.db")
    here = Run("here", "mlflow").train(1).end()
    there = Run("there", {"mlflow": {"uri": "sqlite:///other.db"}}).train(1).end()
    assert client.get_run(here.id).info.experiment_id == mine and there.warnings == []


def test_the_default_store_of_a_folder_with_a_percent_sign(tmp_path, monkeypatch):
    (folder := tmp_path / "top%41").mkdir()
    monkeypatch.chdir(folder)
    new_store("mlflow.db")
    run = Run(tracker="auto").train(1).end()
    assert list(tmp_path.iterdir()) == [folder] and run.warnings == []
    assert mlflow.MlflowClient().get_run(run.id).data.metrics["autopilot/loss"] == 1


def test_a_deleted_run_warns_once(client):
    run = Run(tracker="mlflow").train(3).decide()
    until(lambda: run.cursor["offset"])
    client.delete_run(run.id)
    run.train(3).decide().end()
    assert len(run.warnings) == 1 and "deleted" in run.warnings[0]
    trackers.sync(run.dir)
    assert len(curve(client, run.id, "autopilot/loss")) == 6


def test_sync_publishes_an_untracked_run_once(client):
    run = Run().train(300).decide().end()
    assert not (run.dir / "trackers.json").exists()
    assert "received" in trackers.sync(run.dir)[0]
    sent = curve(client, run.id, "autopilot/loss")
    assert sent[-1] == (300, 1 / 300)
    assert "up to date" in trackers.sync(run.dir)[0]

    run_id = run.id
    (run.dir / "trackers.json").write_text("{")
    with pytest.raises(AutopilotError, match="damaged; delete it"):
        trackers.sync(run.dir)
    (run.dir / "trackers.json").unlink()
    trackers.sync(run.dir)
    assert run.id == run_id and curve(client, run_id, "autopilot/loss") == sent


@pytest.mark.parametrize("earlier_attempt", [False, True])
def test_sync_gives_a_killed_run_its_report(client, earlier_attempt):
    run = Run().train(30).end(None)
    page = run.dir / trackers.REPORT
    if earlier_attempt:
        page.touch()
        os.utime(page, (0, 0))
    trackers.sync(run.dir)
    sent = {one.path: one.file_size for one in client.list_artifacts(run.id, "autopilot")}
    assert sent["autopilot/report.html"] == page.stat().st_size > 0


@pytest.mark.parametrize(("version", "accepted"), [(1, True), (2, False)])
def test_the_progress_file_is_versioned(client, version, accepted):
    run = Run().train(1).end()
    cursor = {"tracker": "mlflow", "address": client.tracking_uri, "run_id": "abc"}
    cursor["complete"] = run.journal.stat().st_size
    (run.dir / "trackers.json").write_text(json.dumps({"format": version, "places": [cursor]}))
    if accepted:
        assert trackers.sync(run.dir)[0].endswith("is up to date: mlflow:abc")
    else:
        with pytest.raises(AutopilotError, match="newer release"):
            trackers.sync(run.dir)


def test_history_of_a_run_that_never_used_autopilot(client, users_run, tmp_path):
    for step, value, stamp in [(2, 0.5, 1), (1, 1.0, 2), (2, 0.4, 3), (3, -math.inf, 4)]:
        client.log_metric(users_run, "train/loss", value, stamp, step)
    client.log_metric(users_run, "val", 2.0, step=2)
    assert list(trackers.fetch_history(f"mlflow:{users_run}")) == [
        {"step": 1, "train/loss": 1.0},
        {"step": 2, "train/loss": 0.4, "val": 2.0},
        {"step": 3, "train/loss": -math.inf},
    ]
    with pytest.raises(AutopilotError, match="has no autopilot/decisions"):
        trackers.fetch_journal(f"mlflow:{users_run}", tmp_path)
    with pytest.raises(AutopilotError, match="not found"):
        trackers.fetch_history("mlflow:abc")


def test_metrics_logged_without_a_step_keep_their_order(client, users_run):
    for stamp, value in enumerate([3.0, 2.0, 1.0]):
        client.log_metric(users_run, "loss", value, 10 * stamp + 10)
    client.log_metric(users_run, "val", 2.5, 25)
    assert list(trackers.fetch_history(f"mlflow:{users_run}")) == [
        {"step": 0, "loss": 3.0},
        {"step": 1, "loss": 2.0, "val": 2.5},
        {"step": 2, "loss": 1.0},
    ]


@pytest.mark.parametrize(
    ("run", "cause"),
    [("mlflow:abc", "no MLflow store"), ("mlflow:", "neither"), ("wandb:a", "nei")],
)
def test_reading_creates_nothing(run, cause):
    with pytest.raises(AutopilotError, match=cause):
        trackers.fetch_history(run)
    assert not any(Path().iterdir())


def test_the_link_to_the_runs_in_trouble_finds_one_whose_weights_are_not_finite(client):
    told = []
    Run("healthy", "mlflow").train(3).end()
    broken = Run("broken", "mlflow", inform=told.append).train(3).validate(val_loss=0.5)
    broken.writer.write(End(3, 1.0, "finished", weights_finite=False))
    broken.end(None).publisher.tell_links()
    query = unquote(told[-1].rpartition("searchFilter=")[2])
    (found,) = client.search_runs([client.get_run(broken.id).info.experiment_id], query)
    assert (found.info.run_id, found.info.status) == (broken.id, "FAILED")
    assert "autopilot/final/val_loss" not in found.data.metrics
