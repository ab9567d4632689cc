import math

from pydantic import Field, PositiveFloat, PositiveInt

from autopilot.core.detectors.base import Detector
from autopilot.core.detectors.loss_spike import blame_rate
from autopilot.core.records import Finding, Observation
from autopilot.core.registry import register

_BASELINE = 10
_LEAST_BASELINE = 3
_WINDOW = 200  # the recent peak covers one to two of these
_GAP = 3  # steps that may lie between the explosions of one streak
_GIVES_IN_AFTER = 50
_HABIT_STEPS = 2000
_NEVER_MEANT = 1000.0  # times the peak
_RUNAWAY_STEPS = 20
_AFTER_LEAP_STEPS = 10


@register
class GradientExplosion(Detector):
    """The gradient norm is `ratio` times the largest of the last few hundred, and four times the
    largest ever. In the first ten steps it must be `ratio` squared times, and just after a leap in
    the rate three times is enough. Where no loss is reported, a thousandfold growth over 20 to 40
    steps counts too. So does a batch that raises BatchNorm's running variance a hundredfold, since
    BatchNorm hides an outlier from the gradients.

    At `patience` in close succession, or at once after a leap, it is `lasting` if the loss rose
    too. If the loss did not, the larger norms are accepted as normal; after 50 they are in any
    case. So are single ones that come a third time within 2,000 steps, as a rare class's or a
    periodic loss's do, unless they are a thousandfold.

    Fooled by: the first two of those, and a change in the loss's weighting; a loop that clips
    before autopilot sees the gradients.
    """

    class Settings(Detector.Settings):
        ratio: float = Field(10.0, gt=1)
        """How many times the recent peak is an explosion."""
        patience: PositiveInt = 3
        """Explosions in close succession after which the weights are suspected."""
        above: PositiveFloat | None = None
        """Also report every norm above this (the textbook value is 100)."""

    name = "gradient_explosion"
    evidence = ("peak", "streak", "lasting")
    priority = 10
    settings: Settings

    def reset(self) -> None:
        self.shifts = self.run.loss_stats.shifts
        self.count = self.streak = self.onset = self.latest = 0
        self.peak = self.earlier_peak = self.record = 0.0
        self.onsets: list[int] = []  # of the last two episodes
        self.marks: list[list[float]] = []  # the step and the record, at the last two checks

    def check(self, seen: Observation) -> Finding | None:
        norm = seen.metrics.get("grad_norm", math.nan)
        if not norm < math.inf:
            return None
        facts = seen.facts
        # More parameters, or a loss that has changed, make a new normal.
        if self.shifts != self.run.loss_stats.shifts or (facts and facts.get("unfrozen")):
            self.reset()
        if self.streak and seen.step - self.latest > _GAP + 1:
            self.streak = 0
        if norm > self.peak or self.settings.above or (facts and "variance_leap" in facts):
            if finding := self._judge(seen, norm):
                return finding
            self.peak, self.record = max(self.peak, norm), max(self.record, norm)
        self.count += 1
        if not self.count % _RUNAWAY_STEPS or self.count == _LEAST_BASELINE:
            self.marks = [*self.marks[-1:], [seen.step, self.record]]
            if not self.count % _WINDOW:
                self.earlier_peak, self.peak = self.peak, 0.0
        return None

    def _judge(self, seen: Observation, norm: float) -> Finding | None:
        peak, above = max(self.peak, self.earlier_peak), self.settings.above
        if above and norm > above:
            return self._report(seen, peak, f"the gradient norm is {norm:.4g}, above {above:g}")
        if not peak or self.count < _LEAST_BASELINE:
            return None
        times = norm / peak
        message = f"the gradient norm is {norm:.4g}, {times:.3g} times its recent peak"
        if self._just_leapt(seen) and times > 3 and self._loss_rose(seen):
            return self._report(seen, peak, message, at_once=True)
        if times < self.settings.ratio and (finding := self._runaway(seen, norm)):
            return finding
        if leap := seen.facts.get("variance_leap"):
            times = math.inf  # never a habit to accept, since each one spoils evaluation anew
            message = f"this batch raised BatchNorm's running variance {leap:.3g}-fold"
        elif not self._stands_out(norm, times):
            return None
        if not self._gives_in(seen, times):
            return self._report(seen, peak, message)
        if self.streak >= _GIVES_IN_AFTER:  # or the other detectors would start all over
            self.run.loss_stats.accept(seen.metrics.get("loss", math.nan))
        return None

    def _runaway(self, seen: Observation, norm: float) -> Finding | None:
        """The peak keeps up with steady growth. Where there is a loss, that diverges sooner."""
        step, before = self.marks[0]
        if self.run.loss_stats.count or self.streak or not norm > _NEVER_MEANT * before > 0:
            return None
        self.marks = [[seen.step, norm]]
        message = f"the gradient norm has grown from {before:.4g} to {norm:.4g} since step {step}"
        finding = self._report(seen, before, message, at_once=True)
        finding.onset = int(step) + 1
        return finding

    def _stands_out(self, norm: float, times: float) -> bool:
        ratio = self.settings.ratio
        if self.count < _BASELINE:  # after large first updates, it is for `divergence` to judge
            return times > ratio * ratio and self.run.loss_stats.startup.gentle
        return times > ratio and norm >= 4 * self.record

    def _just_leapt(self, seen: Observation) -> bool:
        since = seen.step - self.run.lr.jump_step
        return 0 < since <= _AFTER_LEAP_STEPS and self.run.leniency < 1

    def _loss_rose(self, seen: Observation) -> bool:
        loss_stats = self.run.loss_stats
        loss = seen.metrics.get("loss")
        if loss is None or not loss_stats.windows:
            return loss is None or not loss <= loss_stats.start
        block = loss_stats.windows[-1]
        return not loss <= block.mean + max(3 * block.spread, 0.2 * abs(block.mean))

    def _gives_in(self, seen: Observation, times: float) -> bool:
        if not self.streak:
            habit = len(self.onsets) == 2 and seen.step - self.onsets[0] <= _HABIT_STEPS
            return habit and times < _NEVER_MEANT
        return self.streak >= _GIVES_IN_AFTER or (
            self.streak >= self.settings.patience - 1 and not self._loss_rose(seen)
        )

    def _report(
        self, seen: Observation, peak: float, message: str, at_once: bool = False
    ) -> Finding:
        if not self.streak:
            self.onset = seen.step
            self.onsets = [*self.onsets[-1:], seen.step]
        self.streak += 1
        self.latest = seen.step
        lasting = at_once or self.streak == self.settings.patience
        if self.streak > 1:
            unbroken = seen.step - self.onset < self.streak
            message += f" ({self.streak} steps {'in a row' if unbroken else 'close together'})"
        return self._finding(
            (seen),
            (message),
            (
                blame_rate(self, self.run.loss_stats.unprovoked)
                if self.streak > 1 or at_once
                else "Look for an outlier in this batch."
            ),
            evidence={
                "grad_norm": seen.metrics["grad_norm"],
                "peak": peak,
                "streak": self.streak,
                "lasting": lasting and self._loss_rose(seen),
            },
            onset=self.onset,
            lasting=lasting and self._loss_rose(seen),
        )
