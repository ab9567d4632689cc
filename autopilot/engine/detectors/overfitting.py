"""The detector of a validation metric that gets worse while training goes well."""

import math
import re
from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from autopilot.engine.baseline import median, moments
from autopilot.engine.detectors.base import Detector
from autopilot.engine.registry import register
from autopilot.records import Finding, Observation

_LOWER_IS_BETTER = "loss|err(or)?|nll|ppl|perplexity|mse|rmse|mae|mape|wer|cer|fid|brier|bp[bc]"
_HIGHER_IS_BETTER = (
    "acc(uracy)?|f1|auc|auroc|ap|map|bleu|rouge[a-z]*|m?iou|dice|top|precision|recall|r2|reward"
    "|psnr|ssim|mcc|ndcg|mrr|pearson|spearman|kappa"
)
_NOISE_VALUES = 30
_NEARBY = 5
_EARLY_VALUES = 60
_CLEARLY = {1.0: 0.05, -1.0: 0.02}  # the share of a value that is a clear change, by `_sign_of`
_REVERSAL_PER_SD = 0.6  # the mean reversal of pure noise


@register
class Overfitting(Detector):
    """Reports a validation metric that gets worse while the training loss does not.

    The monitored metric must be clearly worse than its best for `patience` validations in a row.
    That means worse by `tolerance` of the best value, by 5% of the run's gain, and by more than the
    metric's own noise could explain. Four cases change this rule:

    - It waits for as long as another validation metric still improves, as accuracy may while
      overconfidence raises the loss. It reads those whose names tell which way is better.
    - If the training loss is not seen to have fallen, or the rate is higher than it was at the best
      validation, the detector waits twice as long and for a larger rise.
    - A validation does not count during a warm-up, or while the metric is quickly recovering.
    - A smooth curve, which turns once and then worsens more than `patience` times, need only worsen
      by three times `tolerance` and by 5% of its own earlier improvement.

    The evidence `improved` says whether the best weights are worth going back to. It is false if
    the best is the first validation and is worse than the untrained loss. After a change in the
    data, as in a curriculum, it is false if the best is one of the first two validations.
    `others_gained` says that another validation metric is clearly better now than it was then.

    A gap between the training and validation losses is reported only if you set `gap`.

    It gives a false alarm for double descent and for grokking.
    """

    class Settings(Detector.Settings):
        monitor: str = "val_loss"
        """The metric that picks the best weights."""
        mode: Literal["auto", "min", "max"] = "auto"
        """Whether lower or higher is better; `auto` knows the usual metrics' names."""
        patience: PositiveInt = 3
        """Validations in a row that must be clearly worse."""
        patience_share: float = Field(0.1, ge=0)
        """And at least this share of the validations up to the best: overfitting takes its time."""
        tolerance: float | None = Field(None, ge=0)
        """The share of the best that is clearly worse: 0.05 for `min`, 0.02 for `max`."""
        gap: PositiveFloat | None = None
        """Also report a validation loss this far above the training loss."""

        @model_validator(mode="after")
        def _has_a_direction(self) -> Self:
            if not self.sign:
                raise ValueError(
                    f"is a lower or a higher {self.monitor} better? Set mode to min or max"
                )
            return self

        @property
        def share_of_best(self) -> float:
            return _CLEARLY[self.sign] if self.tolerance is None else self.tolerance

        @property
        def sign(self) -> float:
            """Multiplies the metric so that lower is better."""
            if self.mode != "auto":
                return 1.0 if self.mode == "min" else -1.0
            return _sign_of(self.monitor)

    name = "overfitting"
    sees = ("eval",)
    evidence = ("value", "best", "best_step", "improved", "others_gained")
    settings: Settings

    def reset(self) -> None:
        self.first = self.previous = self.loss_at_best = self.rate_at_best = math.nan
        self.best = self.earlier_best = math.inf  # since the data last changed, and before that
        self.best_step = self.streak = self.rises = self.values = self.values_to_best = 0
        self.change = self.noise_at_best = 0.0
        self.dip = 0.0  # how far the best lies below both its neighbours
        self.reversals: list[float] = []  # how far each value turned back: 0 along a smooth curve
        self.last_losses = [math.nan] * 3  # the training loss just before each validation
        self.losses_seen = 0  # by the previous validation
        # The other validation metrics, signed so that lower is better.
        self.others: dict[str, list[float]] = {}
        self.others_at_best: dict[str, float] = {}

    def move_baseline(self) -> None:
        earlier_best = min(self.best, self.earlier_best)
        self.reset()
        self.earlier_best = earlier_best

    def watches(self) -> tuple[str, ...]:
        return (self.settings.monitor,)

    def check(self, seen: Observation) -> Finding | None:
        settings = self.settings
        value = settings.sign * seen.metrics.get(settings.monitor, math.nan)
        if not math.isfinite(value):
            self._note_others(seen)
            return None
        loss = self._training_loss()
        self._note(seen.step, value, loss)
        self._note_others(seen)
        rise = value - self.best
        smooth = self._turned_smoothly(rise)
        clear = smooth or rise > self._margin()
        # A training loss that rose as well points to instability, which is not cured by stopping.
        unstable = loss - self.loss_at_best > max(rise / 2, min(self._spreads()))
        # Before the first window there are too few losses to outweigh a smooth curve.
        unstable = unstable and (bool(self.run.loss_stats.windows) or not smooth)
        gap = seen.metrics.get("val_loss", math.nan) - loss
        wide = settings.gap is not None and gap > settings.gap
        if not (wide or (clear and not unstable)):
            self.streak = 0
            return None
        if not wide and self._may_pass(rise):
            return None
        self.streak += 1
        patience = max(settings.patience, settings.patience_share * self.values_to_best)
        doubtful = not wide and self._doubtful(loss)
        lucky_best = not wide and rise - self.dip < self._margin() * (1.5 if doubtful else 0.5)
        if not smooth and (lucky_best or self.streak < (2 * patience if doubtful else patience)):
            return None
        if not wide and any(map(self._still_improves, self.others.values())):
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
        return self._finding(
            seen,
            message,
            f"Unless it recovers, train for about {self.best_step} steps, or add data or "
            "regularisation."
            if self._improved()
            else "If that lasts, check that validation matches training, and lower the rate.",
            evidence={
                "value": value,
                "best": best,
                "best_step": self.best_step,
                "improved": self._improved(),
                "others_gained": self._others_gained(),
            },
            onset=self.best_step + 1,
        )

    def _note(self, step: int, value: float, loss: float) -> None:
        change = value - self.previous
        turned = min(abs(change), abs(self.change)) if change * self.change < 0 else 0.0
        self.reversals = [*self.reversals[1 - _NOISE_VALUES :], turned]
        self.previous, self.change = value, change
        self.last_losses = [*self.last_losses[1:], self.run.loss_stats.latest]
        self.losses_seen = self.run.loss_stats.losses_seen
        if math.isnan(self.first):
            self.first = value
        self.values += 1
        if value < self.best:
            self.values_to_best = self.values
            self.best, self.best_step, self.loss_at_best = value, step, loss
            self.rate_at_best = self.run.lr.rate
        self.rises = self.rises + 1 if change > 0 else 0
        if self.values - self.values_to_best == 1:
            self.dip = turned
        if self.values - self.values_to_best <= _NEARBY:
            self.noise_at_best = _noise(self.reversals[-2 * _NEARBY :])

    def _note_others(self, seen: Observation) -> None:
        """They may come in a call of their own, before or after the monitored metric's."""
        for name, value in seen.metrics.items():
            is_other = name != self.settings.monitor and "train" not in name.lower()
            if is_other and math.isfinite(value) and (sign := _sign_of(name)):
                self.others[name] = [*self.others.get(name, [])[1 - _NOISE_VALUES :], sign * value]
        if seen.step == self.best_step:
            self.others_at_best = {name: values[-1] for name, values in self.others.items()}

    def _still_improves(self, values: list[float]) -> bool:
        """Whether it had a new best in the later half of the time since the monitor's best."""
        lately = max(self.settings.patience, (self.values - self.values_to_best) // 2)
        lately = min(lately, len(values) - 1)
        return lately > 0 and min(values[-lately:]) < min(values[:-lately])

    def _others_gained(self) -> bool:
        """Whether going back to the best validation would cost another metric."""
        return any(
            then - median(self.others[name][-self.settings.patience :])
            > _CLEARLY[_sign_of(name)] * abs(then)
            for name, then in self.others_at_best.items()
        )

    def _improved(self) -> bool:
        """Whether the best is worth going back to, and not merely the first of a moving series."""
        stats = self.run.loss_stats
        if stats.shifts:
            return self.values_to_best > 2 and self.best < self.earlier_best
        untrained = self.settings.monitor == "val_loss" and self.best > stats.start
        return self.values_to_best > 1 or not untrained

    def _turned_smoothly(self, rise: float) -> bool:
        """Whether the metric fell steadily and then rose steadily, so that noise is ruled out."""
        settings = self.settings
        smooth = self.rises == self.values - self.values_to_best and not self.noise_at_best
        long = self.rises > max(settings.patience, settings.patience_share * self.values_to_best)
        least = max(3 * settings.share_of_best * abs(self.best), 0.05 * (self.first - self.best))
        clear = smooth and long and rise > least and self.values_to_best >= 3
        return clear and not self._rate_rose_since_best()

    def _may_pass(self, rise: float) -> bool:
        """Overfitting does not mend itself, and a rising rate explains a worse metric too."""
        if -self.change > max(self._margin(), rise / 2) or self.run.lr.warming_up:
            return True
        # Early on, momentum swings both losses together, faster than an average can follow.
        older, old, new = self.last_losses
        swinging = self.change < 0 or (older < old < new and new - older < 2 * rise)
        return swinging and self._is_live() and 0 < self.run.loss_stats.losses_seen < _EARLY_VALUES

    def _doubtful(self, loss: float) -> bool:
        """Whether the training loss or the rate suggests another cause than overfitting."""
        fall = max(0.05 * abs(self.loss_at_best), median(self._spreads()) / 2)
        return not loss <= self.loss_at_best - fall or self._rate_rose_since_best()

    def _rate_rose_since_best(self) -> bool:
        return self.run.lr.rate > 1.2 * self.rate_at_best

    def _margin(self) -> float:
        settings = self.settings
        start = self.first
        if settings.monitor == "val_loss":  # the first validation comes after most of the gain
            start = max(start, min(self.run.loss_stats.start, 100 * abs(start)))
        luck = math.sqrt(2 * math.log(self.values_to_best + 1))  # of the lowest of so many draws
        # Noise dies down with the rate, and the best may owe its place to a noisier time.
        chance = max((2 + luck) * _noise(self.reversals), (1 + luck) * self.noise_at_best)
        return max(settings.share_of_best * abs(self.best), 0.05 * (start - self.best), chance)

    def _training_loss(self) -> float:
        loss_stats = self.run.loss_stats
        new = loss_stats.losses_seen - self.losses_seen
        if not self._is_live() and new < _NEARBY:  # older rows belong to earlier validations
            return median(loss_stats.losses[-max(new, 1) :] or [loss_stats.latest])
        if loss_stats.windows and loss_stats.windows[-1].spread > 0.5 * abs(
            loss_stats.windows[-1].mean
        ):
            return moments([window.loss for window in loss_stats.windows[-3:]])[0]  # tiny batches
        if loss_stats.windows and len(loss_stats.losses) < 5:
            return loss_stats.windows[-1].loss
        return median(loss_stats.losses[-10:])

    def _spreads(self) -> list[float]:
        return [window.spread for window in self.run.loss_stats.windows] or [0.0]


def _sign_of(metric: str) -> float:
    """1 where the name says that lower is better, -1 for higher, and 0 where it does not say."""
    for words, sign in ((_LOWER_IS_BETTER, 1.0), (_HIGHER_IS_BETTER, -1.0)):
        if re.search(f"(?<![a-z])({words})(?![a-z])", metric.lower()):
            return sign
    return 0.0


def _noise(reversals: list[float]) -> float:
    """The noise's standard deviation. The largest reversal may be the very turn that is sought."""
    return moments([0.0, *sorted(reversals)[:-1]])[0] / _REVERSAL_PER_SD
