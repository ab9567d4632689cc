import math

from pydantic import Field, PositiveFloat, PositiveInt

from autopilot.core.detectors.base import Detector
from autopilot.core.detectors.loss_spike import blame_rate
from autopilot.core.records import Finding, Observation
from autopilot.core.registry import register
from autopilot.core.takeoff import LOOK_STEP

_BASELINE = 10
_WINDOW = 200  # the recent peak covers one to two of these
_GIVES_IN_AFTER = 50
_HABIT_STEPS = 2000
_NEVER_MEANT = 1000.0  # times the peak


@register
class GradientExplosion(Detector):
    """The gradient norm is `ratio` times the largest of the last few hundred, and twice the
    largest ever.

    At `patience` in a row it is `lasting` if the loss rose too. If the loss did not, the larger
    norms are accepted as normal; after 50 they are in any case. So are single ones that come a
    third time within 2,000 steps, as a rare class's or a periodic loss's do, unless they are a
    thousandfold.

    Fooled by: the first two of those, and a change in the loss's weighting; growth too gradual for
    any one step to stand out; a loop that clips before autopilot sees the gradients.
    """

    class Settings(Detector.Settings):
        ratio: float = Field(10.0, gt=1)
        """How many times the recent peak is an explosion."""
        patience: PositiveInt = 3
        """Explosions in a row after which the weights are suspected."""
        above: PositiveFloat | None = None
        """Also report every norm above this (the textbook value is 100)."""

    name = "gradient_explosion"
    evidence = ("peak", "streak", "lasting")
    priority = 10
    settings: Settings

    def reset(self) -> None:
        self.shifts = self.run.trend.shifts
        self.count = self.streak = self.onset = 0
        self.peak = self.earlier_peak = self.record = 0.0
        self.onsets: list[int] = []  # of the last two episodes

    def check(self, seen: Observation) -> Finding | None:
        norm = seen.metrics.get("grad_norm", math.nan)
        if not norm < math.inf:
            return None
        # More parameters, or a loss that has changed, make a new normal.
        if self.shifts != self.run.trend.shifts or (seen.facts and seen.facts.get("unfrozen")):
            self.reset()
        above = self.settings.above
        if norm > self.peak or above:
            peak = max(self.peak, self.earlier_peak)
            usual = self.count < _BASELINE or not peak or norm < 2 * self.record
            sudden = not usual and norm > self.settings.ratio * peak
            if (sudden and not self._gives_in(seen, norm / peak)) or (above and norm > above):
                return self._report(seen, norm, peak)
            if self.streak >= _GIVES_IN_AFTER:  # or the other detectors would start all over
                self.run.trend.accept(seen.metrics.get("loss", math.nan))
            self.peak, self.record = max(self.peak, norm), max(self.record, norm)
        self.streak = 0
        self.count += 1
        if not self.count % _WINDOW:
            self.earlier_peak, self.peak = self.peak, 0.0
        return None

    def _loss_rose(self, seen: Observation) -> bool:
        trend = self.run.trend
        loss = seen.metrics.get("loss")
        if loss is None or not trend.blocks:
            return loss is None or not loss <= trend.start
        block = trend.blocks[-1]
        return not loss <= block.mean + max(3 * block.spread, 0.2 * abs(block.mean))

    def _gives_in(self, seen: Observation, ratio: float) -> bool:
        if not self.streak:
            habit = len(self.onsets) == 2 and seen.step - self.onsets[0] <= _HABIT_STEPS
            return habit and ratio < _NEVER_MEANT
        return self.streak >= _GIVES_IN_AFTER or (
            self.streak >= self.settings.patience - 1 and not self._loss_rose(seen)
        )

    def _report(self, seen: Observation, norm: float, peak: float) -> Finding:
        if not self.streak:
            self.onset = seen.step
            self.onsets = [*self.onsets[-1:], seen.step]
        self.streak += 1
        if self.settings.above and norm > self.settings.above:
            message = f"the gradient norm is {norm:.4g}, above {self.settings.above:g}"
        else:
            message = f"the gradient norm is {norm:.4g}, {norm / peak:.3g} times its recent peak"
        return self.found(
            seen,
            message + (f" ({self.streak} steps in a row)" if self.streak > 1 else ""),
            blame_rate(self) if self.streak > 1 else "Look for an outlier in this batch.",
            onset=self.onset,
            grad_norm=norm,
            peak=peak,
            streak=self.streak,
            lasting=self.streak == self.settings.patience and self._loss_rose(seen),
        )


