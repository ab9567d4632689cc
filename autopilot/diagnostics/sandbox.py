"""Running a model so that nothing of it remains afterwards."""

import copy
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from autopilot.core.errors import AutopilotError
from autopilot.diagnostics.modules import is_sharded
from autopilot.diagnostics.tensors import tensors_in

LossFn = Callable[[Any], Any]


class NeedsOtherRanks(AutopilotError):
    """The model cannot be run by one rank alone."""


@contextmanager
def sandbox(model: nn.Module, weights: Iterable[Tensor] = ()) -> Iterator[None]:
    """Runs eagerly and on this rank alone, then puts back all that running can change.

    That is buffers, gradients, modes, the modules' plain attributes and the generators. Name in
    `weights` any parameters that will be updated: they are copied to host memory meanwhile.
    """
    if is_sharded(model):
        raise NeedsOtherRanks("the model is sharded, so one rank cannot run it alone")
    refuse_lazy(model)
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        keep_generators(model, undo)
        _keep_model(model, list(weights), undo)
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


def keep_generators(model: nn.Module, undo: ExitStack) -> None:
    """Has `undo` put every random generator back."""
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    for device in {p.device for p in model.parameters() if p.device.type not in ("cpu", "meta")}:
        backend = torch.get_device_module(device)
        undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
    for module in model.modules():
        for own in vars(module).values():
            if isinstance(own, torch.Generator):
                undo.callback(own.set_state, own.get_state())


def _keep_model(model: nn.Module, weights: list[Tensor], undo: ExitStack) -> None:
    changing = [*model.buffers(), *weights]
    for module in model.modules():
        for table in (vars(module), module._buffers):
            if isinstance(table, dict):  # TorchScript keeps its own kind
                undo.callback(_refill, table, dict(table))
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            changing.append(module.weight)  # renormalised in place by the forward pass
    for tensor in changing:
        if not tensor.is_meta:
            undo.callback(_put_back, tensor, tensor.data, tensor.detach().to("cpu", copy=True))
    for parameter in {id(p): p for p in (*model.parameters(), *weights)}.values():
        undo.callback(setattr, parameter, "grad", parameter.grad)
        parameter.grad = None


def _refill(table: dict[str, Any], content: dict[str, Any]) -> None:
    table.clear()
    table.update(content)


def _put_back(tensor: Tensor, storage: Tensor, saved: Tensor) -> None:
    # Through `.data`, so that a graph that the user still holds stays valid.
    if tensor.layout != torch.strided:
        tensor.data = saved.to(tensor.device)
        return
    if 0 not in storage.stride():  # an expanded tensor cannot be written, by anyone
        storage.copy_(saved)
    tensor.data = storage


def _forward_alone(self: DistributedDataParallel, *inputs: Any, **kwargs: Any) -> Any:
    if self.device_ids:
        inputs, kwargs = tree_map_only(Tensor, lambda t: t.to(self.device), (inputs, kwargs))
    return self.module(*inputs, **kwargs)


class _NoCollectives(TorchDispatchMode):
    """Raises where a collective, in SyncBatchNorm or the loss, would wait for ever."""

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


def graph_of(tensor: Tensor) -> Iterator[Node]:
    """Each autograd node behind `tensor`."""
    seen: set[Node] = set()
    pending: list[Node | None] = [tensor.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(following for following, _ in node.next_functions)
            yield node


def gradients(loss: Tensor, parameters: Sequence[Tensor]) -> list[Tensor | None]:
    """The gradient of `loss` for each parameter, leaving every `.grad` alone."""
    if not parameters or not loss.requires_grad:
        return [None] * len(parameters)
    nodes = list(graph_of(loss))
    if not any(node.name() == "CheckpointFunctionBackward" for node in nodes):
        return list(torch.autograd.grad(loss, parameters, allow_unused=True))
    # Reentrant checkpointing works only with backward().
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    with ExitStack() as undo:
        for leaf in (*parameters, *leaves):
            undo.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
        loss.backward()
        return [parameter.grad for parameter in parameters]
