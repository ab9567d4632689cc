"""Preflight's checks of the batch, and of one forward and backward pass on it."""

import math
import re
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from autopilot._torch import private
from autopilot._torch.graph import leaves, operation
from autopilot._torch.tensors import named_tensors
from autopilot.diagnostics.capture import StepCapture
from autopilot.diagnostics.causes.magnitudes import LARGE_INPUT
from autopilot.diagnostics.causes.non_finite import explain_non_finite
from autopilot.diagnostics.layers import join_names
from autopilot.diagnostics.preflight.report import Check, describe, failures
from autopilot.diagnostics.sandbox import LossFn, NeedsOtherRanks, copy_batch, sandbox
from autopilot.diagnostics.tensor_stats import count_non_finite, dtype_name, measure
from autopilot.mistakes.families.loss_misuse import measure_loss_graph
from autopilot.mistakes.loss_terms import classes_of


def check_data(capture: StepCapture, tolerated: bool) -> list[Check]:
    """Checks each tensor. `tolerated` means that the pass was finite, so any NaN is masked."""
    tensors = dict(named_tensors(capture.batch))
    if not tensors:
        return [Check("data", "skipped", "The batch holds no tensors.")]
    found = [c for name, t in tensors.items() for c in _check_tensor(name, t, tolerated)]
    return found[:8] or [Check("data", "ok", f"{_shapes_and_types(tensors)}.")]


def _shapes_and_types(tensors: dict[str, Tensor]) -> str:
    described = []
    for name, tensor in tensors.items():
        shape = "nested" if tensor.is_nested else "x".join(map(str, tensor.shape)) or "scalar"
        described.append(f"{name} is {shape} {dtype_name(tensor)} on {tensor.device}")
    return join_names(described, limit=4)


def _check_tensor(name: str, tensor: Tensor, tolerated: bool) -> Iterator[Check]:
    stats = measure(tensor)
    if count := count_non_finite(tensor):
        message = f"{name} has NaN or infinity in {count} of {stats.count} values."
        fix = "Repair or drop those samples, and check the preprocessing."
        yield Check("data", "warning" if tolerated else "failed", message, fix)
    elif not tensor.numel():
        yield Check("data", "warning", f"{name} is empty.", "Check the collate function.")
    elif not tensor.is_floating_point() or "mask" in name:
        return
    elif stats.peak > LARGE_INPUT:
        message = f"{name} runs from {stats.low:.3g} to {stats.high:.3g}."
        yield Check("data", "warning", message, "Scale it to about zero mean and unit spread.")
    elif stats.low == stats.high and stats.count > 8 and tensor.layout == torch.strided:
        message = f"Every value of {name} is {stats.low:.3g}."
        yield Check("data", "warning", message, "Check that it is loaded and scaled properly.")


def _fix_for(error: Exception, capture: StepCapture, module: nn.Module | None) -> str:
    """Returns advice for a failed forward pass, naming the tensor that its error points to."""
    text = str(error)
    tensors = {name: t for name, t in named_tensors(capture.batch) if not t.is_nested}
    weights = list(capture.parameters.values())
    devices = {weight.device for weight in weights}
    misplaced = [name for name, t in tensors.items() if t.device not in devices]
    if misplaced and weights and re.search("device|Input type", text):
        return f"Move {join_names(misplaced)} to {weights[0].device}, where the model is."
    ranges = {n: measure(t) for n, t in tensors.items() if not t.is_floating_point()}
    if target := re.search(r"Target (-?\d+) is out of bounds", text):
        names = [n for n, s in ranges.items() if s.low <= int(target[1]) <= s.high]
        return (
            f"{join_names(names[-1:]) or 'The target'} holds the class {target[1]}: number the "
            "classes from 0, and give the model one output for each."
        )
    if isinstance(module, nn.Embedding) and isinstance(error, IndexError):
        size = module.num_embeddings
        names = [n for n, s in ranges.items() if s.low < 0 or s.high >= size]
        return (
            f"{join_names(names[:1]) or 'An index'} goes outside the {size} rows of that "
            "embedding: enlarge it, or correct the ids."
        )
    if re.search(r"(?i)\bdtype|scalar type|input type|\b(long|double)\b", text):
        dtypes = {weight.dtype for weight in weights}
        odd = [n for n, t in tensors.items() if t.is_floating_point() and t.dtype not in dtypes]
        if odd and weights:
            return f"Convert {join_names(odd)} to {dtype_name(weights[0])}, like the weights."
        kinds = join_names([f"{name} is {dtype_name(t)}" for name, t in tensors.items()], limit=4)
        return f"{kinds}. Features must be floats; class labels and ids must be int64."
    shapes = _shapes_and_types(tensors)
    return f"Check that the batch is what the code expects{shapes and ': '}{shapes}."


def check_pass(capture: StepCapture, loss_fn: LossFn) -> Iterator[Check]:
    """Runs one pass, and sets `capture.loss` and its gradients if that succeeds."""
    with sandbox(capture.model), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            loss = loss_fn(copy_batch(capture.batch))
        except NeedsOtherRanks:
            raise
        except Exception as error:
            name = _raising_module(error, capture)
            place = "loss_fn" if name is None else capture.label(name)
            fix = _fix_for(error, capture, None if name is None else capture.modules[name])
            yield Check("forward", "failed", f"{place} raised {describe(error)}", fix)
            return
    yield Check("forward", "ok", "The forward pass runs.")
    if unusable := _unusable(loss):
        yield unusable
        return
    misuse = failures("loss", *measure_loss_graph(loss, capture.model))
    problems = misuse[:1] or [*_broadcast_warnings(warned), *_implausible(loss)]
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


def _raising_module(error: Exception, capture: StepCapture) -> str | None:
    """The name of the innermost module whose call the error came out of."""
    names = {id(module): name for name, module in capture.modules.items()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    owners = [
        id(f.f_locals.get("self")) for f in frames if f.f_code.co_name == private.MODULE_CALL_FRAME
    ]
    return next((names[owner] for owner in reversed(owners) if owner in names), None)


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
    classes = classes_of(node)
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
