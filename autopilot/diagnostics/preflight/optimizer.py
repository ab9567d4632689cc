"""Preflight's checks of the optimizer's parameters, state, weight decay, clipping and schedule."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from autopilot._torch.wrappers import parameters_of
from autopilot.diagnostics.capture import StepCapture
from autopilot.diagnostics.layers import join_names, layer_of
from autopilot.diagnostics.preflight.report import Check, describe, failures
from autopilot.diagnostics.sandbox import clone_without_hooks, memo_sharing_parameters
from autopilot.mistakes.families.untrained_parameters import ParameterCensus
from autopilot.mistakes.families.weights_not_loaded import measure_loads, measure_resume, steps_of
from autopilot.views.wording import plural

MAX_PREVIEW = 200_000
DEFAULT_PREVIEW = 1000


def check_parameters(capture: StepCapture) -> Iterator[Check]:
    """Checks what the optimizer holds. Call it after the pass, which shows what the loss uses."""
    held = Counter(id(parameter) for parameter in parameters_of(capture.optimizer))
    trainable = {
        name: p for name, p in capture.parameters.items() if held[id(p)] and p.requires_grad
    }
    repeated = [name for name, p in trainable.items() if held[id(p)] > 1]
    census = ParameterCensus(capture.model, capture.optimizer)
    used = [n for n in census.left_out if capture.loss is None or n in capture.rerun_gradients]
    used += [name for name, p in census.unregistered.items() if id(p) in capture.leaf_ids]
    reached = {id(capture.parameters[name]) for name in capture.rerun_gradients}
    orphans = sum(id(parameter) not in reached for parameter in census.foreign)
    missing = census.measure(used, orphans) if used else None
    if missing:
        message = f"No optimizer holds {join_names(used, 6)}."
        fix = (
            "None if they are to stay as they are; requires_grad=False then saves their gradients."
        )
        yield from failures("parameters", missing) or [Check("parameters", "warning", message, fix)]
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


def check_loaded(capture: StepCapture, scheduler: Any) -> Iterator[Check]:
    """Call it before any trial, after which the weights look trained."""
    optimizer = capture.optimizer
    yield from failures("weights_not_loaded", measure_loads(capture.model))
    if isinstance(optimizer, torch.optim.Adam) and not optimizer.state:
        resume = measure_resume(optimizer, scheduler, steps_of(scheduler))
        yield from failures("weights_not_loaded", resume)


def check_weight_decay(capture: StepCapture, peaks: list[float]) -> list[Check]:
    optimizer = capture.optimizer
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


def rates_of(optimizer: Optimizer) -> list[float]:
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]


def preview_schedule(
    optimizer: Optimizer, scheduler: Any, total_steps: int | None
) -> tuple[Check, list[float]]:
    """Returns the schedule's check, and each parameter group's highest rate under it."""
    rates = [rates_of(optimizer)]
    if scheduler is None:
        return Check("schedule", "ok", "No scheduler was given."), rates[0]
    kind = type(scheduler).__name__
    # By their groups, since one of the two may be a trainer's wrapper around the other.
    if getattr(scheduler, "optimizer", optimizer).param_groups is not optimizer.param_groups:
        fix = "Build the scheduler from the optimizer that trains the model."
        return Check("schedule", "failed", f"{kind} drives another optimizer.", fix), rates[0]
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        return Check("schedule", "ok", f"{kind} follows a metric, so has no preview."), rates[0]
    done = max(getattr(scheduler, "last_epoch", 0), 0)
    own_length = getattr(scheduler, "total_steps", None)
    known_length = total_steps or own_length or getattr(scheduler, "T_max", 0)
    length = known_length or done + DEFAULT_PREVIEW
    try:
        _simulate(optimizer, scheduler, min(length - done, MAX_PREVIEW), rates)
        check = _judge_schedule(kind, [max(groups) for groups in rates], done, bool(known_length))
    except Exception as error:
        if own_length and total_steps and own_length < total_steps:
            message = f"{kind} lasts {own_length:,} steps, then raises; the run has {length:,}."
            check = Check("schedule", "failed", message, f"Give it total_steps={total_steps}.")
        else:
            message = f"The preview of {kind} ended at step {len(rates)} with {describe(error)}"
            check = Check("schedule", "skipped", message)
    return check, [max(group) for group in zip(*rates, strict=True)]


def _simulate(optimizer: Optimizer, scheduler: Any, steps: int, rates: list[list[float]]) -> None:
    memo = memo_sharing_parameters(optimizer)
    memo[id(optimizer.state)] = {}  # large, and of no use to a schedule
    trial = clone_without_hooks(optimizer, memo)
    schedule = clone_without_hooks(scheduler, memo)
    with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
        for _ in range(steps - 1):
            schedule.step()
            rates.append(rates_of(trial))


def _judge_schedule(kind: str, rates: list[float], done: int, whole_run: bool) -> Check:
    peak = rates.index(max(rates))
    marks = sorted({0, peak, len(rates) // 4, len(rates) // 2, len(rates) - 1})
    shown = ", ".join(f"{rates[i]:.2g} at {done + i + 1:,}" for i in marks)
    message = f"{kind} by step: {shown}."
    unsure = "None if the run is shorter; pass total_steps to have that checked."
    if not all(0 <= rate < math.inf for rate in rates):
        message += " The rate goes negative or non-finite."
        if not whole_run:
            return Check("schedule", "warning", message, unsure)
        fix = "Keep the factor at or above zero to the end of the run."
        return Check("schedule", "failed", message, fix)
    if rates[peak] and max(rates[len(rates) // 2 :]) < rates[peak] * 1e-4:
        fix = "Lengthen it, unless it steps once an epoch." if whole_run else unsure
        return Check("schedule", "warning", f"{message} The second half is spent near zero.", fix)
    return Check("schedule", "ok", message)
