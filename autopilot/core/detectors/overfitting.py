import math
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from autopilot.core.detectors.base import Detector
from autopilot.core.records import Finding, Observation
from autopilot.core.registry import register
from autopilot.core.trend import median

_HIGHER_IS_BETTER = ("acc", "f1", "auc", "bleu", "rouge", "iou", "map", "dice", "top", "score")
_HIGHER_IS_BETTER += ("precision", "recall", "r2", "reward", "psnr", "ssim")
_NOISE_VALUES = 20


@register
class Overfitting(Detector):
    """The monitored metric has been clearly worse than its best for `patience` validations in a
    row, while the training loss has not risen with it.

    Clearly means by `tolerance` of the best, by 3% of what the run has gained, and by three times
    the metric's usual wobble. A gap between training and validation loss is no sign by itself, so
    that rule is off unless `gap` is set.

    Fooled by: double descent, and a validation loss that rises from overconfidence while accuracy
    still improves: monitor the metric that you care about.
    """

    class Settings(Detector.Settings):
        monitor: str = "val_loss"
        """The metric that picks the best weights."""
        mode: Literal["auto", "min", "max"] = "auto"
        """Whether lower or higher is better; `auto` goes by the metric's name."""
        patience: PositiveInt = 3
        """Validations in a row that must be clearly worse."""
        tolerance: float | None = Field(None, ge=0)
        """The share of the best that is clearly worse: 0.05 for `min`, 0.02 for `max`."""
        gap: PositiveFloat | None = None
        """Also report a validation loss this far above the training loss."""

        @property
        def sign(self) -> float:
            """Multiplies the metric so that lower is better."""
            name = self.monitor.lower()
            guess = any(word in name for word in _HIGHER_IS_BETTER) and not any(
                word in name for word in ("loss", "err", "mape")
            )
            return -1.0 if self.mode == "max" or (self.mode == "auto" and guess) else 1.0

    name = "overfitting"
    sees = ("eval",)
    evidence = ("value", "best", "best_step")
    settings: Settings

    def reset(self) -> None:
        self.first = self.previous = self.loss_at_best = math.nan
        self.best = math.inf
        self.best_step = self.streak = 0
        self.setbacks: list[float] = []  # rises that were later made good
        self.pending: list[float] = []

    def watches(self) -> tuple[str, ...]:
        return (self.settings.monitor,)

    def check(self, seen: Observation) -> Finding | None:
        settings, trend = self.settings, self.run.trend
        value = settings.sign * seen.metrics.get(settings.monitor, math.nan)
        if not math.isfinite(value):
            return None
        loss = median(trend.losses[-10:])
        if len(trend.losses) < 5 and trend.blocks:
            loss = trend.blocks[-1].loss
        if value > self.previous:
            self.pending = [*self.pending[1 - _NOISE_VALUES :], value - self.previous]
        self.previous = value
        if self.first != self.first:
            self.first = value
        if value < self.best:
            self.best, self.best_step, self.loss_at_best = value, seen.step, loss
        rise = value - self.best
        clear = rise > self._margin()
        if not clear and rise <= self._margin() / 3:
            self.setbacks, self.pending = (self.setbacks + self.pending)[-_NOISE_VALUES:], []
        # A training loss that rose as well points to instability, which is not cured by stopping.
        unstable = loss - self.loss_at_best > max(rise / 2, self._loss_noise())
        gap = seen.metrics.get("val_loss", math.nan) - loss
        wide = settings.gap is not None and gap > settings.gap
        self.streak = self.streak + 1 if wide or (clear and not unstable) else 0
        if self.streak < settings.patience:
            return None
        self.streak = 0
        value, best = settings.sign * value, settings.sign * self.best
        message = (
            f"val_loss is {gap:.4g} above the training loss"
            if wide and not clear
            else f"{settings.monitor} has gone from {best:.4g} at step {self.best_step} to "
            f"{value:.4g}"
        )
        if clear and loss < self.loss_at_best:
            message += f" while the training loss fell from {self.loss_at_best:.3g} to {loss:.3g}"
        return self.found(
            seen,
            message,
            "It never improved: check that validation matches training, and lower the rate."
            if self.best == self.first
            else f"Train for about {self.best_step} steps, or add data, dropout or weight decay.",
            onset=self.best_step + 1,
            value=value,
            best=best,
            best_step=self.best_step,
        )

    def _margin(self) -> float:
        settings = self.settings
        tolerance = settings.tolerance
        if tolerance is None:
            tolerance = 0.05 if settings.sign > 0 else 0.02
        start = self.first
        if settings.monitor == "val_loss":  # the first validation comes after most of the gain
            start = max(start, min(self.run.trend.start, 100 * abs(start)))
        wobble = median(self.setbacks) if self.setbacks else 0.0
        return max(tolerance * abs(self.best), 0.03 * (start - self.best), 3 * wobble)

    def _loss_noise(self) -> float:
        blocks = self.run.trend.blocks
        return min((block.spread for block in blocks), default=0.0)
