"""A context manager in which a model can be run without any lasting effect."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from autopilot.core.errors import AutopilotError
from autopilot.diagnostics import preserve
from autopilot.torch_utils import compat, forward_hooks
from autopilot.torch_utils.tree import map_tensors, tensors_in
from autopilot.torch_utils.unwrap import is_sharded
from autopilot.training import loop_hooks
from autopilot.training.objects import TrainingObjects

LossFn = Callable[[Any], Any]

_inside: ContextVar[bool] = ContextVar("inside_sandbox", default=False)


def in_sandbox() -> bool:
    """Whether the caller runs inside `sandbox`, where a pass is no part of training."""
    return _inside.get()


class NeedsOtherRanks(AutopilotError):
    """The model cannot be run by one rank alone."""


@contextmanager
def sandbox(model: nn.Module, weights: Iterable[Tensor] = ()) -> Iterator[None]:
    """Runs eagerly and on this rank alone, then restores all that a pass can change.

    That is weights, buffers, gradients, modes, the modules' plain attributes and the generators.
    Name in `weights` any parameters that will be updated: they are copied to host memory at once.
    """
    if is_sharded(model):
        raise NeedsOtherRanks("the model is sharded, so one rank cannot run it alone")
    refuse_lazy(model)
    updated = set(weights)
    with ExitStack() as undo:
        undo.callback(_inside.reset, _inside.set(True))
        undo.enter_context(torch.inference_mode(False))
        preserve.preserve_rng(model, undo)
        preserve.preserve_attributes(model, undo)
        preserve.stash_gradients({*model.parameters(), *updated}, undo)
        preserve.preserve_values((*model.buffers(), *updated), undo)
        undo.enter_context(preserve.preserve_on_write(set(model.parameters()) - updated))
        undo.callback(torch.clear_autocast_cache)
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(torch.enable_grad())
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            undo.callback(
                setattr, DistributedDataParallel, "forward", DistributedDataParallel.forward
            )
            DistributedDataParallel.forward = _forward_without_sync  # type: ignore[method-assign]
            undo.enter_context(_ForbidCollectives())
        yield


@contextmanager
def loss_sandbox(objects: TrainingObjects) -> Iterator[ExitStack]:
    """A `sandbox` for a run's own loss function, in the middle of training.

    It also restores the counters and metrics that modules keep, and autopilot's hooks hear
    nothing. It yields the stack that undoes all this.
    """
    model = objects.outer
    with ExitStack() as undo:
        undo.enter_context(sandbox(model))
        preserve.stash_gradients(objects.optimized(), undo)  # some may be outside the model
        preserve.preserve_contents([*model.modules(), objects.state], undo)
        preserve.hide_buffer_writes(model)
        undo.enter_context(forward_hooks.muted())
        undo.enter_context(loop_hooks.unheard())
        torch.clear_autocast_cache()
        yield undo


def refuse_lazy(model: nn.Module) -> None:
    if any(nn.parameter.is_lazy(t) for t in (*model.parameters(), *model.buffers())):
        raise AutopilotError("the model has lazy modules; run one batch through it first")


def _forward_without_sync(self: DistributedDataParallel, *inputs: Any, **kwargs: Any) -> Any:
    if self.device_ids:
        inputs, kwargs = map_tensors(lambda t: t.to(self.device), (inputs, kwargs))
    return self.module(*inputs, **kwargs)


class _ForbidCollectives(compat.DispatchMode):
    """A dispatch mode that raises on a collective, which would wait for ever on one rank."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise NeedsOtherRanks(f"it calls {func}, so one rank cannot run it alone")
        return func(*args, **(kwargs or {}))


def copy_batch(batch: Any) -> Any:
    """A copy of `batch` for a function that may change it."""
    tensors = tensors_in(batch)
    memo = {id(t): t.detach().clone().requires_grad_(t.requires_grad) for t in tensors}
    try:
        return copy.deepcopy(batch, memo)
    except Exception:  # it holds something like an open file
        return batch
