"""Preflight's check that each of the optimizer's parameters gets a useful gradient."""

from collections.abc import Iterator

import torch
from torch.optim import Optimizer

from autopilot.diagnostics.clone import parameters_of
from autopilot.diagnostics.magnitudes import explain_vanishing_with_depth
from autopilot.diagnostics.preflight_checks.learning import OneBatchTrainer
from autopilot.diagnostics.preflight_checks.mistakes import failures
from autopilot.diagnostics.preflight_checks.report import Check, Status
from autopilot.diagnostics.step_capture import join_names
from autopilot.mistakes.families.untrained_parameters import Detached
from autopilot.views.wording import plural


def check_gradients(trial: OneBatchTrainer, optimizer: Optimizer) -> list[Check]:
    """Finds parameters without a gradient. Call it after the trials, whose steps count too."""
    held = set(parameters_of(optimizer))
    names = [name for name, parameter in trial.trainable.items() if parameter in held]
    unreached = [name for name in names if name not in trial.reached]
    zero = [name for name in names if name in trial.reached and name not in trial.moved]
    found = [*_check_unreached(trial, unreached), *_check_zero(trial, zero)]
    if cause := explain_vanishing_with_depth(trial.capture):
        # An adaptive optimizer makes up for much of a gradient's scale.
        status: Status = "failed" if isinstance(optimizer, torch.optim.SGD) else "warning"
        found.append(Check("gradients", status, cause.summary, " ".join(cause.advice)))
    count = plural(len(names), "parameter")
    return found or [Check("gradients", "ok", f"Finite and non-zero for all {count}.")]


def _check_unreached(trial: OneBatchTrainer, names: list[str]) -> Iterator[Check]:
    if names and (cut := trial.find_cut(names)):
        yield from failures("gradients", [Detached.behind(cut)])
        names = [name for name in names if name not in cut.names]
    if names:
        fix = "None if they serve other batches or are not needed; else use them in the loss."
        yield Check("gradients", "warning", f"The loss does not use {join_names(names, 6)}.", fix)


def _check_zero(trial: OneBatchTrainer, names: list[str]) -> Iterator[Check]:
    learning = {name.rpartition(".")[0] for name in trial.moved}
    routed = any("expert" in layer for layer in learning)
    # Such as an expert that got no row, or a bias that cancels out of a ranking loss.
    idle = [n for n in names if (routed and "expert" in n) or n.rpartition(".")[0] in learning]
    if dead := [name for name in names if name not in idle]:
        message = f"The gradient stays zero for {join_names(dead, 6)}."
        fix = "Look after them for dead ReLUs, weights that all start at zero, round() or sign()."
        yield Check("gradients", "failed", message, fix)
    if idle:
        message = (
            f"The gradient stays zero for {join_names(idle, 6)}, though others beside them learn."
        )
        fix = "None if they serve other batches or cannot affect the loss; else check their input."
        yield Check("gradients", "warning", message, fix)
