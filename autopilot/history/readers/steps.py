"""Works out the step of each row."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from autopilot.history.readers import names
from autopilot.history.readers.columns import Plan
from autopilot.history.readers.ordering import Placed, in_order
from autopilot.history.readers.source import HistoryError, Tally, listing
from autopilot.history.readers.survey import Row, Survey


@dataclass
class _Shape:
    """How the step column moves. Rises, falls and ties are between rows with a loss."""

    losses: int = 0
    rises: int = 0
    falls: int = 0
    ties: int = 0  # with different losses
    fractional: bool = False
    ascending: bool = True  # over all rows
    lagging: set[str] = field(default_factory=set)  # columns on a slower count of their own


class Clock:
    def __init__(self, survey: Survey, plan: Plan, notes: list[str]) -> None:
        self._survey, self._notes = survey, notes
        self._judged, self._epoch = plan.judged, plan.epoch
        self._plan = plan
        self._losses = {parts[0] for role, parts in plan.roles.items() if role.endswith("loss")}
        for column in (*plan.roles.get("step", ()), plan.epoch, None):
            self.column = column
            self._shape = shape = self._measure(backwards=False)
            # A column that never moves is a setting, or a step that the trainer never gave.
            if shape.losses and (shape.rises or shape.falls or not shape.ties):
                break
        self._backwards = shape.falls > 2 * shape.rises
        if self._backwards:
            notes.append("The rows are newest first, and were read from the end.")
            self._shape = shape = self._measure(backwards=True)
        epochs = bool(self.column and names.rank(self.column, "epoch"))
        crowded = shape.ties > (shape.rises + shape.falls) / 4
        if crowded or shape.falls:
            self._require_one_run()
        self._counted = self.column is None or (crowded and (epochs or shape.fractional))
        self._renumbered = shape.fractional and not self._counted
        if self.column is None:
            notes.append("No column gives the step, so the rows are counted from 1.")
        elif self._counted or self._renumbered:
            cause = "has fractions" if shape.fractional else "repeats"
            notes.append(f"{self.column!r} {cause}, so the rows are counted from 1.")
        elif epochs:
            notes.append("Steps are epochs: a setting that counts steps counts epochs here.")

    def rows(self) -> Iterator[tuple[int, dict[str, float]]]:
        """The rows merged into strictly increasing steps."""
        rows = self._survey.rows(self._backwards)
        placed = self._count(rows) if self._counted else self._place(rows)
        if not self._counted and not self._shape.ascending:
            placed = in_order(placed, self._judged, self._survey.unit, self._notes)
        if self._renumbered:
            merged = self._merge(placed)
            placed = self._count((place, values) for _, place, values in merged)
        for step, _, values in self._merge(placed):
            yield int(step), values

    def _measure(self, backwards: bool) -> _Shape:
        shape = _Shape()
        if self.column is None:
            return shape
        previous = -math.inf
        last: tuple[float, float] | None = None  # the latest step with a loss, and that loss
        first_seen: dict[str, float] = {}
        counts: dict[str, float] = {}
        for place, values in self._survey.rows(backwards):
            if (step := values.get(self.column)) is None:
                continue
            if not abs(step) < 2**53:
                raise HistoryError(
                    f"{self._survey.unit} {place}: {step} in column {self.column!r} is not a step; "
                    "correct it, or take another column with --column step=NAME"
                )
            shape.fractional |= not step.is_integer()
            shape.ascending &= step >= previous
            previous = step
            if (loss := values.get(self._judged)) is not None:
                shape.losses += 1
                if last:
                    shape.rises += step > last[0]
                    shape.falls += step < last[0]
                    shape.ties += step == last[0] and loss != last[1] and loss == loss
                last = (step, loss)
            elif last:
                for name in values:
                    # One that goes back is no count of its own, but a sign of shuffled rows.
                    counts[name] = step if step >= counts.get(name, step) else math.inf
                    if (
                        first_seen.setdefault(name, last[0]) < last[0]
                        and counts[name] < last[0] / 2
                    ):
                        shape.lagging.add(name)
                    else:
                        shape.lagging.discard(name)
        shape.lagging &= self._plan.metrics.keys() - {self.column, self._epoch}
        if shape.falls > shape.rises / 4:
            shape.lagging.clear()  # the order of the rows says nothing about time
        return shape

    def _require_one_run(self) -> None:
        for column, runs in self._survey.runs.items():
            if len(runs) > 1:
                raise HistoryError(
                    f"it holds several runs ({column!r} is {listing(sorted(runs))}): "
                    "save the rows of one to a file"
                )

    def _count(self, rows: Iterator[Row]) -> Iterator[Placed]:
        """A step lasts until a loss that it already has comes again."""
        step, seen = 1, set[str]()
        for place, values in rows:
            if seen & values.keys():
                step, seen = step + 1, set()
            seen |= self._losses & values.keys()
            yield step, place, values

    def _place(self, rows: Iterator[Row]) -> Iterator[Placed]:
        """Follows a count that starts again each epoch, and rows that have no step of their own."""
        unit, lagging = self._survey.unit, self._shape.lagging
        stepless = Tally("Left out rows that have no step", unit)
        moved = Tally(f"Moved {listing(sorted(lagging), 5)} from a slower count to steps", unit)
        restarts = Tally("Steps start again each epoch, and were counted on", unit)
        offsets: dict[float, float] = {}  # by epoch
        offset, stride = 0.0, 1.0
        last: float | None = None  # the latest step with a loss
        reached = 0.0  # where a row without a step of its own goes
        for place, values in rows:
            step, judged = values.get(self.column or ""), self._judged in values
            if step is None and (judged or last is None):
                stepless.add(place)
                continue
            if step is None or (not judged and lagging & values.keys()):
                if step is not None:
                    moved.add(place)
                yield reached, place, values
                continue
            epoch = values.get(self._epoch or "", math.nan) // 1
            if epoch == epoch and self._epoch != self.column:
                if epoch in offsets:
                    offset = offsets[epoch]
                elif judged:
                    onward = offsets and epoch > next(reversed(offsets))
                    if onward and last is not None and step + offset < last:
                        offset = last + (0 if step else stride)
                        restarts.add(place)
                    offsets[epoch] = offset
            step += offset
            if judged:
                stride = step - last if last is not None and step > last else stride
                last = step
            if judged or self._shape.ascending:  # then nothing sorts the rows afterwards
                reached = step
            yield step, place, values
        for tally in (stepless, moved, restarts):
            tally.report(self._notes)

    def _merge(self, placed: Iterator[Placed]) -> Iterator[Placed]:
        repeats = Tally(
            "Where a step has several losses, the last was kept, or one that is not finite",
            self._survey.unit,
        )
        held: Placed | None = None
        for row in placed:
            if held is None or held[0] != row[0]:
                if held:
                    yield held
                held = row
                continue
            values = held[2]
            for name, value in row[2].items():
                if math.isfinite(earlier := values.get(name, 0.0)):
                    if name in self._losses and name in values and earlier != value:
                        repeats.add(row[1])
                    values[name] = value
        if held:
            yield held
        repeats.report(self._notes)
