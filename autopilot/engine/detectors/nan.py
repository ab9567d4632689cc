"""Detectors of values that are not finite, and of a loss scale that has collapsed under them."""

import math

from pydantic import Field, PositiveFloat, PositiveInt

from autopilot.engine.detectors.base import Detector
from autopilot.engine.registry import register
from autopilot.records import Finding, Observation, Suspicion

_BLIND_OVERFLOW_STEPS = 25  # a default scaler has fallen to `overflow_floor` by then
# A run waits for good data for as long as it has trained, so it survives any one bad pass over
# its data but the first. This covers the first, such as a PPO rollout of some hundred updates.
_LEAST_WAIT = 1000
FINITE_PROBES = 5  # in a row; where only most batches are bad, one may be finite by chance
_BLOWN_UP = 10  # times the loss at the start


@register
class Nan(Detector):
    """Reports a loss, a gradient or a part of the model's state that is NaN or infinite.

    A loss that is not finite while the gradients are, as the mean over an empty batch, harms
    nothing and is not reported. Nor is a GradScaler's routine overflow, until the loss scale has
    fallen below `overflow_floor`.

    The evidence `damaged` and `lasting` are true when the weights, the optimizer or a `state`
    object are affected. Otherwise the weights are [tested](judgement.md) after `patience` bad steps
    in a row. The finding is then `lasting` if they have moved unusually far, or if an older
    snapshot has a finite loss on the same batches.

    Once 40 more updates have been skipped than made, a few updates' passes run on the oldest
    snapshot. `data_at_fault` is true if they were not finite either. If five in a row were, the
    finding is `lasting`, and `weights_at_fault` is true.
    `outlasted` is true once the streak is longer than the run before it, and than 1,000 steps.
    `blown_up` is given if the state is finite, and the last finite loss was ten times the first.

    In a recorded history it misses a NaN that the trainer logged as something else. If the history
    has no loss scale, a few non-finite gradient norms are taken for routine overflows.
    """

    class Settings(Detector.Settings):
        patience: PositiveInt = 5
        """Bad steps in a row after which the weights are tested although they are finite."""
        overflow_floor: PositiveFloat = 1e-3
        """The loss scale below which an overflow counts as a fault."""

    name = "nan"
    sees = ("step", "eval")
    evidence = (
        "what",
        "damaged",
        "streak",
        "data_at_fault",
        "weights_at_fault",
        "outlasted",
        "blown_up",
        "lasting",
        "unprovoked",
        "overdriven",
        "lr_rise",
        "moved",
    )
    fatal = True
    blocks_update = True
    rewinds = False
    priority = 0
    settings: Settings

    def reset(self) -> None:
        self.streak = 0
        self.onset = 0
        self.snapshot_finite: bool | None = None  # on a batch of this streak; None if not tried
        self.finite_probes = 0
        self.overflows = 0
        self.overflowing_since = 0

    def check(self, seen: Observation) -> Finding | None:
        get = seen.metrics.get
        if seen.kind == "eval":
            # With intact weights, a NaN here is the validation code's and no cure applies.
            hit = seen.facts.get("damaged", not math.isfinite(get("val_loss", 0.0)))
            return self._report(seen, "validation loss", 1) if hit else None
        what = None
        norm = get("grad_norm")  # a recorded history may have none
        if norm is not None and math.isfinite(norm):
            self.overflows = 0
        elif not math.isfinite(get("loss", 0.0)):
            what = "loss"
        elif norm is not None and not self._routine_overflow(seen):
            what = "gradient"
        if what is None and seen.facts and (seen.facts.get("damaged") or "buffer" in seen.facts):
            what = "state"
        if what is None:
            self.streak = 0
            return None
        if not self.streak:
            self.onset, self.snapshot_finite = seen.step, None
        self.streak += 1
        finding = self._report(seen, what, self.streak)
        if "snapshot_finite" in seen.facts:
            self.snapshot_finite = seen.facts["snapshot_finite"]
            self.finite_probes = self.finite_probes + 1 if self.snapshot_finite else 0
        elif self.snapshot_finite and self.finite_probes >= FINITE_PROBES:
            self.finite_probes = 0
            self._blame_weights(finding)
        return finding

    def _blame_weights(self, finding: Finding) -> None:
        finding.message = "most updates are not finite, though they are finite on older weights"
        finding.advice = ["Look for activations that have grown too large for their type."]
        finding.evidence.update(weights_at_fault=True, lasting=True)
        finding.lasting, finding.onset = True, 1  # only the oldest snapshot is known to be good

    def _routine_overflow(self, seen: Observation) -> bool:
        if not seen.facts.get("overflow"):
            return False
        if "loss_scale" in seen.metrics:
            return seen.metrics["loss_scale"] >= self.settings.overflow_floor
        if not self.overflows:
            self.overflowing_since = seen.step
        self.overflows += 1
        return self.overflows < 3 or seen.step - self.overflowing_since < _BLIND_OVERFLOW_STEPS

    def _blown_up(self) -> bool:
        losses = self.run.loss_stats
        start = losses.opening if losses.opening > losses.start else losses.start
        return not losses.signed and losses.latest > _BLOWN_UP * start

    def _report(self, seen: Observation, what: str, streak: int) -> Finding:
        damaged = seen.facts.get("damaged")
        data_at_fault = streak > 1 and self.snapshot_finite is False and not damaged
        if seen.facts.get("replicas_differ"):
            message = f"{damaged} no longer equals the others"
        elif what == "state":
            message = f"{damaged or seen.facts['buffer']} is not finite"
        else:
            message = f"the {what} is not finite"
            if streak > 1:
                message += f" for the {_ordinal(streak)} time in a row"
            if damaged:
                message += f", and neither is {damaged}"
            elif "damaged" in seen.facts:
                message += "; the weights are intact"
        if damaged:
            advice = "The state was already ruined: lower the rate, clip or warm up longer."
        elif seen.kind == "eval":
            advice = "Look for NaN in the validation data, or a mean over no samples."
        elif data_at_fault:
            advice = "Older weights fail on this data too: look for NaN in the inputs or targets."
        elif streak > 1:
            advice = "Look for a stretch of bad data, or for activations too large for their type."
        elif what == "gradient":
            advice = "Look for sqrt, norm, pow or a masked division at zero in the backward pass."
        else:
            advice = "Look in this batch for NaN, a fully masked target, or a log or division at 0."
        facts = {"what": what, "damaged": False, "streak": streak}
        suspicion = Suspicion(self.name, self.onset, message=message, evidence=facts)
        return self._finding(
            seen,
            message,
            advice,
            evidence={
                "what": what,
                "damaged": bool(damaged),
                "streak": streak,
                "data_at_fault": data_at_fault,
                "weights_at_fault": False,
                "outlasted": streak > max(self.onset, _LEAST_WAIT) and not damaged,
                **({"blown_up": True} if not damaged and self._blown_up() else {}),
                "overdriven": False,
                "lasting": bool(damaged),
                **{key: seen.metrics[key] for key in ("loss", "grad_norm") if key in seen.metrics},
            },
            onset=self.onset if streak > 1 else None,
            lasting=bool(damaged),
            suspicion=suspicion if streak == self.settings.patience and not damaged else None,
        )


def _ordinal(number: int) -> str:
    suffix = "th" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10)
    return f"{number}{suffix or 'th'}"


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
