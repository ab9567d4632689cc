"""Runs a model, or a copy of its optimizer, without any lasting effect."""

import copy
import operator
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from autopilot._torch import call_hook, forward_hooks, loop_hooks, patching, private, rng
from autopilot._torch.tensors import map_tensors, tensors_in
from autopilot._torch.wrappers import is_sharded, parameters_of
from autopilot.errors import AutopilotError
from autopilot.state.objects import TrainingObjects

_CONTAINERS = (list, dict, set, deque, OrderedDict, defaultdict, Counter)
_NESTING = 3  # containers inside an attribute, as in `metrics["train"]["accuracy"]`
_MOST_ITEMS = 1000  # a larger container, such as a data set, is not looked into
_MOST_ARRAY_BYTES = 64 << 20  # a larger NumPy array is not copied

LossFn = Callable[[Any], Any]

_inside: ContextVar[bool] = ContextVar("inside_sandbox", default=False)

T = TypeVar("T")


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
        undo.enter_context(call_hook.inside_call())
        undo.enter_context(torch.inference_mode(False))
        preserve_rng(model, undo)
        preserve_attributes(model, undo)
        stash_gradients({*model.parameters(), *updated}, undo)
        preserve_values((*model.buffers(), *updated), undo)
        undo.enter_context(preserve_on_write(set(model.parameters()) - updated))
        undo.callback(torch.clear_autocast_cache)
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(torch.enable_grad())
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            undo.enter_context(patching.DDP_FORWARD(_without_sync))
            undo.enter_context(_ForbidCollectives())
        yield


@contextmanager
def call_sandbox(model: nn.Module) -> Iterator[ExitStack]:
    """A `sandbox` for a call to a model, in the middle of training.

    It also restores the counters and metrics that modules keep, and autopilot's hooks hear
    nothing. It yields the stack that undoes all this.
    """
    with ExitStack() as undo:
        undo.enter_context(sandbox(model))
        preserve_contents(model.modules(), undo)
        hide_buffer_writes(model)
        undo.enter_context(forward_hooks.muted())
        undo.enter_context(loop_hooks.unheard())
        torch.clear_autocast_cache()
        yield undo


@contextmanager
def loss_sandbox(objects: TrainingObjects) -> Iterator[ExitStack]:
    """A `call_sandbox` for a run's own loss function, which may reach beyond the model."""
    if objects.deepspeed is not None:
        raise NeedsOtherRanks("DeepSpeed would take another pass for a part of training")
    with call_sandbox(objects.outer) as undo:
        undo.enter_context(objects.backend.without_gradients(objects.optimized()))
        preserve_contents([objects.state], undo)
        yield undo


def refuse_lazy(model: nn.Module) -> None:
    if any(nn.parameter.is_lazy(t) for t in (*model.parameters(), *model.buffers())):
        raise AutopilotError("the model has lazy modules; run one batch through it first")


def copy_batch(batch: Any) -> Any:
    """A copy of `batch` for a function that may change it."""
    tensors = tensors_in(batch)
    memo = {id(t): t.detach().clone().requires_grad_(t.requires_grad) for t in tensors}
    try:
        return copy.deepcopy(batch, memo)
    except Exception:  # it holds something like an open file
        return batch


def preserve_rng(model: nn.Module, undo: ExitStack) -> None:
    """Registers callbacks on `undo` that restore every random generator."""
    undo.enter_context(rng.preserved(parameter.device for parameter in model.parameters()))
    for module in model.modules():
        for own in vars(module).values():
            if isinstance(own, torch.Generator):
                undo.callback(own.set_state, own.get_state())


def preserve_attributes(model: nn.Module, undo: ExitStack) -> None:
    """Registers callbacks on `undo` that restore each module's attributes, such as `training`."""
    for module in model.modules():
        for table in private.attribute_tables(module):
            if isinstance(table, dict):  # TorchScript keeps its own kind
                undo.callback(_refill, table, dict(table))


def preserve_contents(owners: Iterable[Any], undo: ExitStack) -> bool:
    """Registers callbacks on `undo` that restore each object's attributes and what they hold.

    That covers lists, dicts, sets, deques, generators, arrays and tensors other than weights and
    buffers: what a loss function keeps its counters and metrics in. Returns False if it has met an
    iterator, a large array, or a generator that it leaves to another thread.
    """
    tensors: list[Tensor] = []
    seen: set[int] = set()
    restores_all = True

    def visit(item: Any, depth: int) -> None:
        nonlocal restores_all
        if id(item) in seen:
            return
        seen.add(id(item))
        if type(item) is Tensor:
            tensors.append(item)
        elif isinstance(item, torch.Generator):
            undo.callback(item.set_state, item.get_state())
        elif isinstance(item, np.random.Generator):
            undo.callback(setattr, item.bit_generator, "state", item.bit_generator.state)
        elif type(item) is np.random.RandomState and "numpy" not in rng.shared_with_threads():
            undo.callback(item.set_state, item.get_state(legacy=False))
        elif type(item) is random.Random and "python" not in rng.shared_with_threads():
            undo.callback(item.setstate, item.getstate())
        elif type(item) is np.ndarray and item.nbytes <= _MOST_ARRAY_BYTES:
            undo.callback(_refill_array, item, item.copy())
        elif issubclass(type(item), np.random.RandomState | random.Random | np.ndarray | Iterator):
            restores_all = False
        elif type(item) in _CONTAINERS:
            undo.callback(_refill, item, item.copy())
            if depth < _NESTING and len(item) <= _MOST_ITEMS:
                for part in item.values() if isinstance(item, dict) else item:
                    visit(part, depth + 1)

    for owner in owners:
        if isinstance(owner, nn.Module):
            seen.update(map(id, private.attribute_tables(owner)[1:]))
        visit(owner if isinstance(owner, dict) else vars(owner), 0)
    undo.enter_context(preserve_on_write(tensors))
    return restores_all


