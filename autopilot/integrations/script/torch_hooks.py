"""The hooks on torch through which `autopilot run` learns of optimizers and their updates."""

import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from autopilot._torch.patching import Patch
from autopilot.integrations.script.bootstrap import notices
from autopilot.integrations.script.nan_loss import passing_nan_on

if TYPE_CHECKING:
    from autopilot.integrations.script.optimizer_watch import OptimizerWatch

_PASSES_WITHOUT_OPTIMIZER = 100  # then the script is taken to update its weights by hand


def hook_torch(module: ModuleType) -> None:
    """Runs as soon as the script has imported torch. The rest waits for its first optimizer."""
    Patch(Optimizer, "__init__", _announcing).apply()
    Patch(Optimizer, "__setstate__", _announcing).apply()  # of a copied or unpickled one
    _COUNT_BACKWARD.apply()
    tolerant = partial(passing_nan_on, is_protected=_is_protected)
    Patch(torch.nn.functional, "binary_cross_entropy", tolerant).apply()
    if torch.distributed.is_available():
        Patch(torch.distributed, "destroy_process_group", _closing_runs_first).apply()


def current_watch() -> "OptimizerWatch | None":
    """The process's watch, once the script has built an optimizer."""
    return start_watch() if start_watch.cache_info().currsize else None


@cache
def start_watch() -> "OptimizerWatch | None":
    """Loads the rest of autopilot and hooks the updates. It is None where that has failed."""
    _COUNT_BACKWARD.revert()
    with notices().guarded("loading autopilot"):
        from autopilot.integrations.script.optimizer_watch import OptimizerWatch

        watch = OptimizerWatch()

        def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
            watch.before_update(optimizer)

        # torch runs an optimizer's own hooks after the global ones, so those that a new run
        # registers from here already take part in this update.
        register_optimizer_step_pre_hook(torch.compiler.disable(before_step))
        Patch(GradScaler, "step", lambda step: _scaler_step(step, watch)).apply()
        return watch
    return None


def _is_protected() -> bool:
    watch = current_watch()
    return watch is not None and watch.can_rescue


def _announcing(build: Callable[..., None]) -> Callable[..., None]:
    @wraps(build)
    def build_and_announce(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        if not torch.compiler.is_compiling() and (watch := start_watch()):
            with notices().guarded("watching an optimizer"):
                watch.expect(self)

    return build_and_announce


def _scaler_step(original: Callable[..., Any], watch: "OptimizerWatch") -> Callable[..., Any]:
    """Opens the run in the scaler's `step`, which after an overflow never calls the optimizer."""

    @wraps(original)
    def step(self: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        scales = not torch.compiler.is_compiling() and self.is_enabled()
        if scales and watch.before_update(optimizer, self):
            return self.step(optimizer, *args, **kwargs)  # now the new run's hook
        return original(self, optimizer, *args, **kwargs)

    return step


def _closing_runs_first(destroy: Callable[..., None]) -> Callable[..., None]:
    """Closes the runs while the ranks are still connected, so that they can judge a validation."""

    @wraps(destroy)
    def destroy_process_group(group: Any = None) -> None:
        if group in (None, torch.distributed.group.WORLD) and (watch := current_watch()):
            watch.close(sys.exception())
        destroy(group)

    return destroy_process_group


def _counting_passes(backward: Callable[..., None]) -> Callable[..., None]:
    passes = 0

    @wraps(backward)
    def count_and_run(*args: Any, **kwargs: Any) -> None:
        nonlocal passes
        if not torch.compiler.is_compiling():
            passes += 1
            if passes == _PASSES_WITHOUT_OPTIMIZER and current_watch() is None:
                cause = f"it has run {passes} backward passes with no torch.optim.Optimizer"
                notices().unprotected("the script", cause)
        backward(*args, **kwargs)

    return count_and_run


_COUNT_BACKWARD = Patch(torch.autograd, "backward", _counting_passes)
