"""Mistakes in how the loss is computed or kept."""

from autopilot.engine.detectors.mistakes.base import Measured, Mistake, MistakeDetector, named
from autopilot.engine.registry import register

_LOSSES = {"cross_entropy": "softmax", "bce_with_logits": "sigmoid"}


@register
class LossMisuse(MistakeDetector):
    """The loss's autograd graph has a pattern that is known to be wrong.

    A softmax or sigmoid feeds a loss that takes logits (`activated_twice`), `nll_loss` gets no
    log-probabilities (`not_log_probabilities`), N outputs are compared with all N targets
    (`broadcast`), or the loop keeps every loss's graph (`graph_kept`).

    It cannot see the operations inside a compiled graph.
    """

    name = "loss_misuse"
    MIN_KEPT = 16  # updates in a row; fewer may be a logging interval

    @classmethod
    def judge(cls, measured: Measured) -> Mistake | None:
        kind = measured["kind"]
        if kind == "activated_twice":
            first, second = measured["activation"], _LOSSES[measured["loss"]]
            source = f" in {named(measured)}" if measured["names"] else ""
            return Mistake(
                f"the output goes through {first}{source}, and the loss applies {second}"
                + " again" * (first == second),
                f"Give the loss raw logits: remove that {first}.",
            )
        if kind == "not_log_probabilities":
            given = "probabilities" if measured["probabilities"] else "raw scores"
            return Mistake(
                f"nll_loss is given {given}, not log-probabilities",
                "Use cross_entropy on the raw scores, or apply log_softmax to them first.",
            )
        if kind == "broadcast":
            rows = measured["rows"]
            return Mistake(
                f"an output of shape {tuple(measured['shape'])} is broadcast against its target to "
                f"({rows}, {rows}), so every output is compared with every target",
                "Give the output and the target the same shape, with squeeze(-1) on the column.",
            )
        if measured["alive"] < cls.MIN_KEPT:
            return None
        return Mistake(
            f"the loop still holds the autograd graphs of its last {measured['alive']} losses",
            "Add up or store loss.item() or loss.detach(), not the loss itself.",
        )
