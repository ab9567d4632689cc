"""Mistakes between the backward pass and the update: clearing, scaling and rounding."""

from autopilot.engine.detectors.mistakes.base import Measured, Mistake, MistakeDetector, named
from autopilot.engine.registry import register
from autopilot.records import Finding


@register
class StaleGradients(MistakeDetector):
    """In three sampled updates, `backward` added to a gradient left from the update before.

    It misses gradients that are kept apart from the model's, as with master weights.
    """

    name = "stale_gradients"
    MIN_UPDATES = 3

    def causes_damage(self, finding: Finding) -> bool:
        return True

    @classmethod
    def judge(cls, measured: Measured) -> Mistake | None:
        if measured["updates"] < cls.MIN_UPDATES:
            return None
        return Mistake(
            "the gradients are not cleared between updates, so each update also applies all the "
            f"earlier ones: backward keeps adding to the old gradient of {measured['names'][0]}",
            "Call optimizer.zero_grad() once for each update, before its first backward().",
        )


@register
class LostUpdates(MistakeDetector):
    """Updates do not reach the weights.

    Either the gradients were cleared between `backward` and `step` in six updates in a row
    (`cleared`), or nine in ten sampled weights of a half-precision tensor had a gradient and did
    not move in twelve updates near the peak rate (`rounded`).

    It misses rounding under optimizers from outside `torch.optim`, which may round at random.
    """

    name = "lost_updates"
    MIN_CLEARED = 6
    MIN_WEIGHTS = 8  # with a gradient, for a tensor to be judged
    MAX_MOVED = 0.1

    @classmethod
    def judge(cls, measured: Measured) -> Mistake | None:
        if measured["kind"] == "rounded":
            return cls._rounded(measured)
        if measured["updates"] < cls.MIN_CLEARED:
            return None
        return Mistake(
            "the gradients are cleared between backward and the update, so nothing is learned",
            "Call optimizer.zero_grad() before backward() or after optimizer.step(), not between.",
        )

    @classmethod
    def _rounded(cls, measured: Measured) -> Mistake | None:
        stuck = {
            name: (pushed, moved)
            for name, (pushed, moved) in measured["weights"].items()
            if pushed >= cls.MIN_WEIGHTS and moved <= cls.MAX_MOVED * pushed
        }
        if not stuck:
            return None
        pushed, moved = map(sum, zip(*stuck.values(), strict=True))
        return Mistake(
            f"{measured['dtype']} rounds away the updates of {named({'names': stuck})}: {moved} of "
            f"{pushed} sampled weights moved in {measured['updates']} updates at a rate of "
            f"{measured['rate']:.2g}",
            "Keep the weights in float32 and use torch.autocast, or use an optimizer with "
            "stochastic rounding or Kahan summation.",
        )


@register
class ScalerMisuse(MistakeDetector):
    """Mixed precision is set up wrongly.

    The loop clips (`clipped_scaled`) or updates with (`stepped_scaled`) gradients that still carry
    the loss scale, or the optimizer's `eps` is zero in the weights' float16 (`eps_underflow`).

    It misses the first two where `wrap` is not given the scaler.
    """

    name = "scaler_misuse"
    MIN_SCALE = 16.0  # a smaller factor may be meant
    MIN_LIMIT = 1e-3  # of the scale; a clip above it has been multiplied by the scale on purpose
    FLOAT16_ZERO = 2.0**-25  # anything up to this rounds to zero

    def causes_damage(self, finding: Finding) -> bool:
        return bool(finding.evidence["kind"] != "clipped_scaled")

    @classmethod
    def judge(cls, measured: Measured) -> Mistake | None:
        if measured["kind"] == "eps_underflow":
            return cls._eps(measured)
        scale = measured["scale"]
        if scale < cls.MIN_SCALE:
            return None
        if measured["kind"] == "stepped_scaled":
            return Mistake(
                f"optimizer.step() gets gradients that are still {scale:,.0f} times too large",
                "Call scaler.step(optimizer) and scaler.update() in place of optimizer.step().",
            )
        if measured["limit"] >= cls.MIN_LIMIT * scale:
            return None
        return Mistake(
            f"the gradients are clipped while they still carry the loss scale of {scale:,.0f}, so "
            f"the limit is {measured['limit'] / scale:.2g} and not {measured['limit']:g}",
            "Call scaler.unscale_(optimizer) before the clip.",
        )

    @classmethod
    def _eps(cls, measured: Measured) -> Mistake | None:
        if measured["eps"] > cls.FLOAT16_ZERO:
            return None
        return Mistake(
            f"{measured['optimizer']}'s eps of {measured['eps']:g} is zero in the float16 of "
            f"{named(measured)}, so a small gradient makes the update divide by zero",
            "Keep the weights in float32 and use torch.autocast, or set eps to 1e-4.",
        )
