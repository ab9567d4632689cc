"""Checks of the optimizer, the schedule and clipping that need no forward pass."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from autopilot.diagnostics.checks.forward import describe
from autopilot.diagnostics.checks.report import Check, counted
from autopilot.diagnostics.modules import layer_of
from autopilot.diagnostics.scene import Scene, listed
from autopilot.diagnostics.twin import parameters_of, sharing_parameters, twin

MAX_PREVIEW = 200_000
DEFAULT_PREVIEW = 1000


def check_parameters(scene: Scene, optimizer: Optimizer) -> Iterator[Check]:
    held = Counter(id(parameter) for parameter in parameters_of(optimizer))
    trainable = {name: p for name, p in scene.parameters.items() if p.requires_grad}
    missing = [name for name, p in trainable.items() if not held[id(p)]]
    repeated = [name for name, p in trainable.items() if held[id(p)] > 1]
    if missing:
        fix = "Build the optimizer after the model is complete, or set requires_grad to False."
        yield Check("parameters", "failed", f"Not in the optimizer: {listed(missing, 6)}.", fix)
    if repeated:
        message = f"In the optimizer twice, and so updated twice: {listed(repeated, 6)}."
        yield Check("parameters", "failed", message, "List each tied parameter once.")
    if not trainable:
        yield Check("parameters", "failed", "Every parameter is frozen.", "Unfreeze some.")
    elif not missing and not repeated:
        count = sum(parameter.numel() for parameter in trainable.values())
        frozen = sum(parameter.numel() for parameter in scene.parameters.values()) - count
        message = f"The optimizer holds all {counted(count, 'trainable weight')}"
        yield Check("parameters", "ok", message + (f"; {frozen:,} are frozen." if frozen else "."))


def check_weight_decay(scene: Scene, optimizer: Optimizer, peaks: list[float]) -> list[Check]:
    names = {id(parameter): name for name, parameter in scene.parameters.items()}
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
        exempt.sort(key=lambda n: "norm" not in scene.label(layer_of(n)).lower())
        message = f"Norms and biases are decayed: {listed(exempt)}."
        fix = "Put parameters with ndim < 2 in a group with weight_decay=0."
        found.append(Check("weight decay", "warning", message, fix))
    message = f"Up to {largest:g}, and none on norms or biases." if largest else "None."
    return found or [Check("weight decay", "ok", message)]


def check_clipping(scene: Scene, clip_norm: float | str | None) -> Check:
    norm = math.hypot(*(stats.norm for stats in scene.rerun_gradients.values()))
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


def rates_of(optimizer: Optimizer) -> list[float]:
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]


def preview_schedule(
    optimizer: Optimizer, scheduler: Any, total_steps: int | None
) -> tuple[Check, list[float]]:
    """The verdict on the schedule, and each group's highest rate under it."""
    rates = [rates_of(optimizer)]
    if scheduler is None:
        return Check("schedule", "ok", "No scheduler was given."), rates[0]
    kind = type(scheduler).__name__
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        fix = "Build the scheduler from the optimizer that trains the model."
        return Check("schedule", "failed", f"{kind} drives another optimizer.", fix), rates[0]
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        return Check("schedule", "ok", f"{kind} follows a metric, so has no preview."), rates[0]
    done = max(getattr(scheduler, "last_epoch", 0), 0)
    own_length = getattr(scheduler, "total_steps", None)
    length = total_steps or own_length or getattr(scheduler, "T_max", 0) or done + DEFAULT_PREVIEW
    try:
        _play(optimizer, scheduler, min(length - done, MAX_PREVIEW), rates)
        check = _judge_schedule(kind, [max(groups) for groups in rates], done)
    except Exception as error:
        if own_length and total_steps and own_length < total_steps:
            message = f"{kind} lasts {own_length:,} steps, then raises; the run has {length:,}."
            check = Check("schedule", "failed", message, f"Give it total_steps={total_steps}.")
        else:
            message = f"The preview of {kind} ended at step {len(rates)} with {describe(error)}"
            check = Check("schedule", "skipped", message)
    return check, [max(group) for group in zip(*rates, strict=True)]


def _play(optimizer: Optimizer, scheduler: Any, steps: int, rates: list[list[float]]) -> None:
    memo = sharing_parameters(optimizer)
    memo[id(optimizer.state)] = {}  # large, and of no use to a schedule
    trial = twin(optimizer, memo)
    schedule = twin(scheduler, memo)
    with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
        for _ in range(steps - 1):
            schedule.step()
            rates.append(rates_of(trial))


def _judge_schedule(kind: str, rates: list[float], done: int) -> Check:
    peak = rates.index(max(rates))
    marks = sorted({0, peak, len(rates) // 4, len(rates) // 2, len(rates) - 1})
    shown = ", ".join(f"{rates[i]:.2g} at {done + i + 1:,}" for i in marks)
    message = f"{kind} by step: {shown}."
    if not all(0 <= rate < math.inf for rate in rates):
        fix = "Keep the factor at or above zero to the end of the run."
        return Check("schedule", "failed", f"{message} The rate goes negative or non-finite.", fix)
    if rates[peak] and max(rates[len(rates) // 2 :]) < rates[peak] * 1e-4:
        fix = "The second half is spent near zero. Lengthen it, unless it steps once an epoch."
        return Check("schedule", "warning", message, fix)
    return Check("schedule", "ok", message)
