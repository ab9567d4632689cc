"""Preflight's checks of one forward and backward pass."""

import math
import warnings
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

from torch import Tensor, nn

from autopilot._torch import private
from autopilot._torch.forward_hooks import ForwardHooks
from autopilot._torch.graph import leaves, operation
from autopilot.diagnostics.non_finite import explain_non_finite
from autopilot.diagnostics.preflight_checks.data import fix_for
from autopilot.diagnostics.preflight_checks.mistakes import failures
from autopilot.diagnostics.preflight_checks.report import Check
from autopilot.diagnostics.sandbox import LossFn, NeedsOtherRanks, copy_batch, sandbox
from autopilot.diagnostics.step_capture import StepCapture
from autopilot.mistakes.families.loss_misuse import measure_loss_graph
from autopilot.redact import redact


def check_pass(capture: StepCapture, loss_fn: LossFn) -> Iterator[Check]:
    """Runs one pass, and sets `capture.loss` and its gradients if that succeeds."""
    raised: list[str] = []
    with (
        sandbox(capture.model),
        closing(_ExceptionPath(capture, raised)),
        warnings.catch_warnings(record=True) as warned,
    ):
        warnings.simplefilter("always")
        try:
            loss = loss_fn(copy_batch(capture.batch))
        except NeedsOtherRanks:
            raise
        except Exception as error:
            place = capture.label(raised[0]) if raised else "loss_fn"
            fix = fix_for(error, capture, capture.modules[raised[0]] if raised else None)
            yield Check("forward", "failed", f"{place} raised {describe(error)}", fix)
            return
    yield Check("forward", "ok", "The forward pass runs.")
    if unusable := _unusable(loss):
        yield unusable
        return
    misuse = failures("loss", measure_loss_graph(loss, capture.model))
    problems = list(misuse)[:1] or [*_broadcast_warnings(warned), *_implausible(loss)]
    capture.leaf_ids = set(map(id, leaves(loss)))
    del loss
    try:
        capture.rerun(loss_fn)
    except NeedsOtherRanks:
        raise
    except Exception as error:
        fix = "Look for an in-place change to a tensor, or one kept from an earlier pass."
        yield Check("gradients", "failed", f"The backward pass raised {describe(error)}", fix)
        return
    finite_loss = capture.loss is not None and math.isfinite(capture.loss)
    if finite_loss:
        yield from problems or [Check("loss", "ok", f"The loss is {capture.loss:.4g}.")]
    if not is_finite(capture):
        cause = explain_non_finite(capture)
        name, lead = ("gradients", "") if finite_loss else ("loss", f"The loss is {capture.loss}. ")
        yield Check(name, "failed", lead + cause.summary, " ".join(cause.advice))


def is_finite(capture: StepCapture) -> bool:
    if capture.loss is None or not math.isfinite(capture.loss):
        return False
    return not any(stats.non_finite for stats in capture.rerun_gradients.values())


def describe(error: Exception) -> str:
    return redact(f"{type(error).__name__}: {error}").split("\n")[0][:300].rstrip(".") + "."


class _ExceptionPath(ForwardHooks):
    """Lists the modules that an exception passes through, innermost first."""

    def __init__(self, capture: StepCapture, raised: list[str]) -> None:
        super().__init__()
        self._raised = raised
        for name, module in capture.modules.items():
            self.after(module, partial(self._left, name))

    def _left(self, name: str, output: Any) -> None:
        if output is None:
            self._raised.append(name)
        else:
            self._raised.clear()


def _unusable(loss: Any) -> Check | None:
    if not isinstance(loss, Tensor):
        message = f"loss_fn returned a {type(loss).__name__}, not a tensor."
        return Check("loss", "failed", message, "Return the loss tensor itself, without .item().")
    if loss.numel() != 1:
        message = f"The loss has shape {tuple(loss.shape)}, not a single value."
        return Check("loss", "failed", message, "Return its mean.")
    if not loss.requires_grad:
        fix = "Look for detach(), no_grad(), argmax, a new tensor, or a wholly frozen model."
        return Check("loss", "failed", "The loss is not connected to any trainable weight.", fix)
    return None


def _broadcast_warnings(warned: list[warnings.WarningMessage]) -> Iterator[Check]:
    """Fails on torch's warning of a broadcast target, which the graph alone may not show."""
    for text in (str(warning.message) for warning in warned):
        if text.startswith("Using a target size"):
            message = f"{text.partition('. ')[0]}, so one is broadcast against the other."
            yield Check("loss", "failed", message, "Give the output and target the same shape.")
            return


def _implausible(loss: Tensor) -> Iterator[Check]:
    node: Any = loss.grad_fn
    if not operation(node).startswith("NllLoss"):
        return
    scores = private.saved_input(node).detach()
    classes = scores.shape[1 if scores.ndim > 1 else 0]
    value, chance = float(loss.detach()), math.log(classes)
    if float(scores.max()) > 1e-3:  # log(p + epsilon) can be just above 0
        message = f"The loss is {value:.4g}: nll_loss is given scores, not log-probabilities."
        yield Check("loss", "failed", message, "Use cross_entropy, or apply log_softmax first.")
    elif classes == 1:
        message = "Cross-entropy over a single class is always 0."
        yield Check("loss", "failed", message, "Use binary_cross_entropy_with_logits.")
    elif value > 3 * chance:
        message = f"The loss is {value:.4g}; guessing among {classes} classes gives {chance:.3g}."
        fix = "Return a mean, not a sum; scale the inputs, or start the last layer smaller."
        yield Check("loss", "warning", message, fix)


def check_mode(model: nn.Module) -> Iterator[Check]:
    if not model.training:
        message = "The model is in evaluation mode; it was checked in training mode."
        yield Check("forward", "warning", message, "Call model.train() before the loop.")
