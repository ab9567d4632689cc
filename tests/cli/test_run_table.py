import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import autopilot
from autopilot.cli import app
from autopilot.errors import AutopilotError
from autopilot.journal import Writer
from autopilot.journal.io import is_live
from autopilot.records import End
from autopilot.views import overview
from tests.views.records import decision, evaluation, hostile_run, rescued_run, start, steps

HOLD_THE_LOCK = """
import sys
from autopilot.state.run_folder import claim
claim(sys.argv[1], resume=True)
print(flush=True)
sys.stdin.read()
"""


def write(folder, records):
    Path(folder).mkdir(parents=True, exist_ok=True)
    writer = Writer(Path(folder, "decisions.jsonl"), pytest.fail)
    for record in records:
        writer.write(record)
    writer.close()


def table(*arguments):
    result = CliRunner().invoke(app, ["runs", *arguments], env={"COLUMNS": "80"})
    assert result.exit_code == 0, result.exception
    return result.output


def listed(*arguments):
    return {run["name"]: run for run in json.loads(table(*arguments, "--json"))["runs"]}


def test_a_pipe_gets_whole_names():
    name = "SentenceTransformer-" * 4
    write(f"all/{name}", rescued_run())
    assert name in CliRunner().invoke(app, ["runs", "all"], env={"COLUMNS": None}).output


def test_trouble_comes_first_in_80_columns():
    trained = [start(), *steps(1, 40), evaluation(40, 0.52), *steps(41, 80)]
    restore = decision(1, 80, "overfitting", ["restore_best", "stop"], restored_step=40)
    alert = decision(1, 3, "stale_gradients", ["alert"], intervention=False)
    write("all/a-rescued", rescued_run())
    write("all/early", [*trained, evaluation(80, 0.81), restore, End(80, 0, "stopped")])
    write("all/killed", trained)
    write("all/sweep/a-very-long-name-lr=0.001-seed=7", [*trained, alert, End(80, 0, "finished")])
    write("all/oom", [start(), End(0, 0, "failed", "RuntimeError: out of memory in the loader")])
    write("all/store/1/artifacts/autopilot", rescued_run())
    Path("all/sweep/loop").symlink_to("..")
    assert table("all").splitlines() == [
        "run               verdict  status    steps  val_loss   acted  cause",
        "killed            bad      died         80      0.52*      0  no end recorded",
        "oom               bad      failed        0         -       0  RuntimeError...",
        "swee..001-seed=7  warn     finished     80      0.52*      0  stale gradients",
        "a-rescued         good     finished    200       0.3       1  nan",
        "early             good     stopped      80      0.52       1  overfitting",
        "",
        "5 runs: 1 died, 1 failed, 2 finished, 1 stopped.",
        "acted: the number of interventions. *: of earlier weights than the last.",
    ]
    early = listed("all")["early"]
    assert (early["run_dir"], early["weights_step"]) == (str(Path("all/early")), 40)
    assert early["validation"] == {"val_loss": 0.52}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no decisions.jsonl"),
        (b"", "the journal has no start"),
        (b"\x00\xff\n", "journal line 1"),
        (b'{"type":"start","format":99}\n', "upgrade"),
        (b"[" * 5000 + b"\n", "journal line 1"),
    ],
)
def test_a_damaged_folder_is_a_row(content, cause):
    write("good", rescued_run())
    Path("bad").mkdir()
    Path("bad/.lock").touch()
    Path("bad/overview.json").write_text("[")
    if content is not None:
        Path("bad/decisions.jsonl").write_bytes(content)
    bad, good = listed().values()
    assert (bad["status"], good["status"]) == ("damaged", "finished") and cause in bad["cause"]
    assert table().splitlines()[1].startswith("bad   bad      damaged")


def test_text_from_a_run_stays_text():
    write("a\x1b[2Jb", hostile_run())
    assert table().replace("\n", "").isprintable() and "a\\x1b[2Jb" in table()


def test_live_is_told_from_killed_and_keeps_its_lock():
    write("run", [start(), *steps(1, 5)])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parents[2]}
    with subprocess.Popen(
        [sys.executable, "-c", HOLD_THE_LOCK, Path("run").absolute()], **pipes
    ) as run:
        run.stdout.readline()
        assert [listed()["run"]["status"] for _ in range(2)] == ["live", "live"]
        run.kill()
    assert listed()["run"]["status"] == "died"


def train(steps, **keywords):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    config = {"tracker": "none", "report": False, "checkpoint": {"every_steps": 5}}
    pilot = autopilot.wrap(model, optimizer, config=config, **keywords)
    for _ in range(steps):
        pilot.step(lambda x: model(x).square().mean(), torch.ones(2, 2))
    return pilot


def test_an_ended_run_is_listed_without_its_journal_being_read(monkeypatch):
    with train(10, run_dir="autopilot-runs/run") as pilot:
        pilot.observe(val_loss=math.inf)
    shutil.copytree("autopilot-runs/run", "autopilot-runs/uncached")
    Path("autopilot-runs/uncached/overview.json").unlink()
    read, facts = [], overview.read_facts
    monkeypatch.setattr(overview, "read_facts", lambda *args: read.append(args[0]) or facts(*args))
    cached, uncached = listed().values()
    assert [folder.name for folder in read] == ["uncached"]
    assert cached | {"name": "", "run_dir": ""} == uncached | {"name": "", "run_dir": ""}
    assert (cached["steps"], cached["cause"]) == (10, "val_loss not finite")

    with train(5, run_dir="autopilot-runs/run", resume=True):
        assert listed()["run"]["status"] == "live"  # from the process that holds the lock
        probe = "from autopilot.journal.io import *; assert is_live(Path(sys.argv[1]))"
        folder, root = Path("autopilot-runs/run").absolute(), Path(__file__).parents[2]
        subprocess.run([sys.executable, "-c", probe, folder], cwd=root, check=True)
    assert listed()["run"]["steps"] == 15 and is_live(folder) is False


def test_no_runs_and_no_folder():
    assert table().startswith("There is no run under") and listed() == {}
    error = CliRunner().invoke(app, ["runs", "absent"]).exception
    assert isinstance(error, AutopilotError) and "absent does not exist" in str(error)
