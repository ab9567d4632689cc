"""Gives each row its step, and merges the rows into increasing steps."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from autopilot.history.readers import names
from autopilot.history.readers.column_roles import ColumnRoles
from autopilot.history.readers.restarts import RestartFinder
from autopilot.history.readers.row_store import Row, RowStore
from autopilot.history.readers.source import HistoryError, NoteCounter, quote_all
from autopilot.history.readers.step_order import StepRow, sort_by_step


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
        self._selected = selected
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
            placed = sort_by_step(placed, self._loss_column, self._store.unit, self._notes)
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

    def _restart_finder(self) -> RestartFinder:
        in_order = self._store.chronological and self._pattern.falls <= self._pattern.rises / 2
        return RestartFinder(self._loss_column, in_order, self._store.unit)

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
        pattern.lagging &= self._selected.metrics.keys() - {self.column, self._epoch}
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