@register
class GradientVanishing(Detector):
    """A block's median gradient norm fell to `ratio` of the highest block's, while less than half
    of the starting loss has been learned away. Reported once for each fall.

    Fooled by: early layers whose gradients vanish while the last layer's do not, since it sees
    only the total. `preflight` and `diagnose` look at each layer.
    """

    class Settings(Detector.Settings):
        ratio: float = Field(1e-4, gt=0, lt=1)
        """The share of the highest norm that counts as vanished."""
        below: PositiveFloat | None = None
        """Also report every median below this (the textbook value is 1e-7)."""

    name = "gradient_vanishing"
    sees = ("block",)
    evidence = ("peak",)
    wants_progress = True
    settings: Settings

    def reset(self) -> None:
        self.peak = 0.0
        self.told = False

    def check(self, seen: Observation) -> Finding | None:
        trend = self.run.trend
        block = trend.blocks[-1]
        norm = block.grad_norm
        self.peak = max(self.peak, norm)
        unconverged = trend.start - block.loss < 0.5 * abs(trend.start)
        vanished = norm < (self.settings.below or 0.0) or (
            unconverged and norm <= self.settings.ratio * self.peak
        )
        told, self.told = self.told, vanished
        if told or not vanished:
            return None
        return self.found(
            seen,
            f"the gradient norm is {norm:.3g}, from a peak of {self.peak:.3g}",
            "Exactly zero: look for a detached graph, dead ReLUs or an underflow."
            if norm == 0
            else "Look for saturated activations; add normalisation or residual connections.",
            onset=block.first_step,
            grad_norm=norm,
            peak=self.peak,
        )


@register
class DeadNeurons(Detector):
    """In some layer, `share` of the units did not fire once over a few sampled steps.

    A run whose first updates blew the loss up is also sampled after 40 steps. It is `overdriven`
    if a whole layer is dead by then, or 90% of one while the loss has not halved.

    Fooled by: activations called as functions rather than modules, and compiled models, neither
    of which can be sampled; layers that are sparse by design.
    """

    class Settings(Detector.Settings):
        share: float = Field(0.8, gt=0, le=1)
        """The share of a layer's units that must be dead."""
        every_steps: PositiveInt = 500
        """How often activations are sampled."""

    name = "dead_neurons"
    sees = ("sample",)
    evidence = ("share", "layer", "overdriven")
    wants_progress = True
    settings: Settings

    def reset(self) -> None:
        self.told = False

    def check(self, seen: Observation) -> Finding | None:
        share = seen.metrics.get("dead_fraction")
        if share is None:
            return None
        told, self.told = self.told, share >= self.settings.share
        if told or not self.told:
            return None
        overdriven = self._overdriven(share)
        layer = seen.facts.get("dead_layer", "a layer")
        return self.found(
            seen,
            f"{share:.0%} of the units in {layer} never fire",
            "Units die when a large update pushes them below zero: lower the rate, or warm up.",
            onset=1 if overdriven else None,
            overdriven=overdriven,
            share=share,
            layer=layer,
        )

    def _overdriven(self, share: float) -> bool:
        trend = self.run.trend
        if not (trend.blocks and trend.kept <= 2 * LOOK_STEP and trend.takeoff.blew_up()):
            return False
        # A wide layer can lose most of its units and still learn well.
        return share == 1 or (share >= 0.9 and trend.blocks[-1].loss > trend.takeoff.first / 2)
