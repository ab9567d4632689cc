"""Reads the journal into batches of what a tracker has not been sent yet."""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from autopilot.core.records import MEASURED, Decision, Note, Observation, Record, Start
from autopilot.journal import Tail
from autopilot.journal.io import skim
from autopilot.journal.run_facts import CHARTED_KINDS
from autopilot.trackers.downsampling import Downsampler, Point
from autopilot.trackers.metric_names import metric_name, safe_name
from autopilot.trackers.sync_state import SyncCursor
from autopilot.trackers.tracker_summary import TOTAL, TrackerSummary

# The most step metrics of the user's that are sent with `thin`: a point costs about a millisecond.
MAX_METRIC_NAMES = 500
_BATCH_POINTS = 900
_BATCH_RECORDS = 10_000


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
    """Reads on from a cursor, and keeps the run's summary up to date as it does.

    Each metric's steps only ever rise: those that a resumed run repeats are left out.
    """

    def __init__(self, journal: Path, cursor: SyncCursor, thin: bool) -> None:
        self.summary = read_summary(journal, cursor.offset)
        self.step = 0  # the highest seen
        self._time = 0.0
        self._tail = Tail(journal, cursor.offset)
        self._thin = thin
        self._downsampler = Downsampler(thin)
        self._batch = Batch(offset=cursor.offset, newest=dict(cursor.newest))
        self._decided_at = 0
        self._names = set(MEASURED)  # of the metrics that are sent
        self._left_some_out = False

    def read(self, final: bool) -> Batch:
        """The next batch. With `final`, no point is held back for a later one."""
        batch, count = self._batch, 0
        for count, record in enumerate(self._tail.records(on_damage=_ignore_damage), 1):
            if type(record) is Observation and record.kind not in CHARTED_KINDS:
                self.summary.add(record)
            elif type(record) is Observation:
                self.summary.add(record)
                if self._thin and record.kind != "eval" and record.metrics.keys() - self._names:
                    record = self._limit_names(record)
                decided_at = 0
                if record.step > self.step:
                    self.step, self._time = record.step, record.time
                    decided_at, self._decided_at = self._decided_at, 0
                if decided_at:  # a step's counts are known only once the next has begun
                    self._count(decided_at, self.summary.counts)
                # The step after a decision is drawn too, so that a cut shows as an edge.
                if self._downsampler.add(record) or decided_at:
                    self._close_window()
            else:
                self._add_event(record)
            if count >= _BATCH_RECORDS or len(batch.points) >= _BATCH_POINTS:
                batch.more = True
                break
        if not batch.more and (final or not count):
            self._close_window(keep_last=True)
            if final:
                self._count(self.step, self.summary.counts)
        self._batch = Batch(offset=batch.offset, newest=dict(batch.newest))
        return batch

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
            if record.step > self.step:
                self.step, self._time = record.step, record.time
            self._count(self.step - 1, before)  # so that the counter rises as a stair, not a ramp
            self._decided_at = self.step
        if is_new and not isinstance(record, Start | Note):
            self._close_window(keep_last=True)

    def _close_window(self, keep_last: bool = False) -> None:
        for point in self._downsampler.take(keep_last):
            self._emit(point._replace(name=metric_name(point.name)))
        self._batch.offset = self._tail.offset
        # Counters are flat between decisions, so they need far fewer points.
        if self.step > 1.05 * self._batch.newest.get(TOTAL, 0) + 5:
            self._count(self.step - 1, self.summary.counts)

    def _count(self, step: int, counts: Counter[str]) -> None:
        for name in self.summary.counts:
            self._emit(Point(safe_name(name), step, float(counts[name]), self._time))

    def _emit(self, point: Point) -> None:
        if point.step > self._batch.newest.get(point.name, -1):
            self._batch.newest[point.name] = point.step
            self._batch.points.append(point)


def _ignore_damage(damage: str) -> None:
    """Ignores a damaged line, which must not hold back the rest. Resume and replay report it."""
