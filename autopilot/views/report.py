"""The report on a run: its facts, curves and verdict, from which the views are drawn."""

import copy
import math
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from html import escape
from operator import itemgetter
from pathlib import Path
from typing import Literal

import numpy as np

from autopilot import journal
from autopilot.journal.run_facts import CHARTED_KINDS, RunFacts
from autopilot.journal.timeline import DecisionCount
from autopilot.records import MEASURED, Decision, End, Observation, Record, Start, Status
from autopilot.views import wording
from autopilot.views.curves import LAST, Learning, Series
from autopilot.views.verdict import RunVerdict, judge

_MAX_LINES = 12  # of warnings, and of the user's metrics
_MAX_INCIDENTS = 6

_BLOCK = 512  # observations wait until this many can be added to the curves at once
_MAX_SERIES = 100  # of training, and as many of validation: a metric's name may hold a counter
_FULL_DETAIL_DECISIONS = 32  # the steps around so many decisions are never downsampled
_FULL_DETAIL_STEPS = 40  # on each side


@dataclass(repr=False)
class Summary:
    """How a run went. Print it, or read its fields."""

    verdict: RunVerdict
    steps: int = 0
    status: Status | Literal["running"] = "running"  # a killed run stays "running"
    message: str = ""  # why it ended
    seconds: float = 0.0
    best_val_loss: float | None = None
    best_step: int | None = None
    final_loss: float | None = None  # of the last step
    mean_step_time: float | None = None  # seconds
    tokens_per_second: float | None = None  # where a `tokens` metric counts each step's tokens
    discarded_steps: int = 0
    restored_step: int | None = None  # whose weights the model has, where its last were discarded
    resumes: int = 0
    interventions: list[DecisionCount] = field(default_factory=list)  # by kind, with their outcomes
    episodes: list[DecisionCount] = field(default_factory=list)  # the same, each fault once
    alerts: list[DecisionCount] = field(default_factory=list)  # decisions that changed nothing
    warnings: list[str] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)  # the user's own, of the model as it is
    metric_steps: dict[str, int] = field(default_factory=dict)  # the step that each is from

    def figures(self, perplexity: bool = False) -> list[tuple[str, str, str]]:
        """A (label, value, remark) for each number that is known."""
        rows, restored = [], self.restored_step is not None
        final = self.verdict.final.metrics
        if "val_loss" in final:
            ppl = f"perplexity {wording.perplexity(final['val_loss'])}" if perplexity else ""
            rows.append(("final val loss", wording.number(final["val_loss"]), ppl))
        best = None if self.best_val_loss == final.get("val_loss") else self.best_val_loss
        for label, loss, where in (
            ("best val loss", best, [f"at step {self.best_step or 0:,}"]),
            ("final loss", self.final_loss, ["before the restore"] if restored else []),
        ):
            if loss is not None:
                also = [f"perplexity {wording.perplexity(loss)}"] if perplexity else []
                rows.append((label, wording.number(loss), ", ".join(where + also)))
        if self.mean_step_time is not None:
            rows.append(("mean step time", wording.duration(self.mean_step_time), ""))
        if self.tokens_per_second is not None:
            rows.append(("tokens/s", wording.rate(self.tokens_per_second), ""))
        if self.seconds:
            resumed = wording.plural(self.resumes, "resume") if self.resumes else ""
            rows.append(("run time", wording.duration(self.seconds), resumed))
        if self.discarded_steps:
            kept = f"back to step {self.restored_step:,}" if restored else ""
            rows.append(("discarded", wording.plural(self.discarded_steps, "step"), kept))
        for name in [name for name in self.metrics if name != "tokens"][:_MAX_LINES]:
            when = f"at step {self.metric_steps[name]:,}" if restored else ""
            rows.append((wording.clean(name), wording.metric(name, self.metrics[name]), when))
        return rows

    def numbers(self, perplexity: bool = False) -> list[tuple[str, str]]:
        """The figures as (label, text)."""
        return [
            (label, f"{value} ({remark})" if remark else value)
            for label, value, remark in self.figures(perplexity)
        ]

    def account(self) -> list[tuple[str, str]]:
        """The verdict and the warnings as (label, text). An empty label continues the last."""
        verdict = self.verdict
        return [
            ("weights", verdict.weights),
            ("verdict", f"{verdict.label}. {verdict.reason}"),
            *_labelled("what happened", verdict.happened, _MAX_INCIDENTS),
            *_labelled("next time", verdict.advice, _MAX_LINES),
            *_labelled("warnings", list(map(wording.clean, self.warnings)), _MAX_LINES),
        ]

    def rows(self, perplexity: bool = False) -> list[tuple[str, str]]:
        """The lines under the headline."""
        return self.account() + self.numbers(perplexity)

    def __repr__(self) -> str:
        rows = self.rows()
        width = max(len(label) for label, _ in rows)
        lines = [f"  {label:{width}}  {text}" for label, text in rows]
        return "\n".join([self.verdict.headline, *lines])

    def _repr_html_(self) -> str:
        left = 'style="text-align:left"'
        rows = "".join(
            f"<tr><th {left}>{escape(label)}</th><td {left}>{escape(text)}</td></tr>"
            for label, text in self.rows()
        )
        return f"<p><b>{escape(self.verdict.headline)}</b></p><table>{rows}</table>"


