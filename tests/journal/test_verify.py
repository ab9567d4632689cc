"""`replay` accepts honest journals of any release, and rejects edited ones."""

import copy
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import autopilot
from autopilot import journal
from autopilot.engine.registry import DETECTORS
from autopilot.journal.verify import replay
from tests import toy
from tests.journal.editing import first, load, save

COMPAT = Path(__file__).parents[1] / "compat"
EDITED = Path("edited.jsonl")
OTHER_RULES = 999  # no release has these, so nothing is derived again
CONFIG = toy.QUIET | {
    "clip_norm": 1.0,
    "policies": [
        {"when": "nan", "if": {"damaged": False}, "do": "skip_step"},
        {"when": "nan", "if": {"relapses": 0}, "do": ["rollback", {"scale_lr": 0.25}]},
    ],
}


def train(run_dir, until, config=CONFIG):
    model = toy.network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    bad, poisoned = toy.bad_batches(20), toy.poison(model, 40)
    with autopilot.wrap(model, optimizer, config=config, run_dir=run_dir, resume=True) as pilot:
        steps, before = until - pilot.steps, lambda *batch: bad(*batch) or poisoned(*batch)
        toy.train(pilot, model, optimizer, steps, before=before, first=pilot.steps + 1)


@pytest.fixture(scope="module")
def todays(tmp_path_factory):
    folder = tmp_path_factory.mktemp("today")
    train(folder, 130)
    return folder / journal.FILE_NAME


def results(path):
    return {check.name: check.result for check in replay(journal.read(path)).checks}


def failing(lines, rules=OTHER_RULES):
    """The checks that fail on these lines, once their checksums have been made right."""
    for line in lines:
        if line["type"] == "start" and rules:
            line["rules"] = rules
    save(EDITED, lines, checksums=lines[0]["format"] > 1)
    return {name for name, result in results(EDITED).items() if result == "failed"}


def rollback(lines):
    return first(lines, "decision", step=40)


def cut_setting(lines):
    policies = lines[0]["config"]["policies"]
    return next(do["scale_lr"] for policy in policies for do in policy["do"] if "scale_lr" in do)


def remove(lines, unwanted):
    lines[:] = [line for line in lines if not unwanted(line)]


def without_the_rollback(lines):
    number = rollback(lines)["id"]
    remove(lines, lambda line: number in (line.get("id"), line.get("decision")))


def step_metrics(lines, step):
    return first(lines, "observation", step=step)["metrics"]


BREAKS_IN_SEQUENCE = {
    "steps cut out": lambda x: remove(x, lambda line: 50 <= line["step"] < 60),
    "the last steps cut out": lambda x: remove(x, lambda y: y["step"] > 30 and y["type"] != "end"),
    "the journal twice over": lambda x: x.extend(copy.deepcopy(x)),
    "a step after the end": lambda x: x.append(x[5] | {"step": 131}),
    "a decision's id": lambda x: rollback(x).update(id=7),
}
OTHER_DECISIONS = {
    "the rollback cut out": without_the_rollback,
    "a gradient made NaN": lambda x: step_metrics(x, 100).update(grad_norm="NaN"),
    "dry_run flipped": lambda x: rollback(x).update(dry_run=True),
    "intervention flipped": lambda x: rollback(x).update(intervention=False),
    "gave_up flipped": lambda x: rollback(x).update(gave_up=True),
    "the config made a dry run": lambda x: x[0]["config"].update(dry_run=True),
    "another action": lambda x: rollback(x).update(actions=["rollback", "restart"]),
    "another detector": lambda x: rollback(x).update(detector="slowdown"),
    "another target": lambda x: rollback(x).update(restored_step=33),
    "the outcome of nothing": lambda x: first(x, "outcome").update(decision=9),
    "another verdict": lambda x: first(x, "outcome").update(verdict="worse"),
    "a policy of another size": lambda x: cut_setting(x).update(factor=0.2501),
    "an action of another size": lambda x: rollback(x)["effects"].update(lr_factor=0.5),
}


@pytest.mark.parametrize("how", BREAKS_IN_SEQUENCE)
@pytest.mark.parametrize("released", [True, False])
def test_a_break_in_the_sequence_is_caught_under_any_rules(how, released, todays):
    # Both runs roll back at step 40, and end at step 130.
    sample = COMPAT / "samples/0.1.0/permanent_cut/run" / journal.FILE_NAME
    lines = load(sample if released else todays)
    assert failing(lines) == set()
    BREAKS_IN_SEQUENCE[how](lines)
    assert failing(lines) == {"sequence"}


