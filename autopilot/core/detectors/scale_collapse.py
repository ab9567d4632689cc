"""The detector of a GradScaler whose loss scale has fallen too far."""

from pydantic import Field, PositiveFloat

from autopilot.core.detectors.base import Detector
from autopilot.core.records import Finding, Observation
from autopilot.core.registry import register

_SETTLED = 10  # steps without an overflow that show a scale to work
_STRETCH = 200


@register
class ScaleCollapse(Detector):
    """Reports a GradScaler whose loss scale has fallen too far, once the overflows have ended.

    The scale must be below `floor`, or have fallen `ratio`-fold within 200 steps from a scale that
    worked. Left alone, it would take thousands of steps to grow back, and small gradients would
    underflow to zero meanwhile.

    It gives a false alarm if the gradients really have grown that much. The scale then falls again
    after a reset.
    """

    class Settings(Detector.Settings):
        ratio: float = Field(1000.0, gt=1)
        """The fall that counts as a collapse."""
        floor: PositiveFloat = 0.01
        """A scale below this has collapsed, however it got there."""

    name = "scale_collapse"
    evidence = ("working_scale",)
    rewinds = False
    priority = 40
    settings: Settings

    def reset(self) -> None:
        self.clean = self.working_step = 0
        self.working = 0.0
        self.told = False

    def check(self, seen: Observation) -> Finding | None:
        scale = seen.metrics.get("loss_scale")
        if scale is None:
            return None
        if seen.facts.get("overflow"):
            self.clean = 0
            return None
        self.clean += 1
        collapsed = scale < self.settings.floor or scale * self.settings.ratio <= self.working
        told, self.told = self.told, collapsed
        stale = seen.step - self.working_step > _STRETCH
        if not collapsed and self.clean >= _SETTLED and (scale >= self.working or stale):
            self.working, self.working_step = scale, seen.step
        if told or not collapsed:
            return None
        return self.found(
            seen,
            f"the loss scale has fallen to {scale:.3g}"
            + (f" from {self.working:g}" if self.working else ""),
            "Something overflows in float16: use bfloat16, or keep that layer in float32.",
            loss_scale=scale,
            working_scale=self.working,
        )
