import math

from pydantic import Field, PositiveFloat, PositiveInt

from autopilot.core.detectors.base import Detector
from autopilot.core.loss_stats import median
from autopilot.core.records import Finding, Observation
from autopilot.core.registry import register

_MEMORY = 30  # values in the running level
_BASELINE = 10  # values before anything is judged
_SD = 1.25  # standard deviations to a mean deviation
_HINT = 0.03  # of the level: a smaller rise is not followed


@register
class LossSpike(Detector):
    """The loss jumped above its recent level.

    A value is high when it exceeds the level by three of the run's own standard deviations, a fifth
    of the level and 5% of what the run has gained. `patience` high values are `lasting` if they
    undo `share` of the gain or go on for `long_steps`. Lower values add up too (one of two thirds
    that height counts half), but such a rise must undo twice as much. A single value is reported
    (not `lasting`) only when it is `sigmas` deviations high, undoes `share` of the gain and is
    twice any earlier blip.

    A warm restart of the schedule may undo most of the gain, and the loss may return from a stretch
    of easy data. After a leap in the rate, a smaller rise counts. `unprovoked` is as for
    `divergence`.

    Fooled by: a stretch of hard data and a loss that gains a term. The default policy then finds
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
    evidence = ("level", "height", "lasting", "unprovoked")
    priority = 30
    settings: Settings

    def reset(self) -> None:
        self.count = 0
        self.shifts = self.run.loss_stats.shifts
        self.level = self.deviation = self.blip = 0.0
        self.previous = math.nan
        self._calm()

    def _calm(self) -> None:
        self.suspicious = self.told = self.unprovoked = False
        self.onset = 0  # of the rise that is being followed
        self.base = self.noise = 0.0  # as they were before it
        self.score = self.top = 0.0
        self.heights: list[float] = []  # its latest

    def check(self, seen: Observation) -> Finding | None:
        loss = seen.metrics.get("loss", math.nan)
        if loss - loss != 0.0:
            return None
        if self.shifts != self.run.loss_stats.shifts:
            self.reset()
        previous, self.previous = self.previous, loss
        height = loss - self.level
        noise = _SD * self.deviation
        finding = None
        if self.count >= _BASELINE and (height > noise or self.onset):
            hint = _HINT * abs(self.level)
            if not self.onset and height > hint:
                self.onset, self.noise = seen.step, noise
                self.base = max(self.level, self.run.familiar)
            if self.onset:
                finding = self._weigh(seen, loss - self.base)
            height = min(height, max(3 * noise, hint))  # it belongs to the noise, up to a point
        self.count += 1
        self.level += height / min(self.count, _MEMORY)
        if self.count > 1:
            self.deviation += (abs(height) - self.deviation) / min(self.count - 1, _MEMORY)
        ratio = self.settings.ratio
        if ratio and finding is None and loss > ratio * previous > 0:
            message = f"the loss went from {previous:.4g} to {loss:.4g} in one step"
            return self._finding(
                (seen),
                (message),
                evidence={"level": previous, "height": loss - previous, "lasting": False},
                normal_loss=previous,
                rise=loss - previous,
                lasting=False,
            )
        return finding

    def _bars(self) -> tuple[float, float]:
        """The heights that are high, and that are serious."""
        leniency = self.run.leniency
        gain = max(self.run.loss_stats.start - self.base, 0.0)
        material = leniency * max(0.2 * abs(self.base), 0.05 * gain)
        if self.run.lr.restarting:
            material = max(0.75 * gain, abs(self.base))
        return (
            max(3 * math.sqrt(leniency) * self.noise, material),
            max(leniency * self.settings.share * gain, material),
        )

    def _weigh(self, seen: Observation, height: float) -> Finding | None:
        settings = self.settings
        high, serious = self._bars()
        share = height / high if high else float(height > 0)
        self.score = min(self.score + max(min(1.5 * share - 0.5, 1.0), -2.0), settings.patience)
        self.heights = [*self.heights, height][-settings.patience :]
        if height > 2 * self.top:
            self.unprovoked = self.run.loss_stats.unprovoked
        self.top = max(self.top, height)
        steps = seen.step - self.onset + 1
        long = steps >= settings.long_steps and len(self.heights) == settings.patience
        if self.score == settings.patience:
            usual = median(self.heights)
            # Stretches of hard data rise too, but seldom stand clear of the noise.
            clear = (min(self.heights) > high / 2 and usual > high) or self.run.leniency < 1
            if usual > (serious if clear else 2 * serious) or (long and clear):
                return self._lasting(seen, usual, steps)
        if self.score <= 0 or long:  # it is over, or too mild to matter
            self.blip = max(self.blip, 0.0 if self.told else self.top)
            self._calm()
            return None
        self.suspicious = self.score >= 1
        if self.told or height <= max(settings.sigmas * self.noise, serious, 2 * self.blip):
            return None
        self.told = True
        return self._finding(
            (seen),
            (f"the loss jumped from about {self.base:.4g} to {self.base + height:.4g}"),
            ("If it falls back by itself, look for outliers or wrong labels in this batch."),
            evidence={"level": self.base, "height": height, "lasting": False},
            onset=self.onset,
            normal_loss=self.base,
            rise=height,
            lasting=False,
        )

    def _lasting(self, seen: Observation, height: float, steps: int) -> Finding:
        finding = self._finding(
            (seen),
            (
                f"the loss rose from {self.base:.4g} to about {self.base + height:.4g} "
                f"and has stayed high for {steps} steps"
            ),
            (blame_rate(self, self.unprovoked)),
            ("If it comes at the same step in every run, look at the data there."),
            evidence={
                "unprovoked": self.unprovoked,
                "level": self.base,
                "height": height,
                "lasting": True,
            },
            onset=self.run.onset(self.onset, self.unprovoked),
            normal_loss=self.base,
            rise=height,
            lasting=True,
        )
        # A rollback recalls the old level; without one, a single report is enough.
        self._calm()
        finding.new_baseline = True
        return finding


def blame_rate(detector: Detector, unprovoked: bool = False) -> str:
    """What the schedule suggests about a fault that a high rate could cause."""
    schedule = detector.run.lr
    if schedule.recent_jump > 1:
        return (
            f"The loop raised the rate {schedule.recent_jump:.3g}-fold at step "
            f"{schedule.jump_step}: check the schedule."
        )
    if unprovoked:
        return "No update was large enough: look at the data, and at what else writes the weights."
    if schedule.warming_up:
        return f"It came during warm-up: keep the peak rate below {schedule.rate:.3g}."
    if not detector.run.loss_stats.learned:
        return "It came before anything was learned: lower the rate or add a warm-up."
    return "The rate may be too high for this stage: lower it, or clip more tightly."
