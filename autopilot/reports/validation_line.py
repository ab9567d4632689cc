"""The line printed after each validation: how losses and memory have moved since the last one."""

import math

from autopilot.core.records import Observation
from autopilot.reports import wording
from autopilot.reports.run_summary import RunSummary

_FLAT = 0.005  # a relative change below this is no change
_MEMORY_GROWTH = 0.05
_MAX_OWN = 4


class ValidationLine:
    """Builds the line for a validation, and remembers its values for the next comparison."""

    def __init__(self, run: RunSummary, perplexity: bool = False) -> None:
        self.checkpoint_saved = False
        self._run = run
        self._perplexity = perplexity
        self._step = 0
        self._before: dict[str, float] = {}

    def line(self, seen: Observation) -> str:
        series = self._run.series()
        now = {name: series[name].last for name in series if name.endswith("_memory")}
        # Steps before a rollback or a resume say little about the model as it is now.
        start, discarded = self._run.start, self._run.discarded
        since = max(self._step, start.step if start else 0, discarded[-1][1] if discarded else 0)
        if "loss" in series and (loss := series["loss"].mean(after=since)) is not None:
            now["loss"] = loss
        if "val_loss" in seen.metrics:
            now["val_loss"] = seen.metrics["val_loss"]
        change = {
            name: (value - before) / (abs(before) or 1)
            for name, value in now.items()
            if math.isfinite(value) and math.isfinite(before := self._before.get(name, math.nan))
        }
        own = [item for item in seen.metrics.items() if item[0] != "val_loss"][:_MAX_OWN]
        parts = [
            _training(now, change),
            self._validation(seen, change),
            *(f"{wording.clean(name)} {wording.metric(name, value)}" for name, value in own),
            _memory(now, change),
            "checkpoint saved" if self.checkpoint_saved else "",
        ]
        self._before.update(now)
        self._step, self.checkpoint_saved = seen.step, False
        return f"step {seen.step:,}: " + ", ".join(filter(None, parts))

    def _validation(self, seen: Observation, change: dict[str, float]) -> str:
        if (value := seen.metrics.get("val_loss")) is None:
            return ""
        notes = [f"ppl {wording.perplexity(value)}"] if self._perplexity else []
        if "val_loss" in change and self._run.best == (value, seen.step):
            notes.append("best")
        trend = _trend(change.get("val_loss"))
        return f"val {trend}{wording.number(value)}" + (f" ({', '.join(notes)})" if notes else "")


def _trend(change: float | None) -> str:
    if change is None:
        return ""
    return "flat at " if abs(change) < _FLAT else "fell to " if change < 0 else "rose to "


def _training(now: dict[str, float], change: dict[str, float]) -> str:
    return (
        f"loss {_trend(change.get('loss'))}{wording.number(now['loss'])}" if "loss" in now else ""
    )


def _memory(now: dict[str, float], change: dict[str, float]) -> str:
    known = [name for name in ("device_memory", "host_memory") if name in change]
    for name in known:
        if change[name] > _MEMORY_GROWTH:
            return f"{name.replace('_', ' ')} rose to {wording.size(now[name])}"
    return "memory stable" if known else ""
