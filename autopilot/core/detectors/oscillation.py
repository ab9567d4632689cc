"""The detector of a loss that swings without falling."""

import math

from pydantic import Field, PositiveFloat

from autopilot.core.detectors.base import Detector
from autopilot.core.records import Finding, Observation
from autopilot.core.registry import register


@register
class Oscillation(Detector):
    """Reports a loss that swings without falling, for `blocks` windows in a row.

    The loss swings if it goes up and down on alternate steps (an autocorrelation below -0.6) by
    more than 5% of its level. It also swings if its level has risen and its spread is `ratio` times
    what it was some windows ago. In both cases the spread must be a tenth of the run's gain.
    Ordinary batch noise does neither.

    It gives a false alarm for a loop that alternates between two tasks or two batch sizes.
    """

    class Settings(Detector.Settings):
        blocks: int = Field(4, ge=2, le=7)
        """Windows in a row that must swing."""
        ratio: PositiveFloat = 5.0
        """How many times the earlier spread is a swing."""

    name = "oscillation"
    sees = ("window",)
    evidence = ("level", "spread")
    wants_progress = True
    settings: Settings

    def reset(self) -> None:
        self.streak = 0

    def check(self, seen: Observation) -> Finding | None:
        loss_stats = self.run.loss_stats
        window = loss_stats.windows[-1]
        saws = window.autocorrelation < -0.6 and window.spread > 0.05 * abs(window.mean)
        calm = max((earlier.spread for earlier in loss_stats.windows[:3]), default=math.inf)
        wide = window.spread > self.settings.ratio * calm and window.loss > loss_stats.best + calm
        swings = (saws or wide) and window.spread > 0.1 * loss_stats.gain
        self.streak = self.streak + 1 if swings else 0
        if self.streak < self.settings.blocks:
            return None
        self.streak = 0
        first = loss_stats.windows[-self.settings.blocks :][0]
        if first.mean - window.mean > window.spread / 2:
            return None
        return self._finding(
            seen,
            f"the loss swings by {window.spread:.3g} around "
            f"{self.run.loss_stats.sign * window.mean:.4g} without improving",
            "It overshoots at every step: halve the rate."
            if saws
            else "Lower the rate or the momentum, or raise the batch size.",
            evidence={"level": window.mean, "spread": window.spread},
            onset=first.first_step,
            normal_loss=window.mean,
        )
