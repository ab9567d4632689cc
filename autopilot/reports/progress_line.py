"""The progress line: where the run is, how fast it goes and how long it has left."""

from collections import deque

from autopilot.core.records import Observation
from autopilot.reports import wording

_GAP = "  "


class ProgressLine:
    """Builds the progress line. It measures the speed over the last 100 lines that it built."""

    def __init__(self, perplexity: bool = False) -> None:
        self.total_steps: int | None = None
        self._perplexity = perplexity
        self._samples: deque[tuple[float, int]] = deque(maxlen=100)  # (clock, step)
        self._pass: tuple[int, int] | None = None  # the step before it, and its batches
        self._steps_in_pass: dict[int, int] = {}  # by batches; fewer under accumulation

    def begin(self, step: int, batches: int | None) -> None:
        self._pass = (step, batches) if batches else None

    def end(self, step: int) -> None:
        if self._pass:
            before, batches = self._pass
            self._steps_in_pass = {batches: max(step - before, self._steps_in_pass.get(batches, 0))}
        self._pass = None

    def line(self, seen: Observation, clock: float, health: str, width: int | None = None) -> str:
        """The line for this step. Where `width` is too small, the least useful parts go."""
        metrics, total = seen.metrics, self.total_steps
        pace = self._seconds_per_step(seen, clock)
        # (rank, text): the highest rank is the first to go.
        parts = [(0, f"step {seen.step:,}" + (f"/{total:,}" if total else ""))]
        if "loss" in metrics:
            parts.append((1, f"loss {wording.number(metrics['loss'])}"))
            if self._perplexity:
                parts.append((6, f"ppl {wording.perplexity(metrics['loss'])}"))
        for name, label in (("accuracy", "acc"), ("token_accuracy", "tok acc")):
            if name in metrics:
                parts.append((7, f"{label} {wording.metric(name, metrics[name])}"))
        if "lr" in metrics:
            parts.append((4, f"lr {wording.number(float(format(metrics['lr'], '.3g')))}"))
        if pace:
            parts.append((5, _speed(metrics, pace)))
            if left := self._time_left(seen.step, pace):
                parts.append((3, left))
        parts.append((2, health))
        while width and len(parts) > 1 and len(_GAP.join(text for _, text in parts)) > width:
            parts.remove(max(parts))
        return _GAP.join(text for _, text in parts)

    def _seconds_per_step(self, seen: Observation, clock: float) -> float | None:
        """The pace by the clock, so that validation and loading count towards the time left."""
        if self._samples and seen.step < self._samples[-1][1]:
            self._samples.clear()
        self._samples.append((clock, seen.step))
        since, first = self._samples[0]
        if seen.step > first and clock > since:
            return (clock - since) / (seen.step - first)
        step_time = seen.metrics.get("step_time", 0.0)
        return step_time if step_time > 0 else None

    def _time_left(self, step: int, pace: float) -> str:
        if self.total_steps:
            label, left = "ETA", self.total_steps - step
        elif self._pass:
            before, batches = self._pass
            label, left = "epoch ETA", before + (self._steps_in_pass.get(batches) or batches) - step
        else:
            return ""
        return f"{label} {wording.duration(max(1, round(left * pace, 0)))}" if left > 0 else ""


def _speed(metrics: dict[str, float], pace: float) -> str:
    if "tokens" in metrics:
        return f"{wording.rate(metrics['tokens'] / pace)} tok/s"
    if "throughput" in metrics:
        rows = metrics["throughput"] * metrics.get("step_time", pace)
        return f"{wording.rate(rows / pace)} rows/s"
    return f"{wording.rate(1 / pace)} steps/s" if pace <= 1 else f"{wording.duration(pace)}/step"
