"""The functions that `autopilot` exports."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from autopilot.config.loading import ConfigSource, load_config

if TYPE_CHECKING:
    from autopilot.diagnostics.preflight import PreflightReport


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
