"""The functions that `autopilot` exports."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from autopilot.config.loading import ConfigSource, load_config
from autopilot.errors import AutopilotError
from autopilot.loop.options import SessionOptions
from autopilot.loop.session import Session
from autopilot.pilot import Pilot
from autopilot.state.objects import TrainingObjects

if TYPE_CHECKING:
    from autopilot.diagnostics.preflight import PreflightReport


def wrap(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    scheduler: Any = None,
    *,
    scaler: GradScaler | None = None,
    config: ConfigSource = None,
    run_dir: str | os.PathLike[str] | None = None,
    state: Mapping[str, Any] | None = None,
    resume: bool = False,
    total_steps: int | None = None,
) -> Pilot:
    """Hooks the optimizer and the scaler in place, and starts to guard and log the run.

    Args:
        optimizer: one, or a list of those that train the model together.
        scheduler: one, or a list.
        config: a YAML path, a dict or a `Config`. None means the default policies.
        run_dir: by default a new folder under ./autopilot-runs.
        state: more objects with `state_dict` and `load_state_dict`, such as an EMA or a loader.
        resume: go on from `run_dir`'s newest good checkpoint, if it has one.
        total_steps: the planned number of updates, for the ETA.
    """
    if total_steps is not None and not (hasattr(total_steps, "__index__") and total_steps > 0):
        raise AutopilotError(f"total_steps must be a whole number above 0, not {total_steps!r}")
    objects = TrainingObjects.of(model, optimizer, scheduler, scaler, state)
    options = SessionOptions(run_dir, resume, total_steps and int(total_steps))
    return Pilot(Session(objects, load_config(config, objects.lacks()), options))


def preflight(
    model: nn.Module,
    optimizer: Optimizer,
    loss_fn: Callable[[Any], Tensor],
    batch: Any,
    *,
    scheduler: Any = None,
    config: ConfigSource = None,
    total_steps: int | None = None,
) -> "PreflightReport":
    """Checks a setup on one batch, and leaves model, optimizer and generators as they were."""
    from autopilot.diagnostics.preflight import preflight as run_checks

    loaded = None if config is None else load_config(config)
    return run_checks(
        model,
        optimizer,
        loss_fn,
        batch,
        scheduler=scheduler,
        config=loaded,
        total_steps=total_steps,
    )
