"""Runs a model, or a copy of its optimizer, without any lasting effect."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from autopilot._torch import call_hook, forward_hooks, loop_hooks, patching, private, rng
from autopilot._torch.tensors import map_tensors, tensors_in, without_gradients
from autopilot._torch.wrappers import is_sharded, parameters_of
from autopilot.diagnostics.model_state import preserve_state
from autopilot.errors import AutopilotError
from autopilot.state.objects import TrainingObjects

LossFn = Callable[[Any], Any]

_inside: ContextVar[bool] = ContextVar("inside_sandbox", default=False)

T = TypeVar("T")


def in_sandbox() -> bool:
    """Whether the caller runs inside `sandbox`, where a pass is no part of training."""
    return _inside.get()


class NeedsOtherRanks(AutopilotError):
    """The model cannot be run by one rank alone."""


class LeavesTrace(Exception):
    """A pass could change something that cannot be put back."""


@contextmanager
def sandbox(
    model: nn.Module, weights: Iterable[Tensor] = (), strict: bool = False
) -> Iterator[None]:
    """Runs eagerly and on this rank alone, then restores all that a pass can change.

    That is the gradients, the generators and whatever `preserve_state` finds. A `strict` one raises
    `LeavesTrace` unless that is everything. Name in `weights` any parameters that will be updated.
    """
    if is_sharded(model):
        raise NeedsOtherRanks("the model is sharded, so one rank cannot run it alone")
    refuse_lazy(model)
    updated = set(weights)
    with ExitStack() as undo:
        undo.callback(_inside.reset, _inside.set(True))
        undo.enter_context(call_hook.inside_call())
        undo.enter_context(loop_hooks.unheard())
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(rng.preserved(parameter.device for parameter in model.parameters()))
        undo.enter_context(without_gradients({*model.parameters(), *updated}))
        # A resume and the checks tell loaded weights from fresh ones by their count of writes.
        undo.enter_context(private.preserve_versions(tuple(updated)))
        if not preserve_state(model.modules(), undo, updated) and strict:
            raise LeavesTrace
        _hide_buffer_writes(model)
        torch.clear_autocast_cache()
        undo.callback(torch.clear_autocast_cache)
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(torch.enable_grad())
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            undo.enter_context(patching.DDP_FORWARD(_without_sync))
            undo.enter_context(_ForbidCollectives())
        yield


@contextmanager
def call_sandbox(model: nn.Module, strict: bool = False) -> Iterator[None]:
    """A `sandbox` in the middle of training, of whose passes no forward hook of ours hears."""
    with sandbox(model, strict=strict), forward_hooks.muted():
        yield


@contextmanager
def loss_sandbox(objects: TrainingObjects) -> Iterator[None]:
    """A `call_sandbox` for a run's own loss function, which may reach beyond the model."""
    if objects.deepspeed is not None:
        raise NeedsOtherRanks("DeepSpeed would take another pass for a part of training")
    with call_sandbox(objects.outer), ExitStack() as undo:
        undo.enter_context(objects.backend.without_gradients(objects.optimized()))
        preserve_state([objects.state], undo)
        yield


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


def _hide_buffer_writes(model: nn.Module) -> None:
    """Keeps the coming passes out of the buffers' version counters, which count the loop's own."""
    for module in model.modules():
        if isinstance(table := private.buffer_table(module), dict):
            table.update({name: b.data for name, b in table.items() if type(b) is Tensor})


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
