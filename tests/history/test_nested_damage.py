"""Wrong types below the top level of a record, which the seeded fuzzing may not happen to hit."""

from pathlib import Path

import pytest
import torch

import autopilot
from autopilot import journal
from autopilot.history.replay import replay
from tests import toy
from tests.journal.editing import first, load, save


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
