"""Reads the journal into batches of chart points: thinned, and under names that trackers accept."""

import math
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from autopilot.journal import Tail
from autopilot.journal.io import skim
from autopilot.journal.run_facts import CHARTED_KINDS
from autopilot.records import MEASURED, Decision, Note, Observation, Record, Start
from autopilot.redact import redact
from autopilot.trackers.summary import FINAL, TOTAL, TrackerSummary

# The most step metrics of the user's that are sent with `thin`: a point costs about a millisecond.
MAX_METRIC_NAMES = 500
_BATCH_POINTS = 900
_BATCH_RECORDS = 10_000
_WINDOW_ROWS = 5000
_WINDOW_SECONDS = 30.0
# Taken by autopilot's own counters and summaries.
_RESERVED = re.compile(
    f"{TOTAL}|step|status|headline|verdict|weights|what_happened|advice|report|intervention_table"
    f"|journal_bytes|decisions/.*|{FINAL}.*"
)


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
            return len(self._rows) + len(self._evals) >= _WINDOW_ROWS
        self._rows.append(row)
        count, seconds = len(self._rows), row.time - self._opened
        return (
            count >= row.step // 16
            or (seconds >= 1 and (count >= row.step // 2000 or seconds >= _WINDOW_SECONDS))
            or count >= _WINDOW_ROWS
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


def chartable(value: float) -> float:
    """Turns an infinity into NaN, since it would flatten a tracker's chart."""
    return float(value) if math.isfinite(value) else math.nan


def _metric_name(name: str) -> str:
    """The name for an observed metric. One that autopilot uses itself gets an underscore."""
    return safe_name(f"{name}_" if _RESERVED.fullmatch(name) else name)


@lru_cache(maxsize=4096)
def safe_name(name: str) -> str:
    """`name` without what a tracker would reject. If it changes, a suffix keeps it unique."""
    name = redact(name)
    parts = re.sub(r"[^\w./ -]+", "_", name).split("/")
    clean = "/".join(part for part in parts if part.strip("."))[:200]
    if clean == name and name:
        return name
    return f"{clean.rstrip('_/')}_{zlib.crc32(name.encode(errors='replace')) & 0xFFFF:04x}"


@dataclass
class Batch:
    """The chart points and decisions that go to a tracker together."""

    points: list[Point] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    offset: int = 0  # where to read on from, once this batch has arrived
    newest: dict[str, int] = field(default_factory=dict)  # the last step of each metric so far
    too_many_names: bool = False  # set once, when the first metric is left out
    more: bool = False  # the journal holds more already


def read_summary(journal: Path, end: int | None = None) -> TrackerSummary:
    """The summary of a journal, or of its bytes before `end`."""
    summary = TrackerSummary()
    for record in skim(journal, end):
        summary.add(record)
    return summary


class BatchReader:
    """Reads on from an offset, and keeps the run's summary up to date as it does.

    Each metric's steps only ever rise: those that a resumed run repeats are left out.
    """

    def __init__(self, journal: Path, offset: int, newest: dict[str, int], thin: bool) -> None:
        """`newest` has the last step of each metric among the bytes before `offset`."""
        self.summary = read_summary(journal, offset)
        self._step = 0  # the highest seen
        self._time = 0.0
        self._tail = Tail(journal, offset)
        self._thin = thin
        self._downsampler = Downsampler(thin)
        self._batch = Batch(offset=offset, newest=dict(newest))
        self._decided_at = 0
        self._names = set(MEASURED)  # of the metrics that are sent
        self._left_some_out = False

    @property
    def offset(self) -> int:
        """How far the journal has been read, which may be further than it has been batched."""
        return self._tail.offset

    def read(self, final: bool) -> Batch:
        """The next batch. With `final`, no point is held back for a later one."""
        batch, count = self._batch, 0
        # A damaged line must not hold back the rest. A resume and `replay` report it.
        records = self._tail.records(on_damage=lambda damage: None)
        for count, record in enumerate(records, 1):
            if type(record) is Observation:
                self._add_observation(record)
            else:
                self._add_event(record)
            if count >= _BATCH_RECORDS or len(batch.points) >= _BATCH_POINTS:
                batch.more = True
                break
        if not batch.more and (final or not count):
            self._close_window(keep_last=True)
            if final:
                self._count(self._step, self.summary.counts)
        self._batch = Batch(offset=batch.offset, newest=dict(batch.newest))
        return batch

    def _add_observation(self, seen: Observation) -> None:
        self.summary.add(seen)
        if seen.kind not in CHARTED_KINDS:
            return
        if self._thin and seen.kind != "eval" and seen.metrics.keys() - self._names:
            seen = self._limit_names(seen)
        decided_at = 0
        if seen.step > self._step:
            self._step, self._time = seen.step, seen.time
            decided_at, self._decided_at = self._decided_at, 0
        if decided_at:  # a step's counts are known only once the next has begun
            self._count(decided_at, self.summary.counts)
        # The step after a decision is drawn too, so that a cut shows as an edge.
        if self._downsampler.add(seen) or decided_at:
            self._close_window()

    def _limit_names(self, seen: Observation) -> Observation:
        room = MAX_METRIC_NAMES + len(MEASURED) - len(self._names)
        new = [name for name in seen.metrics if name not in self._names]
        self._names.update(new[:room])
        if len(new) <= room:
            return seen
        self._batch.too_many_names |= not self._left_some_out
        self._left_some_out = True
        return replace(seen, metrics={k: v for k, v in seen.metrics.items() if k in self._names})

    def _add_event(self, record: Record) -> None:
        self._time = self._time or record.time  # a run may end without a step
        before = self.summary.counts.copy()
        is_new = self.summary.add(record)
        if isinstance(record, Decision) and is_new:
            self._batch.decisions.append(record)
            if record.step > self._step:
                self._step, self._time = record.step, record.time
            self._count(self._step - 1, before)  # so that the counter rises as a stair, not a ramp
            self._decided_at = self._step
        if is_new and not isinstance(record, Start | Note):
            self._close_window(keep_last=True)

    def _close_window(self, keep_last: bool = False) -> None:
        for point in self._downsampler.take(keep_last):
            self._emit(point._replace(name=_metric_name(point.name), value=chartable(point.value)))
        self._batch.offset = self._tail.offset
        # Counters are flat between decisions, so they need far fewer points.
        if self._step > 1.05 * self._batch.newest.get(TOTAL, 0) + 5:
            self._count(self._step - 1, self.summary.counts)

    def _count(self, step: int, counts: Counter[str]) -> None:
        for name in self.summary.counts:
            self._emit(Point(safe_name(name), step, float(counts[name]), self._time))

    def _emit(self, point: Point) -> None:
        if point.step > self._batch.newest.get(point.name, -1):
            self._batch.newest[point.name] = point.step
            self._batch.points.append(point)
