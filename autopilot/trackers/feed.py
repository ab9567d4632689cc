"""Reads the journal into batches of what a tracker has not been sent yet."""

import contextlib
import re
import zlib
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from autopilot.core.records import Decision, Observation, Record, Start
from autopilot.journal import Tail
from autopilot.journal.codec import decode
from autopilot.trackers.sync_state import SyncCursor
from autopilot.trackers.thinning import Point, Stretch
from autopilot.trackers.tracker_summary import TOTAL, TrackerSummary

_BATCH_POINTS = 900
_BATCH_RECORDS = 10_000
# Taken by autopilot's own counters and summaries.
_RESERVED = re.compile(f"{TOTAL}|step|status|headline|report|intervention_table|decisions/.*")


@dataclass
class Batch:
    points: list[Point] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    offset: int = 0  # where to read on from, once this batch has arrived
    newest: dict[str, int] = field(default_factory=dict)
    more: bool = False  # the journal holds more already


class Feed:
    """Each metric's steps only ever rise: those that a resumed run repeats are left out."""

    def __init__(self, journal: Path, place: SyncCursor, thin: bool) -> None:
        self.story = TrackerSummary()
        self.step = 0  # the highest seen
        self._time = 0.0
        self._recall(journal, place.offset)
        self._tail = Tail(journal, place.offset)
        self._stretch = Stretch(thin)
        self._batch = Batch(offset=place.offset, newest=dict(place.newest))
        self._decided_at = 0

    def _recall(self, journal: Path, offset: int) -> None:
        with journal.open("rb") as file:
            for line in file:
                if (offset := offset - len(line)) < 0:
                    return
                if not line.startswith((b'{"type":"observation"', b"\n")):
                    with contextlib.suppress(ValueError):
                        self.story.add(decode(line))

    def read(self, final: bool) -> Batch:
        """With `final`, nothing is held back for later."""
        batch, count = self._batch, 0
        for count, record in enumerate(self._tail.records(on_damage=_pass_over), 1):
            if type(record) is Observation:
                decided_at = 0
                if record.step > self.step:
                    self.step, self._time = record.step, record.time
                    decided_at, self._decided_at = self._decided_at, 0
                if decided_at:  # a step's counts are known only once the next has begun
                    self._count(decided_at, self.story.counts)
                # The step after a decision is drawn too, so that a cut shows as an edge.
                if self._stretch.add(record) or decided_at:
                    self._close_stretch()
            else:
                self._tell(record)
            if count >= _BATCH_RECORDS or len(batch.points) >= _BATCH_POINTS:
                batch.more = True
                break
        if not batch.more and (final or not count):
            self._close_stretch(keep_last=True)
            if final:
                self._count(self.step, self.story.counts)
        self._batch = Batch(offset=batch.offset, newest=dict(batch.newest))
        return batch

    def _tell(self, record: Record) -> None:
        self._time = self._time or record.time  # a run may end without a step
        before = self.story.counts.copy()
        news = self.story.add(record)
        if isinstance(record, Decision) and news:
            self._batch.decisions.append(record)
            if record.step > self.step:
                self.step, self._time = record.step, record.time
            self._count(self.step - 1, before)  # the foot of the stair
            self._decided_at = self.step
        if news and not isinstance(record, Start):
            self._close_stretch(keep_last=True)

    def _close_stretch(self, keep_last: bool = False) -> None:
        for point in self._stretch.take(keep_last):
            self._emit(point._replace(name=_metric_name(point.name)))
        self._batch.offset = self._tail.offset
        # Counters are flat between decisions, so they need far fewer points.
        if self.step > 1.05 * self._batch.newest.get(TOTAL, 0) + 5:
            self._count(self.step - 1, self.story.counts)

    def _count(self, step: int, counts: Counter[str]) -> None:
        for name in self.story.counts:
            self._emit(Point(legal(name), step, float(counts[name]), self._time))

    def _emit(self, point: Point) -> None:
        if point.step > self._batch.newest.get(point.name, -1):
            self._batch.newest[point.name] = point.step
            self._batch.points.append(point)


def _pass_over(damage: str) -> None:
    """A damaged line must not hold back the rest. Resume and replay report it."""


def _metric_name(name: str) -> str:
    return legal(f"{name}_" if _RESERVED.fullmatch(name) else name)


@lru_cache(maxsize=4096)
def legal(name: str) -> str:
    """A name that every tracker accepts. One that had to change gets a suffix to stay unique."""
    parts = re.sub(r"[^\w./ -]+", "_", name).split("/")
    clean = "/".join(part for part in parts if part.strip("."))[:200]
    if clean == name and name:
        return name
    return f"{clean.rstrip('_/')}_{zlib.crc32(name.encode(errors='replace')) & 0xFFFF:04x}"
