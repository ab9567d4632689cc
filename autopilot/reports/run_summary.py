"""Folds a stream of records into what every view of a run needs."""

import math
import threading
from collections import deque
from operator import itemgetter

import numpy as np

from autopilot.core.records import MEASURED, Decision, End, Observation, Outcome, Record, Start
from autopilot.reports.events import Events
from autopilot.reports.kept_steps import KeptSteps
from autopilot.reports.series import Series
from autopilot.reports.summary import Summary, summarise

_BLOCK = 512  # observations wait until this many can be folded at once
_MAX_SERIES = 100  # guards against names that hold a counter
_CLOSE_UPS = 32  # so many decisions keep the steps around them unthinned
_CLOSE_UP_STEPS = 40  # on each side


class RunSummary:
    """Bounded in memory. One thread adds observations; others may add the rest, and read."""

    def __init__(self) -> None:
        self.start: Start | None = None  # the latest; a scanned history has none
        self.end: End | None = None
        self.events = Events()
        self.resumes = 0
        self._lineage = KeptSteps()
        self._latest: Observation | None = None
        self._step = 0
        self._earlier_seconds = 0.0
        self._bests: deque[tuple[float, int]] = deque(maxlen=1000)
        self._waiting: list[Observation] = []
        self._series: dict[str, Series] = {}
        self._close_ups: list[tuple[int, int]] = []
        self._lock = threading.RLock()

    def add(self, record: Record) -> None:
        if isinstance(record, Observation):
            self._waiting.append(record)
            if record.kind == "step":
                self._latest = record
            if len(self._waiting) >= _BLOCK:
                self._fold()
            return
        with self._lock:
            if isinstance(record, Decision | Outcome):
                self._lineage.add(record)
            if isinstance(record, Outcome):
                self.events.judge(record)
                return
            if isinstance(record, Start):
                self._restart(record)
            elif isinstance(record, End):
                self.end = record
            elif isinstance(record, Decision):
                self._keep_close_up(record.step)
            self.events.add(record)

    @property
    def latest(self) -> Observation | None:
        """The newest step since the latest start."""
        return self._latest

    @property
    def steps(self) -> int:
        self._fold()
        return max(self._step, self.end.step if self.end else 0)

    @property
    def seconds(self) -> float:
        """Time spent running, without the pauses before resumes; 0 where it is unknown."""
        last = self.end or self._latest
        if not (self.start and self.start.time and last):
            return self._earlier_seconds
        return self._earlier_seconds + max(0.0, last.time - self.start.time)

    @property
    def discarded(self) -> list[tuple[int, int]]:
        """Stretches (restored step, last step): the updates after the first were thrown away."""
        with self._lock:
            return self._lineage.discarded()

    @property
    def wants_perplexity(self) -> bool:
        return bool(self.start and self.start.config.get("perplexity"))

    @property
    def best(self) -> tuple[float, int] | None:
        """The lowest validation loss and its step."""
        self._fold()
        return self._bests[-1] if self._bests else None

    def series(self) -> dict[str, Series]:
        """As they stand now; later records do not reach them."""
        with self._lock:
            self._fold()
            return {name: series.copy() for name, series in self._series.items() if len(series)}

    def summary(self) -> Summary:
        with self._lock:
            return summarise(self)

    def _fold(self) -> None:
        with self._lock:
            rows = self._waiting[:]
            if not rows:
                return
            del self._waiting[: len(rows)]
            metrics = [row.metrics for row in rows]
            steps = np.array([row.step for row in rows], dtype=float)
            # An oom or a hang bears the number of a step that has not been taken.
            taken = (row.step for row in reversed(rows) if row.kind in ("step", "eval", "aside"))
            self._step = max(self._step, next(taken, 0))
            for name in sorted(set().union(*metrics)):
                if name not in self._series:
                    if len(self._series) >= _MAX_SERIES and name not in MEASURED:
                        continue
                    self._series[name] = Series(self._close_ups)
                try:
                    at, values = steps, list(map(itemgetter(name), metrics))
                except KeyError:
                    present = [index for index, row in enumerate(metrics) if name in row]
                    at, values = steps[present], [metrics[index][name] for index in present]
                self._series[name].extend(at, np.fromiter(values, float, len(values)))
                if name == "val_loss":
                    self._note_bests(values, at.tolist())

    def _note_bests(self, values: list[float], steps: list[float]) -> None:
        for value, step in zip(values, steps, strict=True):
            if math.isfinite(value) and (not self._bests or value < self._bests[-1][0]):
                self._bests.append((value, int(step)))

    def _keep_close_up(self, step: int) -> None:
        covered = self._close_ups and self._close_ups[-1][0] <= step <= self._close_ups[-1][1]
        if not covered and len(self._close_ups) < _CLOSE_UPS:
            self._close_ups.append((step - _CLOSE_UP_STEPS, step + _CLOSE_UP_STEPS))

    def _restart(self, start: Start) -> None:
        self._fold()
        self._earlier_seconds = self.seconds
        self.resumes += self.start is not None or start.step > 0
        self.start, self.end, self._latest, self._step = start, None, None, start.step
        # A step does not tell: a validation is judged before or after the checkpoint of its step.
        self.events.resume(start.step, start.decisions)
        self._lineage.resume(start.step, start.decisions)
        for series in self._series.values():
            series.drop_after(start.step)
        while self._bests and self._bests[-1][1] > start.step:
            self._bests.pop()
