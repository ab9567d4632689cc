"""Downsamples observations into few chart points, without losing a spike."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from autopilot.core.records import Observation

_MAX_ROWS = 5000
_MAX_SECONDS = 30.0


class Point(NamedTuple):
    """One value of one metric, as a tracker charts it."""

    name: str
    step: int
    value: float
    time: float


class Downsampler:
    """Collects a window of observations, and keeps each metric's lowest and highest value in it.

    A window spans a sixteenth of the steps so far, or a second of a slow run, so the number
    of points grows with the logarithm of a run's length. Points keep their true step and time,
    which makes sending one twice harmless.
    """

    def __init__(self, thin: bool) -> None:
        self._thin = thin
        self._rows: list[Observation] = []
        self._evals: list[Observation] = []
        self._opened = 0.0
        self._last: dict[str, Point] = {}  # each metric's newest value, where that was left out

    def add(self, row: Observation) -> bool:
        """Adds an observation to the window. Returns True once that is full."""
        if row.kind != "step":
            (self._rows if row.kind == "aside" else self._evals).append(row)
            return len(self._rows) + len(self._evals) >= _MAX_ROWS
        self._rows.append(row)
        count, seconds = len(self._rows), row.time - self._opened
        return (
            count >= row.step // 16
            or (seconds >= 1 and (count >= row.step // 2000 or seconds >= _MAX_SECONDS))
            or count >= _MAX_ROWS
            or not self._thin
        )

    def take(self, keep_last: bool = False) -> list[Point]:
        """Empties the window. With `keep_last`, each metric's newest value is among the points."""
        rows, evals = self._rows, self._evals
        self._rows, self._evals = [], []
        # Validation is never thinned.
        points = [Point(k, row.step, v, row.time) for row in evals for k, v in row.metrics.items()]
        if rows:
            self._opened = rows[-1].time
            for name in set().union(*[row.metrics for row in rows]):
                holders = [row for row in rows if name in row.metrics]
                values = [row.metrics[name] for row in holders]
                kept = set(_extremes(values) if self._thin else range(len(values)))
                points += [Point(name, holders[i].step, values[i], holders[i].time) for i in kept]
                if len(values) - 1 in kept:
                    self._last.pop(name, None)
                else:
                    self._last[name] = Point(name, holders[-1].step, values[-1], holders[-1].time)
        if keep_last:
            points += self._last.values()
            self._last = {}
        return sorted(points, key=lambda point: (point.step, point.name, -point.time))


def _extremes(values: list[float]) -> Iterator[int]:
    finite = values
    if not math.isfinite(sum(values)):
        finite = [value for value in values if math.isfinite(value)]
        if len(finite) < len(values):
            yield next(i for i, value in enumerate(values) if not math.isfinite(value))
    if finite:
        backwards = values[::-1]  # of equal values, the latest
        for extreme in (min(finite), max(finite)):
            yield len(values) - 1 - backwards.index(extreme)
