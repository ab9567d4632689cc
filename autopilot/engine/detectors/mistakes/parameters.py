"""Mistakes that leave some of a model's parameters untrained."""

from autopilot.engine.detectors.mistakes.base import Measured, Mistake, MistakeDetector, named
from autopilot.engine.registry import register


@register
class UntrainedParameters(MistakeDetector):
    """Parameters that take part in the loss did not change in ten updates.

    They are in no optimizer (`left_out`), in a plain list or dict (`unregistered`), or behind a
    `detach` inside the model (`detached`).

    An optimizer that holds under half of the trainable weights is taken to be a choice, as in a
    linear probe. A smaller part that is frozen only by being left out is reported.
    """

    name = "untrained_parameters"
    CHOSEN_SHARE = 0.5

    @classmethod
    def judge(cls, measured: Measured) -> Mistake | None:
        names = named(measured)
        if measured["kind"] == "detached":
            return Mistake(
                f"no gradient reaches {names}: the output is detached before it is used",
                "Remove the detach() or .data, or set requires_grad to False if they are to stay.",
            )
        message = f"no optimizer holds {names}, though the loss depends on them"
        if measured["kind"] == "unregistered":
            return Mistake(
                f"{message}: a plain list or dict hides them from model.parameters()",
                "Keep the layers in an nn.ModuleList or nn.ModuleDict.",
            )
        if measured["orphans"]:
            return Mistake(
                f"{message}; the optimizer has {measured['orphans']} that are not in the model",
                "Build the optimizer after replacing the layer.",
            )
        if measured["unfrozen"]:
            return Mistake(
                f"{message}: they were unfrozen after the optimizer was built",
                "Add them with optimizer.add_param_group() when they are unfrozen.",
            )
        if measured["share"] >= cls.CHOSEN_SHARE:
            return None
        return Mistake(
            message,
            "Give them to the optimizer, or set requires_grad to False if they are to stay.",
        )
