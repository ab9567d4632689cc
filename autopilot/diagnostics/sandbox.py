"""Running a model so that nothing of it remains afterwards."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from autopilot.core.errors import AutopilotError
from autopilot.diagnostics import preserve
from autopilot.diagnostics.modules import is_sharded
from autopilot.diagnostics.tensors import tensors_in

LossFn = Callable[[Any], Any]


class NeedsOtherRanks(AutopilotError):
    """The model cannot be run by one rank alone."""


@contextmanager
def sandbox(model: nn.Module, weights: Iterable[Tensor] = ()) -> Iterator[None]:
    """Runs eagerly and on this rank alone, then puts back all that running can change.

    That is weights, buffers, gradients, modes, the modules' plain attributes and the generators.
    Name in `weights` any parameters that will be updated: they are copied to host memory at once.
    """
    if is_sharded(model):
        raise NeedsOtherRanks("the model is sharded, so one rank cannot run it alone")
    refuse_lazy(model)
    updated = set(weights)
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        preserve.keep_generators(model, undo)
        preserve.keep_attributes(model, undo)
        preserve.set_gradients_aside({*model.parameters(), *updated}, undo)
        preserve.keep_values((*model.buffers(), *updated), undo)
        undo.enter_context(preserve.keeping_if_written(set(model.parameters()) - updated))
        undo.callback(torch.clear_autocast_cache)
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(torch.enable_grad())
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            undo.callback(
                setattr, DistributedDataParallel, "forward", DistributedDataParallel.forward
            )
            DistributedDataParallel.forward = _forward_alone  # type: ignore[method-assign]
            undo.enter_context(_NoCollectives())  # type: ignore[no-untyped-call]
        yield


def refuse_lazy(model: nn.Module) -> None:
    if any(nn.parameter.is_lazy(t) for t in (*model.parameters(), *model.buffers())):
        raise AutopilotError("the model has lazy modules; run one batch through it first")


def _forward_alone(self: DistributedDataParallel, *inputs: Any, **kwargs: Any) -> Any:
    if self.device_ids:
        inputs, kwargs = tree_map_only(Tensor, lambda t: t.to(self.device), (inputs, kwargs))
    return self.module(*inputs, **kwargs)


class _NoCollectives(TorchDispatchMode):
    """Raises where a collective, in SyncBatchNorm or the loss, would wait for ever."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise NeedsOtherRanks(f"it calls {func}, so one rank cannot run it alone")
        return func(*args, **(kwargs or {}))


def fresh(batch: Any) -> Any:
    """A copy of `batch` for a function that may change it."""
    tensors = [tensor for _, tensor in tensors_in(batch)]
    memo = {id(t): t.detach().clone().requires_grad_(t.requires_grad) for t in tensors}
    try:
        return copy.deepcopy(batch, memo)
    except Exception:  # it holds something like an open file
        return batch