def _labelled(label: str, lines: list[str], limit: int) -> list[tuple[str, str]]:
    if len(lines) > limit:
        lines = [*lines[:limit], f"and {len(lines) - limit:,} more, in the journal"]
    return [("" if index else label, line) for index, line in enumerate(lines)]


class RunReport(RunFacts):
    """A run's facts with its curves. One thread adds observations; any may add the rest."""

    def __init__(self) -> None:
        super().__init__()
        # The loss of a guess and the number of objectives, which only the live run can measure.
        self.measure_task: Callable[[], tuple[float, int]] = lambda: (math.nan, 1)
        self._earlier_seconds = 0.0
        self._bests: deque[tuple[float, int]] = deque(maxlen=1000)
        self._waiting: list[Observation] = []
        self._series: dict[str, Series] = {}
        self._validated: set[str] = set()  # the names of the validation metrics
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
            series, counts = self.series(), self.timeline.counts()
            step_time = series["step_time"].mean() if "step_time" in series else None
            tokens = series["tokens"].mean() if "tokens" in series else None
            best_val_loss, best_step = self.best or (None, None)
            warnings = [note.message for note in self.timeline.notes() if note.topic == "warning"]
            verdict = judge(facts)
            restored = verdict.final.step if verdict.final.restored else None
            # Validation comes first, since a view has room for only so many metrics.
            names = sorted(series, key=lambda name: name not in self._validated)
            own = {name: _reading(series[name], restored) for name in names if name not in MEASURED}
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
                interventions=[c for c in counts if c.acted],
                episodes=[c for c in self.timeline.counts(episodes=True) if c.acted],
                alerts=[c for c in counts if not (c.acted or c.informational)],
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
            validated = set().union(*(row.metrics for row in rows if row.kind == "eval"))
            for name in sorted(set().union(*metrics)):
                if name not in self._series:
                    if name in validated and len(self._validated) < _MAX_SERIES:
                        self._validated.add(name)
                    elif len(self._series) >= _MAX_SERIES and name not in MEASURED:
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


def read_report(journal_file: Path, live: bool | None) -> RunReport:
    run = RunReport()
    run.live = live
    for record in journal.read(journal_file):
        run.add(record)
    return run


def _reading(series: Series, restored: int | None) -> tuple[int, float]:
    """The step and value of a metric that describe the restored weights, or else the last ones."""
    if restored is not None:
        # A metric observed between two updates, unless as validation, is filed under the second.
        for step in (restored, restored + 1):
            if (value := series.at(step)) is not None:
                return step, value
    return int(series.buckets()[LAST].max()), series.last
