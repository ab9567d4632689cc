import math

from pydantic import Field, PositiveFloat, PositiveInt

from autopilot.core.detectors.base import Detector
from autopilot.core.records import Finding, Observation
from autopilot.core.registry import register

_MEMORY = 30  # values in the running level
_BASELINE = 10  # values before anything is judged
_SD = 1.25  # standard deviations to a mean deviation


@register
class LossSpike(Detector):
    """The loss jumped above its recent level.

    A value is high when it exceeds the level by three of the run's own standard deviations, a fifth
    of the level and 5% of what the run has gained. High values that go on for `patience` values
    are `lasting`, if they undo `share` of the gain or go on for `long_steps`. A single value is
    reported (not `lasting`) only when it is `sigmas` deviations high, undoes `share` of the gain
    and is twice any earlier blip. Rises after a warm restart of the schedule are expected, while
    after a leap in the rate a smaller rise counts.

    Fooled by: data sorted by difficulty and a loss that gains a term. The default policy then finds
    that older weights do no better, undoes its rollback and accepts the new level.
    """

    class Settings(Detector.Settings):
        sigmas: PositiveFloat = 10.0
        """Standard deviations that a single value must rise to be reported."""
        share: PositiveFloat = 0.2
        """The share of the run's gain that a serious rise undoes."""
        patience: PositiveInt = 8
        """High values after which a serious rise is lasting."""
        long_steps: PositiveInt = 100
        """Steps after which a milder rise is lasting."""
        ratio: float | None = Field(None, gt=1)
        """Also report a loss this many times the step before's (2: the loss doubled)."""

    name = "loss_spike"
    evidence = ("level", "height", "lasting")
    priority = 30
    settings: Settings

    def reset(self) -> None:
        self.count = 0
        self.shifts = self.run.trend.shifts
        self.level = self.deviation = self.blip = 0.0
        self.previous = math.nan
        self._calm()

    def _calm(self) -> None:
        self.suspicious = self.told = False
        self.highs = self.onset = 0
        self.total = self.top = 0.0
        self.values = 0

    def check(self, seen: Observation) -> Finding | None:
        loss = seen.metrics.get("loss", math.nan)
        if loss - loss != 0.0:
            return None
        if self.shifts != self.run.trend.shifts:
            self.reset()
        previous, self.previous = self.previous, loss
        height = loss - self.level
        noise = _SD * self.deviation
        finding = None
        if height > 3 * noise and self.count >= _BASELINE and self._matters(height):
            finding = self._high(seen, height, noise)
            # One high value belongs to the noise, up to a point; a series must not become it.
            height = 3 * noise if self.highs == 1 else math.nan
        elif self.highs:
            self.highs -= 2
            if self.highs <= 0:
                self.blip = max(self.blip, 0.0 if self.told else self.top)
                self._calm()
        if height == height:
            self.count += 1
            self.level += height / min(self.count, _MEMORY)
            if self.count > 1:
                self.deviation += (abs(height) - self.deviation) / min(self.count - 1, _MEMORY)
        ratio = self.settings.ratio
        if ratio and finding is None and loss > ratio * previous > 0:
            message = f"the loss went from {previous:.4g} to {loss:.4g} in one step"
            return self.found(seen, message, level=previous, height=loss - previous, lasting=False)
        return finding

    def _gain(self) -> float:
        return max(self.run.trend.start - self.level, 0.0)

    def _matters(self, height: float) -> bool:
        floor = self.run.leniency * max(0.2 * abs(self.level), 0.05 * self._gain())
        return height > floor and not self.run.schedule.restarting

    def _high(self, seen: Observation, height: float, noise: float) -> Finding | None:
        settings = self.settings
        if not self.highs:
            self.onset = seen.step
        self.highs += 1
        self.values += 1
        self.total += height
        self.top = max(self.top, height)
        self.suspicious = True
        serious = self.run.leniency * settings.share * self._gain()
        mean_height = self.total / self.values
        steps = seen.step - self.onset + 1
        if self.highs >= settings.patience and (
            min(mean_height, height) > serious or steps >= settings.long_steps
        ):
            finding = self.found(
                seen,
                f"the loss rose from {self.level:.4g} to about {self.level + mean_height:.4g} "
                f"and has stayed high for {steps} steps",
                blame_rate(self),
                "If it comes at the same step in every run, look at the data there.",
                onset=self.onset,
                level=self.level,
                height=mean_height,
                lasting=True,
            )
            # A rollback recalls the old level; without one, a single report is enough.
            self._calm()
            self.run.trend.accept(seen.metrics["loss"])
            return finding
        if self.told or height <= max(settings.sigmas * noise, serious, 2 * self.blip):
            return None
        self.told = True
        return self.found(
            seen,
            f"the loss jumped from about {self.level:.4g} to {self.level + height:.4g}",
            "If it falls back by itself, look for outliers or wrong labels in this batch.",
            onset=self.onset,
            level=self.level,
            height=height,
            lasting=False,
        )


def blame_rate(detector: Detector) -> str:
    """What the schedule suggests about a fault that a high rate could cause."""
    schedule = detector.run.schedule
    if schedule.recent_jump > 1:
        return (
            f"The loop raised the rate {schedule.recent_jump:.3g}-fold at step "
            f"{schedule.jump_step}: check the schedule."
        )
    if schedule.warming_up:
        return f"It came during warm-up: keep the peak rate below {schedule.rate:.3g}."
    if not detector.run.trend.learned:
        return "It came before anything was learned: lower the rate or add a warm-up."
    return "The rate may be too high for this stage: lower it, or clip more tightly."
