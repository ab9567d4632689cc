"""Gives each row its step, and puts the rows in step order across resumes and restarts."""

import marshal
import math
import sqlite3
import statistics
from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from autopilot.scan import names
from autopilot.scan.columns import ColumnRoles, Row, RowStore
from autopilot.scan.source import HistoryError, NoteCounter, quote_all

_RECENT_ROWS = 20
_NOISE = 6.0  # median changes from row to row; about four standard deviations of such a change

StepRow = tuple[float, int, dict[str, float]]  # a row's step, its place in the source, its numbers

# Rows of the resumed step, such as its rate, may come just before its loss: those stay.
_DELETE_ABANDONED = """DELETE FROM log WHERE step >= :step
    AND (arrival <= :from_arrival OR (step > :step AND arrival < :arrival))"""


class _RestartFinder:
    """Sorts the places where the step goes back into three kinds.

    - Back to the first step, while the loss carries on: a counter that wraps, as a batch index
      does. The steps are counted on.
    - Back to the first step with any other loss, or, in rows known to be in order of time, to a
      step that was never logged: a restart. Its place is added to `restarts`.
    - Anything else is a resume or a row out of order, which `_sort_by_step` deals with.
    """

    def __init__(self, loss_column: str, chronological: bool, has_epochs: bool, unit: str) -> None:
        self._loss_column, self._chronological = loss_column, chronological
        self._has_epochs = has_epochs
        self.restarts: list[int] = []  # the place of each later attempt's first row
        self.wraps = NoteCounter(
            "Steps start again while the loss carries on, so they were counted on", unit
        )

    def follow(self, rows: Iterator[StepRow]) -> Iterator[StepRow]:
        """Yields the rows with wrapped steps counted on, and notes the restarts."""
        attempt: _Attempt | None = None
        # The same first step twice could be one stray row, so the row after it must agree.
        unconfirmed: tuple[int, _Attempt] | None = None
        since_loss: list[tuple[float, int]] = []  # the step and place of rows without a loss
        for step, place, values in rows:
            loss = values.get(self._loss_column)
            if loss is None:
                since_loss.append((step, place))
                yield step + (attempt.offset if attempt else 0), place, values
                continue
            if unconfirmed and attempt and step + attempt.offset <= attempt.steps[-1]:
                self.restarts.append(unconfirmed[0])
                attempt = unconfirmed[1]
            unconfirmed = None
            if attempt is None:
                attempt = _Attempt(step, loss)
            elif step + attempt.offset >= attempt.steps[-1]:
                attempt.add(step, loss)
            elif step == attempt.steps[0] and attempt.carries_on(loss, self._has_epochs):
                attempt.wrap(step, loss)
                self.wraps.add(place)
            else:
                # A new attempt may log its rate or a validation before its first loss.
                begins = next((at for early, at in since_loss if early <= step), place)
                if step == attempt.steps[0] and not self._chronological:
                    unconfirmed = (begins, _Attempt(step, loss))
                elif self._chronological and not attempt.resume(step, loss):
                    self.restarts.append(begins)
                    attempt = _Attempt(step, loss)
            since_loss.clear()
            yield step + attempt.offset, place, values
        if unconfirmed and attempt and unconfirmed[1].first_loss != attempt.first_loss:
            self.restarts.append(unconfirmed[0])


class _Attempt:
    """The steps and the latest losses of one attempt at a run."""

    def __init__(self, step: float, loss: float) -> None:
        self.steps = array("d", [step])  # increasing
        self.first_loss = loss
        self.offset = 0.0
        self._recent = deque([loss], maxlen=_RECENT_ROWS)

    def add(self, step: float, loss: float) -> None:
        if step + self.offset > self.steps[-1]:
            self.steps.append(step + self.offset)
        self._recent.append(loss)

    def carries_on(self, loss: float, has_epochs: bool) -> bool:
        """Whether a loss is nearer the latest than the first, and no change beyond the noise.

        Without epochs the count may be one of batches, and a loss can drop between two epochs.
        """
        latest = self._recent[-1]
        noise = statistics.median(abs(after - before) for before, after in pairwise(self._recent))
        change = abs(loss - latest) if has_epochs else loss - latest
        return abs(loss - latest) < abs(loss - self.first_loss) and change <= _NOISE * noise

    def wrap(self, step: float, loss: float) -> None:
        self.offset = self.steps[-1] + (0 if step else self.steps[-1] - self.steps[-2])
        self.add(step, loss)

    def resume(self, step: float, loss: float) -> bool:
        """Goes back to `step` if it was logged before and is not the first."""
        index = bisect_left(self.steps, step + self.offset)
        if not index or self.steps[index] != step + self.offset:
            return False
        del self.steps[index + 1 :]
        self._recent.append(loss)
        return True


