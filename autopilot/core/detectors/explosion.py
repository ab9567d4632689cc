"""The detector of a gradient far larger than any before it."""

import math
from dataclasses import replace

from pydantic import Field, PositiveFloat, PositiveInt

from autopilot.core.change_detector import ChangeDetector
from autopilot.core.detectors.base import TESTED_EVIDENCE, Detector
from autopilot.core.detectors.loss_spike import LEAST_SHARE
from autopilot.core.loss_stats import WINDOW
from autopilot.core.records import Finding, Observation, Suspicion
from autopilot.core.registry import register

_BASELINE = 3  # norms before anything is judged
_ABSURD = 100.0  # times the peak: one such update would ruin SGD's weights or Adam's second moment
_NEVER_MEANT = 1000.0


@register
class GradientExplosion(Detector):
    """Reports a gradient norm that is over `ratio` times the largest so far.

    The report comes at once, and the weights are then [tested](judgement.md) for `patience` steps.
    In a run that reports no loss, any clear rise in the norm starts such a test.

    The evidence `absurd` is true at a hundred times the largest norm. It is also true when the
    batch raises BatchNorm's running variance a hundredfold, since BatchNorm hides an outlier from
    the gradients. After `patience` absurd steps in a row, the finding is `lasting` if the weights
    have moved unusually far.

    Larger norms come to count as normal after 20 in a row. So do norms that keep returning, as a
    rare class's do, if they are under a thousand times the largest.
    """

    class Settings(Detector.Settings):
        ratio: float = Field(10.0, gt=1)
        """How many times the largest norm so far is an explosion."""
        patience: PositiveInt = 4
        """Steps for which a rise is tested."""
        above: PositiveFloat | None = None
        """Also report every norm above this (the textbook value is 100)."""

    name = "gradient_explosion"
    evidence = ("peak", "streak", "absurd", *TESTED_EVIDENCE)
    priority = 10
    settings: Settings

    def reset(self) -> None:
        self.count = self.streak = 0
        self.peak = 0.0
        self.move_baseline()

    def move_baseline(self) -> None:
        self.change = ChangeDetector(warm_up=_BASELINE)

    def check(self, seen: Observation) -> Finding | Suspicion | None:
        norm, facts = seen.metrics.get("grad_norm", math.nan), seen.facts
        if not 0 <= norm < math.inf:
            return None
        if facts and facts.get("unfrozen"):  # more parameters make a new normal
            self.reset()
        self.count += 1
        # The loss is the better trigger, so the norm's own is for runs that report none.
        blind = not self.run.loss_stats.count and "loss" not in seen.metrics
        risen = blind and self.change.add(seen.step, math.log(norm or 1e-30), math.log(2))
        if norm <= self.peak and not (facts or risen or self.settings.above):
            self.streak = 0
            return None
        times = norm / self.peak if self.peak and self.count > _BASELINE else 0.0
        absurd = times > _ABSURD or "variance_leap" in facts
        message = self._describe(seen, norm, times) if self.streak < WINDOW else None
        self.streak = self.streak + 1 if message else 0
        peak = self.peak
        if not (message and absurd):
            self.peak = max(peak, norm)
        elif self.streak == 1 and _ABSURD < times < _NEVER_MEANT:
            self.peak *= 2  # one that keeps coming, as a rare class's does, becomes normal
        if not message and not risen:
            return None
        evidence = {"grad_norm": norm, "peak": peak, "streak": self.streak, "absurd": absurd}
        suspicion = self._suspicion(self.change.onset if risen else seen.step, norm)
        if absurd and self.streak == self.settings.patience:
            suspicion = replace(
                suspicion,
                onset=seen.step - self.streak + 1,
                kind="absurd",
                patience=1,
                message=message or "",
            )
        self.change.score = 0.0
        if not message:
            return suspicion
        return self._finding(
            seen,
            message,
            "Look for an outlier in this batch.",
            evidence=evidence | {"lasting": False},
            lasting=False,
            suspicion=suspicion,
        )

    def _describe(self, seen: Observation, norm: float, times: float) -> str | None:
        above = self.settings.above
        if above and norm > above:
            return f"the gradient norm is {norm:.4g}, above {above:g}"
        if leap := seen.facts.get("variance_leap"):
            return f"this batch raised BatchNorm's running variance {leap:,.0f}-fold"
        if times > self.settings.ratio:
            return f"the gradient norm is {norm:.4g}, {times:,.0f} times the largest so far"
        return None

    def _suspicion(self, onset: int, norm: float) -> Suspicion:
        stats = self.run.loss_stats
        level = stats.level if stats.windows else stats.start
        return Suspicion(
            self.name,
            onset,
            level=level,
            least=stats.share_of_progress(level, LEAST_SHARE),
            serious=stats.share_of_progress(level, 0.25),
            patience=self.settings.patience,
            long_steps=WINDOW,
            message=f"the gradient norm rose to {norm:.4g}",
            evidence={"grad_norm": norm},
        )
