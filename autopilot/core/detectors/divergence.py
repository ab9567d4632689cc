import math

from pydantic import Field, PositiveFloat, PositiveInt

from autopilot.core.detectors.base import Detector
from autopilot.core.detectors.loss_spike import blame_rate
from autopilot.core.records import Finding, Observation
from autopilot.core.registry import register

_WORST_SCORE = 4.0  # so that one value, however high, is never enough
_CALM = 1.5  # times the starting loss
_LUCK_VALUES = 4


@register
class Divergence(Detector):
    """The loss is far worse than at the start, or has climbed away from its best.

    The first rule needs no baseline: values in a row above `ratio` times the starting loss add up
    to `patience`, a value `ratio` squared times it counting twice, and so on, unless the loss is
    falling fast. The first batch may be lucky, so the next three count as the start too if the
    updates were too small to have caused their loss. A run that blew up and was started again is
    held to a stricter bar.

    The second compares blocks of 20 values: the median of `blocks` in a row has given up `share` of
    the run's gain, a fifth of its level and more than twice the best block's spread, and is not
    just back from a stretch of easy data. Such a climb is `lasting` only if it came within two
    blocks, or the rate has risen, or the gradient norm has tripled or halved; else the task may
    just have become harder.

    `unprovoked` says that nothing is learned yet and no update was large enough to be the cause.

    Fooled by: losses that are not meant to fall, as in adversarial and reinforcement learning, and,
    in a history, a first batch whose loss happens to be tiny.
    """

    class Settings(Detector.Settings):
        ratio: float = Field(3.0, gt=1)
        """How many times the starting loss is far worse."""
        patience: PositiveInt = 6
        """How many such values in a row it takes."""
        share: PositiveFloat = 0.25
        """The share of the gain that a slow climb must give up."""
        blocks: PositiveInt = 2
        """Blocks in a row that must show the climb."""

    name = "divergence"
    evidence = ("level", "height", "lasting", "unprovoked")
    fatal = True
    priority = 20
    settings: Settings

    def reset(self) -> None:
        self.score = self.previous = 0.0
        self.onset = 0
        self.unprovoked = False
        self.batch_loss = 0.0  # the highest of the first losses that owe nothing to the updates
        self.judged_block = 0
        self.high_blocks = 0
        self.sudden = False
        self.best_spread = 0.0
        self.best_rate = self.best_norm = math.nan
        self.suspicious = False

    def check(self, seen: Observation) -> Finding | None:
        loss_stats = self.run.loss_stats
        loss = seen.metrics.get("loss", math.nan)
        if 0 < _CALM * loss_stats.start < loss < math.inf and not loss_stats.signed:
            if finding := self._worse_than_start(seen, loss):
                return finding
        elif self.score and loss == loss:
            self.score, self.suspicious = 0.0, self.high_blocks > 0
        if loss_stats.windows and loss_stats.windows[-1].last_step != self.judged_block:
            return self._climb(seen)
        return None

    def _usual_start(self, seen: Observation, loss: float) -> float:
        """The starting loss, with an allowance for the luck of one batch."""
        loss_stats = self.run.loss_stats
        if (
            loss_stats.opening == loss_stats.opening
        ):  # tiny batches often have several times the median
            return max(
                loss_stats.start,
                min(loss_stats.opening + loss_stats.opening_spread, 4 * loss_stats.start),
            )
        # Updates can have added no more to the loss than their length times the gradient norm.
        moved = loss_stats.startup.moved
        added = moved and moved * seen.metrics.get("grad_norm", math.nan)
        if loss_stats.count < _LUCK_VALUES and 2 * added < loss:
            self.batch_loss = max(self.batch_loss, loss)
        return max(loss_stats.start, self.batch_loss)

    def _worse_than_start(self, seen: Observation, loss: float) -> Finding | None:
        loss_stats, settings = self.run.loss_stats, self.settings
        times = loss / self._usual_start(seen, loss)
        strictness = 2 if loss_stats.startup.sure_start and not loss_stats.learned else 1
        score = strictness * math.log(times, settings.ratio)
        if score > 1:
            if not self.score:
                self.onset, self.unprovoked = seen.step, loss_stats.unprovoked
            self.score += min(score, _WORST_SCORE)
        elif self.unprovoked or times <= _CALM:  # a loss that overshoots also swings
            self.score = 0.0
        self.suspicious = bool(self.score or self.high_blocks)
        mending, self.previous = loss < self.previous / settings.ratio, loss
        if self.score * strictness < settings.patience or seen.step == self.onset or mending:
            return None
        start = loss_stats.start
        message = f"the loss is {loss:.4g}, {loss / start:.3g} times the {start:.4g} it started at"
        return self._report(seen, message, (start, loss), True, self.unprovoked)

    def _climb(self, seen: Observation) -> Finding | None:
        loss_stats = self.run.loss_stats
        block = loss_stats.windows[-1]
        self.judged_block = block.last_step
        if self.run.lr.restarting:
            loss_stats.best, loss_stats.best_step = block.loss, block.last_step
        if loss_stats.best_step == block.last_step:
            self.best_spread, self.best_rate, self.best_norm = (
                block.spread,
                block.lr,
                block.grad_norm,
            )
        rise = block.loss - max(loss_stats.best, self.run.familiar)
        material = max(self.settings.share * loss_stats.gain, 0.2 * abs(loss_stats.best))
        high = rise > self.run.leniency * max(2 * self.best_spread, material)
        if high and not self.high_blocks:
            self.onset = loss_stats.windows[-2:][0].first_step
            self.sudden = loss_stats.windows[-3:][0].loss - loss_stats.best < rise / 3
        self.high_blocks = self.high_blocks + 1 if high else 0
        self.suspicious = high or self.score > 0
        if self.high_blocks < self.settings.blocks:
            return None
        message = (
            f"the loss has climbed from {loss_stats.best:.4g} at step {loss_stats.best_step} "
            f"to {block.loss:.4g}"
        )
        driven = block.lr > 1.2 * self.best_rate or self.run.lr.recent_jump > 1
        # Harder data makes gradients somewhat larger, and never smaller.
        unnatural = block.grad_norm > 3 * self.best_norm or block.grad_norm < self.best_norm / 2
        lasting = (driven or unnatural or self.sudden) and not loss_stats.signed
        return self._report(
            seen, message, (loss_stats.best, block.loss), lasting, loss_stats.unprovoked
        )

    def _report(
        self,
        seen: Observation,
        message: str,
        rise: tuple[float, float],
        lasting: bool,
        unprovoked: bool,
    ) -> Finding:
        advice = (
            blame_rate(self, unprovoked)
            if lasting
            else "Unless the task is meant to get harder, lower the rate."
        )
        onset = self.run.onset(self.onset, unprovoked)
        finding = self._finding(
            (seen),
            (message),
            (advice),
            evidence={
                "level": rise[0],
                "height": rise[1] - rise[0],
                "lasting": lasting,
                "unprovoked": unprovoked,
            },
            onset=onset,
            normal_loss=rise[0],
            rise=rise[1] - rise[0],
            lasting=lasting,
        )
        # A rollback recalls the old level; without one, a single report is enough.
        self.reset()
        finding.new_baseline = True
        return finding
