"""`preflight`, a checklist that runs on one batch before a long run."""

from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from autopilot._torch import rng
from autopilot._torch.tensors import without_gradients
from autopilot.config.loading import ConfigSource, load_config
from autopilot.diagnostics.capture import StepCapture
from autopilot.diagnostics.preflight.forward import check_data, check_mode, check_pass, is_finite
from autopilot.diagnostics.preflight.model_and_data import check_calls, check_collapse
from autopilot.diagnostics.preflight.optimizer import (
    check_clipping,
    check_loaded,
    check_parameters,
    check_weight_decay,
    preview_schedule,
)
from autopilot.diagnostics.preflight.report import Check, PreflightReport, describe
from autopilot.diagnostics.preflight.training import (
    OneBatchTrainer,
    check_gradients,
    check_overfit,
    check_rate,
)
from autopilot.diagnostics.sandbox import LossFn, NeedsOtherRanks, refuse_lazy
from autopilot.errors import AutopilotError

__all__ = ["PreflightReport", "preflight"]

# Listed first, and only where they are found.
_MISTAKES = ("weights_not_loaded", "input_leak", "data_misuse", "collapse")
_ORDER = (
    *("data", "forward", "loss", "parameters", "gradients"),
    *("rate", "weight decay", "clipping", "schedule", "overfit"),
)


def preflight(
    model: nn.Module,
    optimizer: Optimizer,
    loss_fn: LossFn,
    batch: Any,
    *,
    scheduler: Any = None,
    config: ConfigSource = None,
    total_steps: int | None = None,
) -> PreflightReport:
    """Looks for the mistakes that waste a run. `loss_fn(batch)` returns a mean loss.

    The model, optimizer, scheduler, batch and random generators are left as they were.
    """
    _check_arguments(model, optimizer, loss_fn, total_steps)
    refuse_lazy(model)
    clip_norm = None if config is None else load_config(config).clip_norm
    fixed_clip = None if clip_norm == "auto" else clip_norm  # the automatic one needs a history
    capture = StepCapture(model, optimizer, batch)
    with rng.preserved(parameter.device for parameter in model.parameters()):
        schedule, peaks = preview_schedule(optimizer, scheduler, total_steps)
    checks = [schedule, *check_mode(model), *check_loaded(capture, scheduler)]
    trial = None
    why_skipped = "Needs a finite loss and gradients."
    try:
        with torch.inference_mode(False), ExitStack() as undo:
            for module in model.modules():
                undo.callback(setattr, module, "training", module.training)
            undo.enter_context(without_gradients(capture.parameters.values()))  # another batch's
            if not model.training:
                model.train()
            checks += check_pass(capture, loss_fn)
            if is_finite(capture):
                with suppress(Exception):  # a probe that cannot run finds nothing
                    checks += check_calls(capture, loss_fn)
                trial = OneBatchTrainer(capture, loss_fn)
                checks += _check_learning(trial)
            checks.append(rate := check_rate(trial, capture, peaks, fixed_clip))
            if trial and rate.status == "ok":
                checks += check_collapse(capture, loss_fn)
    except NeedsOtherRanks as reason:
        why_skipped = f"Not run: {reason}."
        checks.append(check_rate(None, capture, peaks, fixed_clip))
    checks += check_parameters(capture)
    checks += check_data(capture, tolerated=is_finite(capture))
    checks += check_weight_decay(capture, peaks)
    checks.append(check_clipping(capture, clip_norm))
    done = {check.name for check in checks}
    checks += [Check(name, "skipped", why_skipped) for name in _ORDER if name not in done]
    return PreflightReport(sorted(checks, key=lambda check: (_MISTAKES + _ORDER).index(check.name)))


def _check_learning(trial: OneBatchTrainer) -> list[Check]:
    try:
        overfit = check_overfit(trial, trial.capture.loss or 0.0)
    except Exception as error:  # Adam's state may not fit in memory, for one
        overfit = Check("overfit", "skipped", f"The trial raised {describe(error)}")
    return [overfit, *check_gradients(trial)]


def _check_arguments(model: Any, optimizer: Any, loss_fn: Any, total_steps: Any) -> None:
    for name, value, fits, wanted in (
        ("model", model, isinstance(model, nn.Module), "a torch.nn.Module"),
        ("optimizer", optimizer, isinstance(optimizer, Optimizer), "a torch.optim.Optimizer"),
        ("loss_fn", loss_fn, callable(loss_fn), "a function from a batch to its loss"),
    ):
        if not fits:
            raise AutopilotError(f"{name} must be {wanted}, not {type(value).__name__}")
    if total_steps is not None and not (hasattr(total_steps, "__index__") and total_steps > 0):
        raise AutopilotError(f"total_steps must be a positive integer, not {total_steps!r}")