@pytest.mark.parametrize("how", OTHER_DECISIONS)
def test_rederivation_catches_an_edit_whose_checksums_were_made_right(how, todays):
    lines = load(todays)
    assert failing(lines, rules=None) == set()
    OTHER_DECISIONS[how](lines)
    assert "rederivation" in failing(lines, rules=None)


def test_the_checksums_catch_any_line_removed_or_changed(todays):
    whole = todays.read_bytes().splitlines(keepends=True)
    assert set(results(todays).values()) == {"passed"}
    for at in [1, 30, *(n for n, line in enumerate(whole[1:-1], 1) if b'"crc32"' in line)]:
        for instead in ([], [whole[at].replace(b'"time":1', b'"time":2')]):
            EDITED.write_bytes(b"".join([*whole[:at], *instead, *whole[at + 1 :]]))
            assert results(EDITED)["checksums"] == "failed"
    save(EDITED, load(todays), checksums=False)
    assert results(EDITED)["checksums"] == "failed"


def test_a_journal_verifies_wherever_a_kill_ends_it(todays):
    whole = todays.read_bytes()
    for size in range(whole.index(b"\n") + 1, len(whole), 397):
        EDITED.write_bytes(whole[:size])
        assert replay(journal.read(EDITED)).verified, size


def test_a_resume_after_a_torn_line_verifies_and_one_from_a_missing_step_does_not():
    config = CONFIG | {"checkpoint": {"every_steps": 50}}
    train("run", 60, config)
    path = Path("run", journal.FILE_NAME)
    path.write_bytes(path.read_bytes()[:-20])
    train("run", 70, config)
    assert set(results(path).values()) == {"passed"}
    lines = load(path)
    remove(lines, lambda line: 55 < line["step"] <= 60 and line["type"] != "start")
    assert failing(lines) == {"sequence"}


@pytest.mark.parametrize(
    ("given", "recorded"), [(np.int64(9), 9), (torch.tensor(9), 9), (math.inf, None), (-1, None)]
)
def test_a_run_verifies_whatever_its_scheduler_calls_total_steps(given, recorded):
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    scheduler.total_steps = given
    with toy.wrap(model, optimizer, scheduler) as pilot:
        toy.train(pilot, model, optimizer, 3, scheduler)
    assert journal.read_start(pilot.run_dir).setup["total_steps"] == recorded
    assert toy.verified(pilot)


def test_evidence_that_json_cannot_hold_verifies(monkeypatch):
    class Mine(autopilot.Detector):
        name = "mine"

        def check(self, seen):
            return self.found(seen, "found", place=np.argmax([1, 2]), size=np.float32(0.1))

    monkeypatch.setitem(DETECTORS, Mine.name, Mine)
    train("run", 2, toy.QUIET | {"policies": {"when": "mine", "do": "alert"}})
    result = replay(journal.read("run"))
    assert result.verified and result.rederived and len(result.decisions) == 2


def test_names_and_kinds_that_this_release_does_not_know_verify_under_other_rules(todays):
    lines = json.loads(json.dumps(load(todays)).replace('"overfitting"', '"another_name"'))
    lines.insert(-1, {"type": "observation", "kind": "new", "step": 130, "time": 0, "metrics": {}})
    assert failing(lines) == set()
    assert results(EDITED)["rederivation"] == "skipped"


def test_steps_dropped_on_a_full_disk_are_reported_as_such(todays, monkeypatch):
    class Disk:
        full, closed = False, False

        def write(self, data):
            if self.full:
                raise OSError(28, "No space left on device")
            return real.write(data)

    monkeypatch.setattr("autopilot.journal.io._HELD_BYTES", 1)
    warnings = []
    writer = journal.Writer(EDITED, warnings.append)
    real, writer._file = writer._file, (disk := Disk())
    for record in journal.read(todays):
        disk.full = 110 <= record.step < 120
        writer.write(record)
        writer.flush()
    real.close()
    result = replay(journal.read(EDITED))
    assert len(warnings) == 2 and "from step 111" in warnings[1]
    assert not result.verified and "steps 111 to 119 were dropped" in result.problem
    assert result.checks[0].result == "passed"


@pytest.mark.parametrize("flags", [[], ["--json"], ["--follow"]])
def test_a_closed_pipe_does_not_change_the_exit_status(todays, flags):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "autopilot", "replay", todays, *flags]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")
