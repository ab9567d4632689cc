"""Preflight's preview of a learning-rate schedule, made by stepping a copy of it."""

import math
import warnings
from typing import Any

import torch
from torch.optim import Optimizer

from autopilot.diagnostics.clone import clone_without_hooks, memo_sharing_parameters
from autopilot.diagnostics.preflight_checks.forward import describe
from autopilot.diagnostics.preflight_checks.report import Check

MAX_PREVIEW = 200_000
DEFAULT_PREVIEW = 1000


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
