"""Whatever is wrong with a journal, reading it gives a result or a named error, not a traceback."""

import copy
import io
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from rich.console import Console

import autopilot
from autopilot import journal
from autopilot.cli import replay_and_report, support
from autopilot.journal.verify import replay
from tests import toy
from tests.journal.editing import first, load, save

SAMPLES = sorted((Path(__file__).parents[1] / "samples").glob("format-*"))
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "60"))
ODD = [None, True, -1, 0, 7, 2**62, 0.5, -1e308, 1e308, "", "x", "NaN", [], [1], {}, {"a": None}]
MISSING = object()


def places(value):
    """Each container and key inside `value`, with how deep it lies."""
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key, 0
        yield from ((owner, inner, depth + 1) for owner, inner, depth in places(value[key]))


def damaged(lines, rng):
    """The lines with one value replaced or removed, most often in a record that is not a step."""
    lines = list(lines)
    rare = [n for n, line in enumerate(lines) if line.get("kind") != "step"]
    at = rng.choice(rare) if rng.random() < 0.8 else rng.randrange(len(lines))
    lines[at] = copy.deepcopy(lines[at])
    found = list(places(lines[at]))
    depth = rng.choice(sorted({depth for *_, depth in found}))
    owner, key, _ = rng.choice([place for place in found if place[2] == depth])
    if (value := rng.choice([*ODD, MISSING])) is MISSING:
        del owner[key]
    else:
        owner[key] = value
    return lines


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_replay_and_report_survive_any_wrong_value(sample, monkeypatch):
    monkeypatch.setattr(support, "console", lambda: Console(file=io.StringIO(), markup=False))
    Path("other.yaml").write_text("clip_norm: 1.0")
    lines, rng, refused = load(sample / journal.FILE_NAME), random.Random(0), 0
    for number in range(ROUNDS):
        save("damaged.jsonl", damaged(lines, rng))
        try:
            other = Path("other.yaml") if number % 3 == 0 else None
            replay_and_report.replay("damaged.jsonl", other, follow=False, as_json=number % 4 == 0)
            replay_and_report.report("damaged.jsonl", Path("report.html"))
        except journal.JournalError as error:
            assert any(word in str(error) for word in ("line", "upgrade", "start record")), error
            refused += 1
    assert 0 < refused < ROUNDS


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_the_reader_survives_any_wrong_byte(sample):
    whole, rng, refused = (sample / journal.FILE_NAME).read_bytes(), random.Random(0), 0
    for _ in range(ROUNDS):
        at = rng.randrange(len(whole))
        Path("damaged.jsonl").write_bytes(whole[:at] + rng.randbytes(1) + whole[at + 1 :])
        try:
            list(journal.read("damaged.jsonl"))
        except journal.JournalError as error:
            refused += f"line {whole[:at].count(10) + 1}:" in str(error)
    assert refused > ROUNDS / 2


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_a_resume_goes_on_past_damaged_lines_and_names_them(sample, capsys):
    lines, rng = load(sample / journal.FILE_NAME), random.Random(0)
    for _ in range(ROUNDS // 10):
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree(sample, "run")
        save(Path("run", journal.FILE_NAME), [*damaged(lines, rng), {"type": "end", "step": []}])
        model = toy.network(batch_norm=True)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 50, 0.5)
        options = {"config": toy.QUIET, "run_dir": "run", "resume": True}
        try:
            with autopilot.wrap(model, optimizer, scheduler, **options) as pilot:
                toy.train(pilot, model, optimizer, 1)
        except journal.JournalError as error:
            assert "upgrade" in str(error)
            continue
        assert pilot.steps == 91 and f"line {len(lines) + 1}:" in capsys.readouterr().err


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A run that was rolled back, and then resumed."""
    folder = tmp_path_factory.mktemp("resumed")
    for _ in range(2):
        model = toy.network()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        options = {"config": toy.QUIET, "run_dir": folder, "resume": True}
        with autopilot.wrap(model, optimizer, **options) as pilot:
            toy.train(pilot, model, optimizer, 6, before=toy.poison(model, 4))
    return folder / journal.FILE_NAME


@pytest.mark.parametrize(
    ("kind", "step", "inside", "change"),
    [
        ("decision", 4, None, {"actions": [1]}),
        ("start", 6, "engine", {"progress": "x"}),
        ("start", 0, "setup", {"trainable": "x"}),
    ],
)
def test_a_wrong_type_deep_in_a_record_is_named_by_its_line(recorded, kind, step, inside, change):
    lines = load(recorded)
    record = first(lines, kind, step=step)
    (record[inside] if inside else record).update(change)
    save("edited.jsonl", lines)
    with pytest.raises(journal.JournalError, match=f"line {lines.index(record) + 1}:"):
        replay(journal.read(Path("edited.jsonl")))
