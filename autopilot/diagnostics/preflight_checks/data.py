"""Preflight's checks of the tensors in the batch."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from autopilot._torch.tensors import named_tensors
from autopilot.diagnostics.magnitudes import LARGE_INPUT
from autopilot.diagnostics.preflight_checks.report import Check
from autopilot.diagnostics.step_capture import StepCapture, join_names
from autopilot.diagnostics.tensor_stats import count_non_finite, dtype_name, measure


def check_data(capture: StepCapture, tolerated: bool) -> list[Check]:
    """Checks each tensor. `tolerated` means that the pass was finite, so any NaN is masked."""
    tensors = dict(named_tensors(capture.batch))
    if not tensors:
        return [Check("data", "skipped", "The batch holds no tensors.")]
    found = [c for name, t in tensors.items() for c in _check_tensor(name, t, tolerated)]
    described = join_names([f"{name} is {_describe(t)}" for name, t in tensors.items()], limit=4)
    return found[:8] or [Check("data", "ok", f"{described}.")]


def _describe(tensor: Tensor) -> str:
    shape = "nested" if tensor.is_nested else "x".join(map(str, tensor.shape)) or "scalar"
    return f"{shape} {dtype_name(tensor)} on {tensor.device}"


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


def fix_for(error: Exception, capture: StepCapture, module: nn.Module | None) -> str:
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
    shapes = join_names([f"{name} is {_describe(t)}" for name, t in tensors.items()], limit=4)
    return f"Check that the batch is what the code expects{shapes and ': '}{shapes}."
