"""`replay` accepts honest journals of any release, and rejects edited ones."""

import copy
import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import autopilot
from autopilot import journal
from autopilot.history.replay import replay
from tests import toy
from tests.journal.editing import first, load, save

COMPAT = Path(__file__).parents[1] / "compat"
EDITED = Path("edited.jsonl")
OTHER_RULES = 999  # no release has these, so the audit is on its own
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


@pytest.fixture(params=["format 1", "format 2"])
def lines(request, todays):
    """A run with a rollback and a cut to a quarter at step 40, which ends at step 130."""
    released = COMPAT / "samples/0.1.0/permanent_cut/run" / journal.FILE_NAME
    return load(released if request.param == "format 1" else todays)


def golden(name):
    trace = gzip.decompress((COMPAT / f"golden/rules-1/{name}.jsonl.gz").read_bytes())
    return [json.loads(line) for line in trace.splitlines()]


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


def resize_everything_but_the_policy(lines):
    decision = rollback(lines)
    decision["changes"][1] = "cut the learning rate from 0.01 to 0.005"
    decision.get("effects", {}).update(lr_factor=0.5)
    for line in lines:
        if "scheduled_lr" in line.get("metrics", {}):
            line["metrics"]["lr"] = 0.005


def step_metrics(lines, step):
    return first(lines, "observation", step=step)["metrics"]


EDITS = {
    "steps cut out": ("sequence", lambda x: remove(x, lambda line: 50 <= line["step"] < 60)),
    "the last steps and the rollback cut out": (
        "sequence",
        lambda x: remove(x, lambda line: line["step"] > 30 and line["type"] != "end"),
    ),
    "the journal twice over": ("sequence", lambda x: x.extend(copy.deepcopy(x))),
    "a step after the end": ("sequence", lambda x: x.append(x[5] | {"step": 131})),
    "a decision's id": ("sequence", lambda x: rollback(x).update(id=7)),
    "the rollback cut out": ("non_finite", without_the_rollback),
    "a loss made NaN": ("non_finite", lambda x: step_metrics(x, 100).update(loss="NaN")),
    "dry_run flipped": ("policies", lambda x: rollback(x).update(dry_run=True)),
    "intervention flipped": ("policies", lambda x: rollback(x).update(intervention=False)),
    "gave_up flipped": ("policies", lambda x: rollback(x).update(gave_up=True)),
    "the config made a dry run": ("policies", lambda x: x[0]["config"].update(dry_run=True)),
    "another action": ("policies", lambda x: rollback(x).update(actions=["rollback", "restart"])),
    "another detector": ("policies", lambda x: rollback(x).update(detector="slowdown")),
    "another target": ("rollbacks", lambda x: rollback(x).update(restored_step=33)),
    "no target": ("rollbacks", lambda x: rollback(x).update(restored_step=None)),
    "the outcome of nothing": ("outcomes", lambda x: first(x, "outcome").update(decision=9)),
    "finished made gave_up": ("status", lambda x: x[-1].update(status="gave_up")),
    "finished made stopped": ("status", lambda x: x[-1].update(status="stopped", message="so")),
    "a policy of another size": ("overrides", lambda x: cut_setting(x).update(factor=0.2501)),
    "an action of another size": ("overrides", resize_everything_but_the_policy),
    "one step at another rate": ("overrides", lambda x: step_metrics(x, 99).update(lr=0.003)),
    "a cut that was not decided": (
        "overrides",
        lambda x: step_metrics(x, 9).update(lr=0.005, scheduled_lr=0.01),
    ),
}


@pytest.mark.parametrize("how", EDITS)
def test_the_audit_alone_catches_an_edit(how, lines):
    check, edit = EDITS[how]
    assert failing(lines) == set()
    edit(lines)
    assert check in failing(lines)


def edit_changes(lines, detector, old, new):
    changes = first(lines, "decision", detector=detector)["changes"]
    assert old in changes[-1]
    changes[-1] = changes[-1].replace(old, new)