@dataclass
class _StepPattern:
    """Counts how the step column moves from one row with a loss to the next."""

    losses: int = 0
    rises: int = 0
    falls: int = 0
    ties: int = 0  # with different losses
    fractional: bool = False
    ascending: bool = True  # over all rows
    lagging: set[str] = field(default_factory=set)  # columns whose step is, say, the epoch


class StepResolver:
    """Chooses the column that counts steps, and orders the rows by it."""

    def __init__(self, store: RowStore, selected: ColumnRoles, notes: list[str]) -> None:
        self._store, self._notes = store, notes
        self._loss_column, self._epoch = selected.loss_column, selected.epoch
        self._metrics = selected.metrics
        self._losses = {parts[0] for role, parts in selected.roles.items() if role.endswith("loss")}
        for column in (*selected.roles.get("step", ()), selected.epoch, None):
            self.column = column
            self._pattern = pattern = self._measure_pattern(backwards=False)
            # A column that never moves is a setting, or a step that the trainer never gave.
            if pattern.losses and (pattern.rises or pattern.falls or not pattern.ties):
                break
        self._backwards = pattern.falls > 2 * pattern.rises
        if self._backwards:
            notes.append("The rows are newest first, and were read from the end.")
            self._pattern = pattern = self._measure_pattern(backwards=True)
        epochs = bool(self.column and names.rank(self.column, "epoch"))
        crowded = pattern.ties > (pattern.rises + pattern.falls) / 4
        self.overlapping = crowded or bool(pattern.falls)  # steps come more than once
        self._counted = self.column is None or (crowded and (epochs or pattern.fractional))
        self._renumbered = pattern.fractional and not self._counted
        if self.column is None:
            notes.append("No column gives the step, so the rows are counted from 1.")
        elif self._counted or self._renumbered:
            cause = "has fractions" if pattern.fractional else "repeats"
            notes.append(f"{self.column!r} {cause}, so the rows are counted from 1.")
        elif epochs:
            notes.append("Steps are epochs: a setting that counts steps counts epochs here.")

    def rows(self) -> Iterator[tuple[int, dict[str, float]]]:
        """Yields the rows, merged into strictly increasing steps."""
        rows = self._store.rows(self._backwards)
        placed = self._count(rows) if self._counted else self._assign_steps(rows)
        finder = None
        if not self._counted and not self._pattern.ascending:
            finder = self._restart_finder()
            placed = finder.follow(placed)
            placed = _sort_by_step(placed, self._loss_column, self._store.unit, self._notes)
        if self._renumbered:
            merged = self._merge(placed)
            placed = self._count((place, values) for _, place, values in merged)
        for step, _, values in self._merge(placed):
            yield int(step), values
        if finder:
            finder.wraps.report(self._notes)

    def split_at_restarts(self) -> list[RowStore]:
        """Returns the rows of each attempt, or nothing if the run was never restarted."""
        if not self._pattern.falls:
            return []
        finder = self._restart_finder()
        for _ in finder.follow(self._assign_steps(self._store.rows(self._backwards))):
            pass
        starts = set(finder.restarts)

        def numbered() -> Iterator[tuple[str, Row]]:
            attempt = 0
            for row in self._store.rows(self._backwards):
                attempt += row[0] in starts
                yield str(attempt), row

        return list(self._store.partition(numbered()).values()) if starts else []

    def _restart_finder(self) -> _RestartFinder:
        in_order = self._store.chronological and self._pattern.falls <= self._pattern.rises / 2
        return _RestartFinder(self._loss_column, in_order, bool(self._epoch), self._store.unit)

    def _measure_pattern(self, backwards: bool) -> _StepPattern:
        pattern = _StepPattern()
        if self.column is None:
            return pattern
        previous = -math.inf
        last: tuple[float, float] | None = None  # the latest step with a loss, and that loss
        first_seen: dict[str, float] = {}
        counts: dict[str, float] = {}
        for place, values in self._store.rows(backwards):
            if (step := values.get(self.column)) is None:
                continue
            if not abs(step) < 2**53:
                raise HistoryError(
                    f"{self._store.unit} {place}: {step} in column {self.column!r} is not a step; "
                    "correct it, or take another column with --column step=NAME"
                )
            pattern.fractional |= not step.is_integer()
            pattern.ascending &= step >= previous
            previous = step
            if (loss := values.get(self._loss_column)) is not None:
                pattern.losses += 1
                if last:
                    pattern.rises += step > last[0]
                    pattern.falls += step < last[0]
                    pattern.ties += step == last[0] and loss != last[1] and not math.isnan(loss)
                last = (step, loss)
            elif last:
                for name in values:
                    # A count that decreases means shuffled rows, not a slower counter.
                    counts[name] = step if step >= counts.get(name, step) else math.inf
                    if (
                        first_seen.setdefault(name, last[0]) < last[0]
                        and counts[name] < last[0] / 2
                    ):
                        pattern.lagging.add(name)
                    else:
                        pattern.lagging.discard(name)
        pattern.lagging &= self._metrics.keys() - {self.column, self._epoch}
        if pattern.falls > pattern.rises / 4:
            pattern.lagging.clear()  # the order of the rows says nothing about time
        return pattern

    def _count(self, rows: Iterator[Row]) -> Iterator[StepRow]:
        """Numbers the rows from 1. A new step begins when a loss column repeats."""
        step, seen = 1, set[str]()
        for place, values in rows:
            if seen & values.keys():
                step, seen = step + 1, set()
            seen |= self._losses & values.keys()
            yield step, place, values

    def _assign_steps(self, rows: Iterator[Row]) -> Iterator[StepRow]:
        """Reads each row's step, continuing a per-epoch count and placing rows without one."""
        unit, lagging = self._store.unit, self._pattern.lagging
        stepless = NoteCounter("Left out rows that have no step", unit)
        moved = NoteCounter(
            f"Moved {quote_all(sorted(lagging), 5)} from a slower count to steps", unit
        )
        restarts = NoteCounter("Steps start again each epoch, and were counted on", unit)
        offsets: dict[float, float] = {}  # by epoch
        offset, stride = 0.0, 1.0
        last: float | None = None  # the latest step with a loss
        reached = 0.0  # where a row without a step of its own goes
        for place, values in rows:
            step, has_loss = values.get(self.column or ""), self._loss_column in values
            if step is None and (has_loss or last is None):
                stepless.add(place)
                continue
            if step is None or (not has_loss and lagging & values.keys()):
                if step is not None:
                    moved.add(place)
                yield reached, place, values
                continue
            epoch = values.get(self._epoch or "", math.nan) // 1
            if not math.isnan(epoch) and self._epoch != self.column:
                if epoch in offsets:
                    offset = offsets[epoch]
                elif has_loss:
                    onward = offsets and epoch > next(reversed(offsets))
                    if onward and last is not None and step + offset < last:
                        offset = last + (0 if step else stride)
                        restarts.add(place)
                    offsets[epoch] = offset
            step += offset
            if has_loss:
                stride = step - last if last is not None and step > last else stride
                last = step
            if has_loss or self._pattern.ascending:  # then nothing sorts the rows afterwards
                reached = step
            yield step, place, values
        for counter in (stepless, moved, restarts):
            counter.report(self._notes)

    def _merge(self, placed: Iterator[StepRow]) -> Iterator[StepRow]:
        repeats = NoteCounter(
            "Where a step has several losses, the last was kept, or one that is not finite",
            self._store.unit,
        )
        current: StepRow | None = None
        for row in placed:
            if current is None or current[0] != row[0]:
                if current:
                    yield current
                current = row
                continue
            values = current[2]
            for name, value in row[2].items():
                if math.isfinite(earlier := values.get(name, 0.0)):
                    if name in self._losses and name in values and earlier != value:
                        repeats.add(row[1])
                    values[name] = value
        if current:
            yield current
        repeats.report(self._notes)


class _StepBack(NamedTuple):
    """Two consecutive rows with a loss, of which the second has the lower step."""

    from_step: float
    from_arrival: int
    step: float
    arrival: int
    place: int


def _sort_by_step(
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
