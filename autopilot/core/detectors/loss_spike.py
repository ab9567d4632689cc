"""The detector of a sudden rise in the loss."""

import math
from dataclasses import replace

from pydantic import Field, PositiveFloat, PositiveInt

from autopilot.core.change_detector import ChangeDetector
from autopilot.core.detectors.base import TESTED_EVIDENCE, Detector
from autopilot.core.records import Finding, Observation, Suspicion
from autopilot.core.registry import register

LEAST_SHARE = 0.04  # of the run's gain, or of its level: a smaller rise is not worth a test


@register
class LossSpike(Detector):
    """Reports a loss that has suddenly risen above its recent level, by more than its noise.

    The rise is first [tested](judgement.md) for `patience` steps, and is reported with its `cause`.

    One extreme value is reported at once, without a test and with `lasting` false. It must lie
    `sigmas` standard deviations above the level, undo `share` of the run's gain, and rise twice as
    far as any such value before it.
    """

    class Settings(Detector.Settings):
        sigmas: PositiveFloat = 10.0
        """Standard deviations that a single value must rise to be reported."""
        share: PositiveFloat = 0.2
        """The share of the run's gain, or of its level, that a serious rise undoes."""
        patience: PositiveInt = 8
        """Steps for which a rise is tested."""
        long_steps: PositiveInt = 30
        """Steps that a rise must last where the weights have not moved unusually far."""
        ratio: float | None = Field(None, gt=1)
        """Also report a loss this many times the step before's (2: the loss doubled)."""

    name = "loss_spike"
    evidence = TESTED_EVIDENCE
    priority = 30
    settings: Settings

    def reset(self) -> None:
        self.highest_blip = 0.0
        self.previous = math.nan
        self.move_baseline()

    def move_baseline(self) -> None:
        self.change = ChangeDetector(warm_up=5)

    def check(self, seen: Observation) -> Finding | Suspicion | None:
        loss, change, settings = seen.minimized_loss, self.change, self.settings
        if not math.isfinite(loss):
            return None
        previous, self.previous = self.previous, loss
        progress = self.run.loss_stats.share_of_progress(change.level, 1.0)
        suspicion = None
        if change.add(seen.step, loss, LEAST_SHARE * progress):
            suspicion = Suspicion(
                self.name,
                change.onset,
                level=change.base,
                least=max(LEAST_SHARE * progress, change.base_noise),
                serious=max(settings.share * progress, 3 * change.base_noise),
                patience=settings.patience,
                long_steps=settings.long_steps,
            )
            change.score = 0.0
            height = loss - change.base
            bar = max(settings.sigmas * change.base_noise, suspicion.serious, 2 * self.highest_blip)
            if height > bar and change.count > 10:
                self.highest_blip = height
                return self._single_value(seen, change.base, suspicion)
        if settings.ratio and loss > settings.ratio * previous > 0:
            return self._single_value(seen, previous, suspicion)
        return suspicion

    def _single_value(self, seen: Observation, level: float, follow: Suspicion | None) -> Finding:
        loss, sign = seen.minimized_loss, self.run.loss_stats.sign
        message = f"the loss jumped from about {sign * level:.4g} to {sign * loss:.4g}"
        advice = "look for outliers or wrong labels in that batch"
        remark = f"{message} at step {seen.step}, and fell back by itself: {advice}"
        return self._finding(
            seen,
            message,
            f"If it falls back by itself, {advice}.",
            evidence={"level": level, "height": loss - level, "lasting": False},
            onset=follow and follow.onset,
            normal_loss=level,
            rise=loss - level,
            lasting=False,
            suspicion=follow and replace(follow, remark=remark),
        )
