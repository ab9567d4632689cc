"""Preflight's checks of the optimizer's parameters, weight decay and clipping."""

import math
from collections import Counter
from collections.abc import Iterator

import torch
from torch.optim import Optimizer

from autopilot.diagnostics.clone import parameters_of
from autopilot.diagnostics.module_names import layer_of
from autopilot.diagnostics.preflight_checks.mistakes import failures
from autopilot.diagnostics.preflight_checks.report import Check
from autopilot.diagnostics.step_capture import StepCapture, join_names
from autopilot.mistakes.families.untrained_parameters import ParameterCensus
from autopilot.views.wording import plural


def check_parameters(capture: StepCapture, optimizer: Optimizer) -> Iterator[Check]:
    """Checks what the optimizer holds. Call it after the pass, which shows what the loss uses."""
    held = Counter(id(parameter) for parameter in parameters_of(optimizer))
    trainable = {
        name: p for name, p in capture.parameters.items() if held[id(p)] and p.requires_grad
    }
    repeated = [name for name, p in trainable.items() if held[id(p)] > 1]
    census = ParameterCensus(capture.model, optimizer)
    used = [n for n in census.left_out if capture.loss is None or n in capture.rerun_gradients]
    used += [name for name, p in census.unregistered.items() if id(p) in capture.leaf_ids]
    missing = census.measure(used) if used else None
    if missing:
        message = f"No optimizer holds {join_names(used, 6)}."
        fix = (
            "None if they are to stay as they are; requires_grad=False then saves their gradients."
        )
        mistakes = list(failures("parameters", [missing]))
        yield from mistakes or [Check("parameters", "warning", message, fix)]
    if repeated:
        message = f"In the optimizer twice, and so updated twice: {join_names(repeated, 6)}."
        yield Check("parameters", "failed", message, "List each tied parameter once.")
    if not trainable:
        yield Check(
            "parameters", "failed", "Every parameter of the optimizer is frozen.", "Unfreeze some."
        )
    elif not missing and not repeated:
        count = sum(parameter.numel() for parameter in trainable.values())
        frozen = sum(p.numel() for p in capture.parameters.values() if not p.requires_grad)
        share = "" if census.left_out else "all "
        message = f"The optimizer holds {share}{plural(count, 'trainable weight')}"
        yield Check("parameters", "ok", message + (f"; {frozen:,} are frozen." if frozen else "."))


def check_weight_decay(
    capture: StepCapture, optimizer: Optimizer, peaks: list[float]
) -> list[Check]:
    names = {id(parameter): name for name, parameter in capture.parameters.items()}
    found, exempt, largest = [], [], 0.0
    for index, (group, rate) in enumerate(zip(optimizer.param_groups, peaks, strict=True)):
        decay = float(group.get("weight_decay") or 0)
        largest = max(largest, decay)
        where = f"The weight decay of group {index} is {decay:g}"
        if decay * rate >= 0.1:
            message = f"{where}; at a rate of {rate:g} that wipes out the weights in a few steps."
            found.append(Check("weight decay", "failed", message, "Use 0.1 or less."))
        elif decay > 1:
            found.append(Check("weight decay", "warning", f"{where}.", "0.1 or less is usual."))
        elif (
            decay >= 0.01
            and isinstance(optimizer, torch.optim.Adam)
            and not group.get("decoupled_weight_decay")
        ):
            message = f"{where}, which Adam adds to the gradient, where it can swamp the loss."
            found.append(Check("weight decay", "warning", message, "Use AdamW."))
        if decay:
            exempt += [names[id(p)] for p in group["params"] if p.requires_grad and p.ndim < 2]
    if exempt:
        exempt.sort(key=lambda n: "norm" not in capture.label(layer_of(n)).lower())
        message = f"Norms and biases are decayed: {join_names(exempt)}."
        fix = "Put parameters with ndim < 2 in a group with weight_decay=0."
        found.append(Check("weight decay", "warning", message, fix))
    message = f"Up to {largest:g}, and none on norms or biases." if largest else "None."
    return found or [Check("weight decay", "ok", message)]


def check_clipping(capture: StepCapture, clip_norm: float | str | None) -> Check:
    norm = math.hypot(*(stats.norm for stats in capture.rerun_gradients.values()))
    seen = f"; this batch's gradient norm is {norm:.3g}" if norm else ""
    if clip_norm is None:
        fix = "Set clip_norm in the config; 1.0 is usual."
        return Check("clipping", "warning", f"clip_norm is not set{seen}.", fix)
    if isinstance(clip_norm, str):
        return Check("clipping", "ok", f"clip_norm is {clip_norm}{seen}.")
    if norm > 100 * clip_norm:
        fix = "Raise it, unless the norm falls quickly: so tight a clip can stall training."
        return Check("clipping", "warning", f"clip_norm is {clip_norm:g}{seen}.", fix)
    return Check("clipping", "ok", f"clip_norm is {clip_norm:g}{seen}.")