def hide_buffer_writes(model: nn.Module) -> None:
    """Keeps the coming passes out of the buffers' version counters, which count the loop's own.

    Call it after `preserve_attributes`, which undoes it.
    """
    for module in model.modules():
        if isinstance(table := private.buffer_table(module), dict):
            table.update({name: b.data for name, b in table.items() if type(b) is Tensor})


def stand_in_parameters(model: nn.Module) -> dict[Tensor, Tensor]:
    """Inside a sandbox, replaces each trained parameter by a leaf that shares its memory.

    A backward pass then reaches none of its hooks, DDP's among them.
    """
    stand_ins: dict[Tensor, Tensor] = {
        p: p.detach().requires_grad_() for p in model.parameters() if p.requires_grad
    }
    for module in model.modules():
        if isinstance(table := private.parameter_table(module), dict):
            table.update({name: stand_ins[p] for name, p in table.items() if p in stand_ins})
    return stand_ins


def stash_gradients(parameters: Iterable[Tensor], undo: ExitStack) -> None:
    for parameter in parameters:
        undo.callback(setattr, parameter, "grad", parameter.grad)
        parameter.grad = None


def preserve_values(tensors: Iterable[Tensor], undo: ExitStack) -> None:
    """Copies `tensors` to host memory, and registers callbacks on `undo` that restore them."""
    for tensor in tensors:
        if not tensor.is_meta:
            undo.callback(_put_back, tensor, private.unwatched_data(tensor), _host_copy(tensor))


@contextmanager
def preserve_on_write(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Restores those of `tensors` that the block writes to, and copies no others.

    Few passes write to a weight (a momentum encoder's or a codebook's does), and a copy of them
    all may not fit in memory.
    """
    held = [(t, private.unwatched_data(t)) for t in tensors if storage_if_any(t) is not None]
    if not held:
        yield
        return
    watch = _CopyBeforeWrite(data for _, data in held)
    try:
        with watch:
            yield
    finally:
        for data, saved in watch.copies:
            data.copy_(saved)
        for tensor, data in held:
            if storage_if_any(tensor) is not storage_if_any(data):  # `tensor.data` was assigned
                tensor.data = data


class _CopyBeforeWrite(private.DispatchMode):
    """A dispatch mode that copies a tensor to the host just before its first in-place write."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self.copies: list[tuple[Tensor, Tensor]] = []
        self._unwritten: dict[torch.UntypedStorage | None, list[Tensor]] = {}
        for tensor in tensors:
            self._unwritten.setdefault(storage_if_any(tensor), []).append(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for written in private.tensors_written_by(func, args, kwargs):
            for tensor in self._unwritten.pop(storage_if_any(written), ()):
                self.copies.append((tensor, _host_copy(tensor)))
        return func(*args, **kwargs)


def storage_if_any(tensor: Tensor) -> torch.UntypedStorage | None:
    """The storage, which identifies a tensor together with its `.data` and its views."""
    try:
        return None if tensor.is_meta else tensor.untyped_storage()
    except RuntimeError:  # it is sparse, or inside vmap
        return None


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _refill(container: Any, content: Any) -> None:
    """Restores a container's content, but only if it has changed: a thread may be reading it."""
    if len(container) == len(content) and all(
        map(operator.is_, _items(container), _items(content))
    ):
        return
    container.clear()
    if isinstance(container, dict | set):
        container.update(content)
    else:
        container.extend(content)


def _refill_array(array: np.ndarray, content: np.ndarray) -> None:
    if array.flags.writeable and array.tobytes() != content.tobytes():
        np.copyto(array, content)


def _items(container: Any) -> Iterable[Any]:
    return chain(container, container.values()) if isinstance(container, dict) else container


def _put_back(tensor: Tensor, data: Tensor, saved: Tensor) -> None:
    # Through `.data`, so that a graph that the user still holds stays valid.
    if tensor.layout != torch.strided:
        tensor.data = saved.to(tensor.device)
        return
    if 0 not in data.stride():  # an expanded tensor cannot be written, by anyone
        data.copy_(saved)
    tensor.data = data


def _without_sync(original: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: DistributedDataParallel, *inputs: Any, **kwargs: Any) -> Any:
        if not _inside.get():  # another thread is training
            return original(self, *inputs, **kwargs)
        if self.device_ids:
            inputs, kwargs = map_tensors(lambda t: t.to(self.device), (inputs, kwargs))
        return self.module(*inputs, **kwargs)

    return forward


class _ForbidCollectives(private.DispatchMode):
    """A dispatch mode that raises on a collective, which would wait for ever on one rank."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise NeedsOtherRanks(f"it calls {func}, so one rank cannot run it alone")
        return func(*args, **(kwargs or {}))


def memo_sharing_parameters(optimizer: Optimizer) -> dict[int, Any]:
    """A `deepcopy` memo with which a clone has its own state but updates the real parameters."""
    return {id(parameter): parameter for parameter in parameters_of(optimizer)}


def clone_without_hooks(original: T, memo: dict[int, Any]) -> T:
    """A deep copy without hooks or patched methods, which would report back to the original.

    `copy.deepcopy` would keep a scheduler's patches and drop most of an optimizer's attributes.
    """
    kind = type(original)
    made = memo[id(original)] = object.__new__(kind)
    for key, value in vars(original).items():
        if private.is_hook_table(key):
            vars(made)[key] = OrderedDict()
        elif not callable(getattr(kind, key, None)):
            vars(made)[key] = copy.deepcopy(value, memo)
    return made
