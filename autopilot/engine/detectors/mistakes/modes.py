"""Mistakes with `model.train()` and `model.eval()`."""

from autopilot.engine.detectors.mistakes.base import Measured, Mistake, MistakeDetector, named
from autopilot.engine.registry import register

_USE_EVAL = "Call model.eval() before validating, and model.train() afterwards."


@register
class WrongMode(MistakeDetector):
    """Dropout or BatchNorm is in the wrong mode.

    A model that began in training mode is trained in evaluation mode (`left_in_eval`), a frozen
    BatchNorm is back in training mode (`frozen_norm_in_train`), or a validation ran in training
    mode (`validated_in_train`).

    It reports a change, so it misses a model that is in evaluation mode from the first update. A
    deliberate `model.eval()` for the rest of a run is reported.
    """

    name = "wrong_mode"
    MIN_BURST = 4  # times the usual passes, where no validation was reported with them

    @classmethod
    def judge(cls, measured: Measured) -> Mistake | None:
        kind, names = measured["kind"], named(measured)
        since = " since the last validation" if measured.get("after_validation") else ""
        if kind == "left_in_eval":
            return Mistake(
                f"the model is being trained in evaluation mode{since}, which affects {names}",
                "Call model.train() after each validation.",
            )
        if kind == "frozen_norm_in_train":
            return Mistake(
                f"{names} began frozen in evaluation mode, but is back in training mode{since}",
                "model.train() reaches every layer: call eval() on the frozen ones after it.",
            )
        passes = f"{measured['passes']} pass{'es' if measured['passes'] > 1 else ''}"
        if measured["seen_by"] == "hooks":
            if measured["usual"]:  # such as a teacher's, in every update
                return None
            return Mistake(
                f"the validation ran in training mode: {names} was on in {passes}", _USE_EVAL
            )
        if not since and measured["passes"] < cls.MIN_BURST * measured["usual"]:
            return None
        what = "the validation ran in training mode" if since else "the model ran in training mode"
        return Mistake(
            f"{what}: {passes} with no backward moved the statistics of {names}", _USE_EVAL
        )
