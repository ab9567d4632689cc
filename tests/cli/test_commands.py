import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import autopilot
from autopilot import cli
from autopilot.config.loading import load_unresolved
from tests import toy
from tests.engine.synthetic import curve
from tests.journal import editing

UNTIMED = "detectors: {slowdown: {min_seconds: 1e9}}\n"  # else a busy machine adds an alert


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # --import adds to it

    def run(*words):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["autopilot", *map(str, words)])
        with pytest.raises(SystemExit) as exit_:
            cli.main()
        out, err = capsys.readouterr()
        if "--json" in words and out:
            return exit_.value.code, json.loads(out, parse_constant=pytest.fail)
        return exit_.value.code, " ".join((out + err).split())

    return run


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded") / "run"
    model = toy.network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    bad, poisoned = toy.bad_batches(20), toy.poison(model, 90)
    config = toy.QUIET | {"detectors": {"slowdown": {"min_seconds": 1e9}}}
    with autopilot.wrap(model, optimizer, config=config, run_dir=folder) as pilot:
        toy.train(pilot, model, optimizer, 120, before=lambda *a: bad(*a) or poisoned(*a))
    return folder


@pytest.fixture
def run(recorded):
    return shutil.copytree(recorded, Path("run"))


def test_replay_explains_and_verifies(command, run):
    code, text = command("replay", run)
    assert code == 0 and "rolled back to step 75" in text and "Verified" in text
    code, data = command("replay", run, "--json")
    assert code == 0 and data["verified"] is True
    assert [(d["step"], d["detector"], d["actions"], d["outcome"]) for d in data["decisions"]] == [
        (20, "nan", ["skip_step"], "recovered"),
        (90, "nan", ["rollback", "scale_lr"], "recovered"),
    ]


def is_at(record, kind, step):
    return record["type"] == kind and record["step"] == step


TAMPERING = {
    "changed action": (
        90,
        lambda r: [{**r, "actions": ["stop"]} if is_at(r, "decision", 90) else r],
    ),
    "changed target": (
        90,
        lambda r: [{**r, "restored_step": 1} if is_at(r, "decision", 90) else r],
    ),
    "removed decision": (20, lambda r: [] if is_at(r, "decision", 20) else [r]),
    "doubled decision": (20, lambda r: [r, r] if is_at(r, "decision", 20) else [r]),
    "changed outcome": (
        70,
        lambda r: [{**r, "verdict": "worse"} if is_at(r, "outcome", 70) else r],
    ),
    "changed observation": (
        40,
        lambda r: [{**r, "metrics": {"loss": "NaN"}} if is_at(r, "observation", 40) else r],
    ),
    "removed observation": (41, lambda r: [] if is_at(r, "observation", 40) else [r]),
}


@pytest.mark.parametrize("how", TAMPERING)
def test_replay_names_the_first_difference(command, run, how):
    step, change = TAMPERING[how]
    path = run / "decisions.jsonl"
    records = [new for line in path.read_text().splitlines() for new in change(json.loads(line))]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    code, text = command("replay", run)
    assert code == 1 and f"step {step}" in text.partition("Not verified")[2]
    code, data = command("replay", run, "--json")
    assert code == 1 and data["verified"] is False


def test_replay_under_other_policies(command, run):
    Path("other.yaml").write_text(
        UNTIMED + "policies: [{when: nan, if: {damaged: true}, do: stop}]"
    )
    code, data = command("replay", run, "--config", "other.yaml", "--json")
    assert code == 0 and [d["actions"] for d in data["decisions"]] == [["skip_step"], ["stop"]]
    _, text = command("replay", run, "--config", "other.yaml")
    assert "differs is at step 90" in text and "no longer predicts anything" in text
    Path("same.yaml").write_text("")
    assert "the same interventions" in command("replay", run, "--config", "same.yaml")[1]


def test_a_run_with_an_unknown_detector_is_shown_and_verifies_once_it_is_imported(command, run):
    path = run / "decisions.jsonl"
    renamed = json.dumps(editing.load(path)).replace('["overfitting"]', '["my_rule"]')
    editing.save(path, json.loads(renamed))
    code, text = command("replay", run)
    assert code == 1 and "rolled back" in text and "--import" in text
    Path("mine.py").write_text(
        "import autopilot\n@autopilot.register\nclass Mine(autopilot.Detector):\n"
        "    name = 'my_rule'\n    evidence = ('improved',)\n"  # which the renamed policy tests
        "    def check(self, seen): return None\n"
    )
    done = subprocess.run([sys.executable, "-m", "autopilot", "replay", run, "--import", "mine.py"])
    assert done.returncode == 0


def test_scan_finds_an_episode_once_and_takes_a_column(command):
    healthy = curve()
    rows = [f"{s},{math.nan if s > 300 else healthy(s)},1\n" for s in range(1, 330)]
    Path("log.csv").write_text("step,objective,loss\n" + "".join(rows))
    code, data = command("scan", "log.csv", "--column", "loss=objective", "--json")
    assert code == 0 and data["columns"]["loss"] == "objective"
    assert [(f["step"], f["detector"]) for f in data["findings"]] == [(301, "nan")]
    assert data["decisions"][0]["actions"] == ["skip_step"]
    assert "loss=objective" in command("scan", "log.csv", "--column", "loss=objective")[1]


def test_init_writes_a_valid_file_and_keeps_an_existing_one(command):
    assert command("init")[0] == 0
    code, text = command("validate", "policies.yaml")
    assert code == 0 and "restore_best, stop" in text
    assert load_unresolved(Path("policies.yaml")).uses("restore_best")
    Path("policies.yaml").write_text("mine")
    assert command("init")[0] == 2 and Path("policies.yaml").read_text() == "mine"


def test_report_and_schema(command, run):
    assert command("report", run, "-o", "page.html")[0] == 0
    assert "rolled back to step 75" in Path("page.html").read_text()
    assert (
        "scale_clip_norm"
        in json.loads(command("schema")[1])["$defs"]["Action"]["anyOf"][1]["properties"]
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("replay missing", "does not exist"),
        ("replay .", "the newest run inside it is run"),
        ("replay run --config missing.yaml", "cannot read"),
        ("replay run --follow --json", "--follow"),
        ("replay run --import nowhere", "nowhere"),
        ("replay run --import run/decisions.py", "--import run/decisions.py: FileNotFoundError"),
        ("replay run --import ./mine", "--import ./mine"),
        ("replay ~$run", "does not exist"),
        ("scan ~$log.csv", "no such file"),
        ("validate ~$p.yaml", "cannot read"),
        ("scan run --column loss=a --column loss=b", "loss twice"),
        ("report run -o run/decisions.jsonl", "journal itself"),
        ("scan missing.csv", "missing.csv"),
        ("scan run --column loss", "ROLE=NAME"),
        ("validate run", "cannot read"),
        ("fly", "No such command"),
    ],
)
def test_bad_input_exits_with_2_and_the_cause(command, run, words, cause):
    code, text = command(*words.split())
    assert code == 2 and cause in text