RELEASED_EDITS = [
    ("out_of_memory", "overrides", lambda x: edit_changes(x, "oom", "16 rows", "4 rows")),
    ("nan_relapses", "overrides", lambda x: edit_changes(x, "nan", "for 20", "for 40")),
    ("nan_relapses", "overrides", lambda x: step_metrics(x, 110).update(lr=0.09)),
    ("nan_relapses", "policies", lambda x: first(x, "decision").update(actions=["stop"])),
    ("lr_jump", "overrides", lambda x: step_metrics(x, 350).update(lr=1.0)),
    ("stall_clip_bound", "overrides", lambda x: step_metrics(x, 300).update(clip_norm=7.0)),
    ("stall_clip_bound", "policies", lambda x: first(x, "decision")["evidence"].update(kind="a")),
    ("spike_undone", "overrides", lambda x: step_metrics(x, 500).update(lr=1, scheduled_lr=2)),
    ("overfitting", "status", lambda x: x[-1].update(status="failed", message="so")),
    ("overfitting", "rollbacks", lambda x: first(x, "decision").update(restored_step=60)),
    ("healthy", "status", lambda x: x[-1].update(status="failed")),
]


@pytest.mark.parametrize(("trace", "check", "edit"), RELEASED_EDITS)
def test_the_audit_catches_edits_to_other_released_actions(trace, check, edit):
    lines = golden(trace)
    assert failing(lines) == set()
    edit(lines)
    assert check in failing(lines)


def test_a_guard_is_checked_against_its_recorded_inputs(todays):
    lines = load(todays)
    rollback(lines)["guard_inputs"]["relapses"] = 3
    assert failing(lines) == {"policies"}


def test_only_rederivation_knows_what_a_verdict_should_be(todays):
    lines = load(todays)
    first(lines, "outcome").update(verdict="worse")
    assert failing(lines, rules=None) == {"rederivation"} and failing(lines) == set()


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


def test_a_resume_after_a_torn_line_verifies_and_one_that_lost_its_cut_does_not():
    config = CONFIG | {"checkpoint": {"every_steps": 50}}
    train("run", 60, config)
    path = Path("run", journal.FILE_NAME)
    path.write_bytes(path.read_bytes()[:-20])
    train("run", 70, config)
    assert set(results(path).values()) == {"passed"}
    lines = load(path)
    first(lines, "start", step=60)["engine"]["overrides"]["lr_scale"] = 1.0
    remove(lines, lambda line: line["step"] > 60)
    assert failing(lines) == {"overrides"}
    lines = load(path)
    remove(lines, lambda line: 55 < line["step"] <= 60 and line["type"] != "start")
    assert failing(lines) == {"sequence"}


def test_names_and_kinds_that_this_release_does_not_know_are_audited(todays):
    lines = json.loads(json.dumps(load(todays)).replace('"overfitting"', '"another_name"'))
    asked = rollback(lines) | {"id": rollback(lines)["id"] + 1, "step": 130, "detector": "operator"}
    asked |= {"actions": ["scale_lr"], "changes": ["cut"], "restored_step": None, "policy": None}
    news = {"type": "observation", "kind": "command", "step": 130, "time": 0, "metrics": {}}
    lines[-1:-1] = [news, asked | {"effects": {"lr_factor": 0.1}}]
    assert failing(lines) == {"policies"}  # no command asked for it
    step = next(line for line in lines if line.get("kind") == "step" and line["step"] == 130)
    step["facts"] = step.get("facts", {}) | {"steer": {"actions": [{"scale_lr": {"factor": 0.2}}]}}
    assert failing(lines) == set()
    assert results(EDITED)["rederivation"] == "skipped"


def test_steps_dropped_on_a_full_disk_are_reported_as_such(todays, monkeypatch):
    class Disk:
        full, closed = False, False

        def write(self, data):
            if self.full:
                raise OSError(28, "No space left on device")
            return real.write(data)

    monkeypatch.setattr("autopilot.journal.writer._HELD_BYTES", 1)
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
