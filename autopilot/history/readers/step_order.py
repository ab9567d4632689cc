"""Sorts rows by step on disk, leaving out the stretches that a resume abandoned."""

import marshal
import math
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
            "CREATE TABLE log (step REAL, arrival INTEGER, has_loss INTEGER, place INTEGER,"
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
    last_step, last_arrival = -math.inf, 0
    # A step seen before is a resume only if the steps after it come again too.
    suspected: _StepBack | None = None

    for arrival, (step, place, values) in enumerate(rows):
        if loss_column in values:
            if suspected and suspected.step < step <= suspected.from_step:
                store.execute(_DELETE_ABANDONED, suspected._asdict())
                resumes.add(suspected.place)
            suspected = None
            if step < last_step:
                query = "SELECT 1 FROM log WHERE step = ? AND has_loss"
                if store.execute(query, (step,)).fetchone():
                    suspected = _StepBack(last_step, last_arrival, step, arrival, place)
                else:
                    late.add(place)
            last_step, last_arrival = step, arrival
        store.execute(
            "INSERT INTO log VALUES (?, ?, ?, ?, ?)",
            (step, arrival, loss_column in values, place, marshal.dumps(values)),
        )
    late.report(notes)
    resumes.report(notes)
