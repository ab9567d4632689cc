"""Every command, flag and JSON key of release 0.1.0. They must keep working: never adapt this."""

import json
import shutil
from pathlib import Path

import pytest

import autopilot

RUN = Path(__file__).parent / "samples" / "0.1.0" / "permanent_cut" / "run"
DECISION = {
    *("id", "step", "detector", "actions", "message", "evidence", "advice", "changes", "time"),
    *("intervention", "dry_run", "restored_step", "gave_up", "outcome"),
}
REPLAY = {"verified", "steps", "status", "decisions", "superseded", "difference", "problem"}
PLUGIN = """
import autopilot

@autopilot.register
class Wave(autopilot.Action):
    name = "wave"
"""


@pytest.fixture
def as_json(cli):
    def run(*args, status=0):
        result = cli(*args, "--json")
        assert result.status == status
        return json.loads(result.out)

    return run


@pytest.fixture
def own_policy():
    Path("plugin.py").write_text(PLUGIN)
    Path("own.yaml").write_text("policies: [{when: nan, do: [skip_step, wave]}]")
    return "own.yaml", "--import", "plugin.py"


def test_version_and_bad_usage(cli):
    assert cli("--version").out.strip() == autopilot.__version__
    assert cli("replay", "no-such-run").status == cli("no-such-command").status == 2


def test_replay(cli, as_json):
    result = as_json("replay", RUN)
    assert set(result) >= REPLAY and set(result["decisions"][0]) >= DECISION
    assert (result["verified"], result["steps"], result["status"]) == (True, 130, "finished")
    assert result["difference"] is result["problem"] is None and result["superseded"] == []
    assert result["decisions"][0]["evidence"]["loss"] == "NaN"
    for flags in ([], ["--follow"]):
        shown = cli("replay", RUN, *flags)
        assert shown.status == 0 and "Verified" in shown.out and "rolled back" in shown.out


def test_replay_exits_with_1_where_a_decision_was_edited(as_json):
    text = (RUN.parents[2] / "0.2.0/permanent_cut/run/decisions.jsonl").read_text()
    edited = text.replace('"actions":["rollback","scale_lr"]', '"actions":["skip_step"]')
    Path("edited.jsonl").write_text(edited)
    result = as_json("replay", "edited.jsonl", status=1)
    assert not result["verified"] and result["checks"][0]["result"] == "failed"


def test_replay_under_other_policies(as_json, own_policy):
    result = as_json("replay", RUN, "--config", *own_policy)
    assert set(result) >= REPLAY | {"recorded", "parting", "caveat"}
    assert result["decisions"][0]["actions"] == ["skip_step", "wave"]
    assert result["recorded"][0]["actions"] == ["rollback", "scale_lr"]
    assert result["parting"]["step"] == 40 and {"recorded", "derived"} <= set(result["parting"])


def test_scan(cli, as_json, own_policy):
    rows = (f"{step},{'nan' if step == 30 else 1 + 1 / step}" for step in range(1, 60))
    Path("log.csv").write_text("\n".join(["step,ce", *rows]))
    result = as_json("scan", "log.csv", "--column", "loss=ce", "--config", *own_policy)
    assert set(result) >= {"format", "columns", "rows", "notes", "findings", "decisions"}
    assert (result["rows"], result["columns"]["loss"]) == (59, "ce")
    finding = {"detector", "step", "message", "evidence", "advice"}
    assert set(result["findings"][0]) >= finding and set(result["decisions"][0]) >= DECISION
    assert result["decisions"][0]["step"] == 30 and "nan" in cli("scan", RUN).out


def test_report(cli):
    for flags, page in (([], "report.html"), (["-o", "a"], "a"), (["--output", "b"], "b")):
        assert cli("report", RUN, *flags).status == 0 and "rolled back" in Path(page).read_text()


def test_init_validate_and_schema(cli, as_json, own_policy):
    assert [cli("init").status, cli("init").status, cli("init", "--force").status] == [0, 2, 0]
    assert cli("init", "other.yaml").status == cli("validate", "other.yaml").status == 0
    result = as_json("validate", *own_policy)
    assert result["valid"] is True and result["config"]["policies"][0]["when"] == ["nan"]
    schema = cli("schema", "--import", "plugin.py").out
    assert "policies" in json.loads(schema)["properties"] and "wave" in schema


def test_sync_and_reading_a_run_back(cli, as_json, monkeypatch):
    shutil.copytree(RUN, "run")
    uri = f"sqlite:///{Path.cwd()}/store.db"
    synced = cli("sync", "run", "--tracker", "mlflow", "--uri", uri)
    assert synced.status == 0
    monkeypatch.setattr("mlflow.tracking._tracking_service.utils._tracking_uri", None)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    address = synced.out.splitlines()[0].split()[-1]
    assert address.startswith("mlflow:") and as_json("replay", address)["steps"] == 130
