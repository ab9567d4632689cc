"""Detectors of gradients that vanish and of units that never fire."""

from pydantic import Field, PositiveFloat, PositiveInt

from autopilot.engine.detectors.base import Detector
from autopilot.engine.registry import register
from autopilot.records import Finding, Observation


@register
class GradientVanishing(Detector):
    """Reports gradients that have vanished before the run has converged.

    The median gradient norm of a window must have fallen to `ratio` of the highest such median,
    while the loss is still above half of its starting value. Each fall is reported once.

    It sees only the total norm, so it misses early layers whose gradients vanish while the last
    layer's do not. `preflight` and the `diagnose` action look at each layer.
    """

    class Settings(Detector.Settings):
        ratio: float = Field(1e-4, gt=0, lt=1)
        """The share of the highest norm that counts as vanished."""
        below: PositiveFloat | None = None
        """Also report every median below this (the textbook value is 1e-7)."""

    name = "gradient_vanishing"
    sees = ("window",)
    evidence = ("peak",)
    wants_progress = True
    settings: Settings

    def reset(self) -> None:
        self.peak = 0.0
        self.told = False

    def check(self, seen: Observation) -> Finding | None:
        loss_stats = self.run.loss_stats
        window = loss_stats.windows[-1]
        norm = window.grad_norm
        self.peak = max(self.peak, norm)
        unconverged = loss_stats.start - window.loss < 0.5 * abs(loss_stats.start)
        vanished = norm < (self.settings.below or 0.0) or (
            unconverged and norm <= self.settings.ratio * self.peak
        )
        told, self.told = self.told, vanished
        if told or not vanished:
            return None
        return self._finding(
            seen,
            f"the gradient norm is {norm:.3g}, from a peak of {self.peak:.3g}",
            "Exactly zero: look for a detached graph, dead ReLUs or an underflow."
            if norm == 0
            else "Look for saturated activations; add normalisation or residual connections.",
            evidence={"grad_norm": norm, "peak": self.peak},
            onset=window.first_step,
        )


@register
class DeadNeurons(Detector):
    """Reports a layer in which `share` of the units never fired during a few sampled steps.

    It cannot sample a compiled model, or an activation that is called as a function and not as a
    module. It also reports layers that are sparse by design.
    """

    class Settings(Detector.Settings):
        share: float = Field(0.8, gt=0, le=1)
        """The share of a layer's units that must be dead."""
        every_steps: PositiveInt = 500
        """How often activations are sampled."""

    name = "dead_neurons"
    sees = ("sample",)
    evidence = ("share", "layer")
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
        layer = seen.facts.get("dead_layer", "a layer")
        return self.found(
            seen,
            f"{share:.0%} of the units in {layer} never fire",
            "Units die when a large update pushes them below zero: lower the rate, or warm up.",
            share=share,
            layer=layer,
        )
