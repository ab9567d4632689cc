"""Sorts rows by step on disk, leaving out the stretches that a resume abandoned."""

import marshal
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from autopilot.history.readers.source import NoteCounter

StepRow = tuple[float, int, dict[str, float]]  # a row's step, its place in the source, its numbers

# Rows of the resumed step, such as its rate, may come just before its loss: those stay.
_DELETE_ABANDONED = """DELETE FROM log WHERE step >= :step
    AND (arrival <= :from_arrival OR (step > :step AND arrival < :arrival))"""


class _StepBack(NamedTuple):
    """Two consecutive rows with a loss, of which the second has the lower step."""

    from_step: float
    from_arrival: int
    step: float
    arrival: int
    place: int


def sort_by_step(
    rows: Iterator[StepRow], loss_column: str, unit: str, notes: list[str]
) -> Iterator[StepRow]:
    # An empty name makes a temporary database, which spills to disk.
    with closing(sqlite3.connect("", check_same_thread=False)) as store:
        store.execute(
            "CREATE TABLE log (step REAL, arrival INTEGER, judged INTEGER, place INTEGER,"
            " numbers BLOB, PRIMARY KEY (step, arrival)) WITHOUT ROWID"
        )
        _fill(store, rows, loss_column, unit, notes)
        query = "SELECT step, place, numbers FROM log ORDER BY step, arrival"
        for step, place, numbers in store.execute(query):
            yield step, place, marshal.loads(numbers)


def _fill(
    store: sqlite3.Connection,
    rows: Iterator[StepRow],
    loss_column: str,
    unit: str,
    notes: list[str],
) -> None:
    late = NoteCounter("Sorted rows that were out of order", unit)
    resumes = NoteCounter(
        "The run went back to an earlier step; its later rows replace the old", unit
    )
    joins = NoteCounter(
        "Steps start again while the loss carries on, so they were counted on", unit
    )
    first: tuple[float, float] | None = None  # the first step with a loss, and that loss
    last_step = last_loss = offset = 0.0
    last_arrival, stride = 0, 1.0
    # A step seen before is a resume only if the steps after it come again too.
    suspected: _StepBack | None = None

    for arrival, (step, place, values) in enumerate(rows):
        loss = values.get(loss_column)
        if loss is not None and first is None:
            first = (step, loss)
        elif loss is not None and first is not None:
            if suspected and suspected.step < step + offset <= suspected.from_step:
                store.execute(_DELETE_ABANDONED, suspected._asdict())
                resumes.add(suspected.place)
            suspected = None
            if step + offset > last_step:
                stride = step + offset - last_step
            elif step + offset < last_step:
                query = "SELECT 1 FROM log WHERE step = ? AND judged"
                if not store.execute(query, (step + offset,)).fetchone():
                    late.add(place)
                elif step == first[0] and abs(loss - last_loss) < abs(loss - first[1]):
                    offset = last_step + (0 if step else stride)
                    joins.add(place)
                else:
                    suspected = _StepBack(last_step, last_arrival, step + offset, arrival, place)
        step += offset
        if loss is not None:
            last_step, last_loss, last_arrival = step, loss, arrival
        store.execute(
            "INSERT INTO log VALUES (?, ?, ?, ?, ?)",
            (step, arrival, loss is not None, place, marshal.dumps(values)),
        )
    for tally in (late, resumes, joins):
        tally.report(notes)
