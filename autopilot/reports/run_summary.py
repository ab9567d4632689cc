"""Folds a run's records into its facts and metric curves, from which the views are drawn."""

import copy
import math
import threading
from collections import deque
from collections.abc import Callable
from operator import itemgetter

import numpy as np

from autopilot.core.records import MEASURED, Decision, End, Note, Observation, Record, Start, Status
from autopilot.journal.run_facts import CHARTED_KINDS, RunFacts
from autopilot.reports.learning import Learning
from autopilot.reports.series import LAST, Series
from autopilot.reports.summary import Summary
from autopilot.reports.verdict import RunVerdict, judge

_BLOCK = 512  # observations wait until this many can be added to the curves at once
_MAX_SERIES = 100  # guards against metric names that hold a counter
_FULL_DETAIL_DECISIONS = 32  # the steps around so many decisions are never downsampled
_FULL_DETAIL_STEPS = 40  # on each side


class RunSummary(RunFacts):
    """A run's facts with its curves. One thread adds observations; any may add the rest."""

    def __init__(self) -> None:
        super().__init__()
        # The loss of a guess and the number of objectives, which only the live run can measure.
        self.measure_task: Callable[[], tuple[float, int]] = lambda: (math.nan, 1)
        self._earlier_seconds = 0.0
        self._bests: deque[tuple[float, int]] = deque(maxlen=1000)
        self._waiting: list[Observation] = []
        self._series: dict[str, Series] = {}
        self._full_detail: list[tuple[int, int]] = []
        self._lock = threading.RLock()

    def add(self, record: Record) -> bool:
        if isinstance(record, Observation):
            if record.kind in CHARTED_KINDS:
                self._waiting.append(record)
            if len(self._waiting) >= _BLOCK:
                self._extend_curves()
            if record.kind == "step":  # no lock, since this runs on every update
                return RunFacts.add(self, record)
        with self._lock:
            if isinstance(record, Start):
                self._rewind_curves(record)
            elif isinstance(record, Decision):
                self._keep_in_full_detail(record.step)
            return super().add(record)

    @property
    def seconds(self) -> float:
        """Time spent running, without the pauses before resumes; 0 where it is unknown."""
        last = self.end or self.latest
        if not (self.start and self.start.time and last):
            return self._earlier_seconds
        return self._earlier_seconds + max(0.0, last.time - self.start.time)

    @property
    def wants_perplexity(self) -> bool:
        return bool(self.start and self.start.config.get("perplexity"))

    @property
    def best(self) -> tuple[float, int] | None:
        """The lowest validation loss and its step."""
        self._extend_curves()
        return self._bests[-1] if self._bests else None

    def series(self) -> dict[str, Series]:
        """A copy of each metric's curve, which later records do not change."""
        with self._lock:
            self._extend_curves()
            return {name: series.copy() for name, series in self._series.items() if len(series)}

    def learning(self) -> Learning:
        """How the loss has gone so far."""
        with self._lock:
            self._extend_curves()
            loss = self._series.get("loss", Series())
            sign = -1 if self.latest and "maximize" in self.latest.facts else 1
            return Learning.measure(loss, sign, self.discarded, *self.measure_task())

    def verdict(self, ending: tuple[Status, str] | None = None) -> RunVerdict:
        """The verdict so far. `ending` is the status and reason of a stopped, unclosed run."""
        with self._lock:
            return judge(self._as_ended(ending))

    def summary(self, ending: tuple[Status, str] | None = None) -> Summary:
        """What `pilot.summary()` returns. `ending` is as for `verdict`."""
        with self._lock:
            facts = self._as_ended(ending)
            series, counts = self.series(), self.timeline.decision_counts()
            step_time = series["step_time"].mean() if "step_time" in series else None
            tokens = series["tokens"].mean() if "tokens" in series else None
            best_val_loss, best_step = self.best or (None, None)
            notes = (event.record for event in self.timeline.in_order())
            warnings = (n.message for n in notes if isinstance(n, Note) and n.topic == "warning")
            verdict = judge(facts)
            restored = verdict.final.step if verdict.final.restored else None
            own = {k: _reading(one, restored) for k, one in series.items() if k not in MEASURED}
            episodes = self.timeline.episode_counts()
            faults = [c for c in counts if not c.informational]
            return Summary(
                steps=self.steps,
                status=facts.end.status if facts.end else "running",
                message=facts.end.message if facts.end else "",
                seconds=self.seconds,
                best_val_loss=best_val_loss,
                best_step=best_step,
                final_loss=series["loss"].last if "loss" in series else None,
                mean_step_time=step_time,
                tokens_per_second=tokens / step_time if tokens and step_time else None,
                discarded_steps=sum(last - first for first, last in self.discarded),
                restored_step=restored,
                resumes=self.resumes,
                interventions=[c for c in counts if c.intervention and not c.dry_run],
                episodes=[c for c in episodes if c.intervention and not c.dry_run],
                alerts=[c for c in faults if c.dry_run or not c.intervention],
                warnings=list(dict.fromkeys(warnings)),
                metrics={name: value for name, (_, value) in own.items()},
                metric_steps={name: step for name, (step, _) in own.items()},
                verdict=verdict,
            )

    def _as_ended(self, ending: tuple[Status, str] | None) -> RunFacts:
        if self.end or not ending:
            return self
        facts = copy.copy(self)
        facts.end = End(self.steps, 0.0, *ending, learning=self.learning().stored())
        return facts

    def _extend_curves(self) -> None:
        with self._lock:
            rows = self._waiting[:]
            if not rows:
                return
            del self._waiting[: len(rows)]
            metrics = [row.metrics for row in rows]
            steps = np.array([row.step for row in rows], dtype=float)
            for name in sorted(set().union(*metrics)):
                if name not in self._series:
                    if len(self._series) >= _MAX_SERIES and name not in MEASURED:
                        continue
                    self._series[name] = Series(self._full_detail)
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

    def _keep_in_full_detail(self, step: int) -> None:
        ranges = self._full_detail
        covered = ranges and ranges[-1][0] <= step <= ranges[-1][1]
        if not covered and len(ranges) < _FULL_DETAIL_DECISIONS:
            ranges.append((step - _FULL_DETAIL_STEPS, step + _FULL_DETAIL_STEPS))

    def _rewind_curves(self, start: Start) -> None:
        self._extend_curves()
        self._earlier_seconds = self.seconds
        for series in self._series.values():
            series.drop_after(start.step)
        while self._bests and self._bests[-1][1] > start.step:
            self._bests.pop()


def _reading(series: Series, restored: int | None) -> tuple[int, float]:
    """The step and value of a metric that describe the restored weights, or else the last ones."""
    if restored is not None:
        # A metric observed between two updates, unless as validation, is filed under the second.
        for step in (restored, restored + 1):
            if (value := series.at(step)) is not None:
                return step, value
    return int(series.buckets()[LAST].max()), series.last
