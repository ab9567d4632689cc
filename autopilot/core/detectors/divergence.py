import math

from pydantic import Field, PositiveFloat, PositiveInt

from autopilot.core.detectors.base import Detector
from autopilot.core.detectors.loss_spike import blame_rate
from autopilot.core.records import Finding, Observation
from autopilot.core.registry import register

_WORST_SCORE = 4.0  # so that one value, however high, is never enough


@register
class Divergence(Detector):
    """The loss is far worse than at the start, or has climbed away from its best.

    The first rule needs no baseline: values in a row above `ratio` times the starting loss add up
    to `patience`, a value `ratio` squared times it counting twice, and so on. The second compares
    blocks of 20 values: the median of `blocks` in a row has given up `share` of the run's gain, a
    fifth of its level and more than twice the best block's spread. Such a climb is `lasting` only
    if it came within two blocks, or the rate has risen or the gradient norm tripled with it; else
    the task may just have become harder.

    Fooled by: a first batch whose loss happens to be tiny, and losses that are not meant to fall,
    as in adversarial and reinforcement learning.
    """

    class Settings(Detector.Settings):
        ratio: float = Field(3.0, gt=1)
        """How many times the starting loss is far worse."""
        patience: PositiveInt = 8
        """How many such values in a row it takes."""
        share: PositiveFloat = 0.25
        """The share of the gain that a slow climb must give up."""
        blocks: PositiveInt = 2
        """Blocks in a row that must show the climb."""

    name = "divergence"
    evidence = ("level", "lasting")
    fatal = True
    priority = 20
    settings: Settings

    def reset(self) -> None:
        self.score = 0.0
        self.onset = 0
        self.judged_block = 0
        self.high_blocks = 0
        self.sudden = False
        self.best_spread = 0.0
        self.best_rate = self.best_norm = math.nan
        self.suspicious = False

    def check(self, seen: Observation) -> Finding | None:
        trend = self.run.trend
        loss = seen.metrics.get("loss", math.nan)
        if 0 < self.settings.ratio * trend.start < loss < math.inf and not trend.signed:
            return self._worse_than_start(seen, loss)
        if self.score and loss == loss:
            self.score, self.suspicious = 0.0, self.high_blocks > 0
        if not trend.steps and trend.blocks and trend.blocks[-1].last_step != self.judged_block:
            return self._climb(seen)
        return None

    def _worse_than_start(self, seen: Observation, loss: float) -> Finding | None:
        start = self.run.trend.start
        if not self.score:
            self.onset = seen.step
        self.suspicious = True
        self.score += min(math.log(loss / start, self.settings.ratio), _WORST_SCORE)
        if self.score < self.settings.patience:
            return None
        message = f"the loss is {loss:.4g}, {loss / start:.3g} times the {start:.4g} it started at"
        return self._report(seen, message, start, lasting=True)

    def _climb(self, seen: Observation) -> Finding | None:
        trend = self.run.trend
        block = trend.blocks[-1]
        self.judged_block = block.last_step
        if self.run.schedule.restarting:
            trend.best, trend.best_step = block.loss, block.last_step
        if trend.best_step == block.last_step:
            self.best_spread, self.best_rate, self.best_norm = (
                block.spread,
                block.lr,
                block.grad_norm,
            )
        rise = block.loss - trend.best
        material = max(self.settings.share * trend.gain, 0.2 * abs(trend.best))
        high = rise > self.run.leniency * max(2 * self.best_spread, material)
        if high and not self.high_blocks:
            self.onset = trend.blocks[-2:][0].first_step
            self.sudden = trend.blocks[-3:][0].loss - trend.best < rise / 3
        self.high_blocks = self.high_blocks + 1 if high else 0
        self.suspicious = high
        if self.high_blocks < self.settings.blocks:
            return None
        message = (
            f"the loss has climbed from {trend.best:.4g} at step {trend.best_step} "
            f"to {block.loss:.4g}"
        )
        driven = block.lr > 1.2 * self.best_rate or block.grad_norm > 3 * self.best_norm
        driven = driven or self.sudden or self.run.schedule.recent_jump > 1
        return self._report(seen, message, trend.best, lasting=driven and not trend.signed)

    def _report(self, seen: Observation, message: str, level: float, lasting: bool) -> Finding:
        advice = (
            blame_rate(self)
            if lasting
            else "Unless the task is meant to get harder, lower the rate."
        )
        finding = self.found(seen, message, advice, onset=self.onset, level=level, lasting=lasting)
        # A rollback recalls the old level; without one, a single report is enough.
        self.reset()
        self.run.trend.accept(seen.metrics.get("loss", math.nan))
        return finding
