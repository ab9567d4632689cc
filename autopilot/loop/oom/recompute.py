"""Makes a call to a model so that less is kept for the backward pass, with the same gradients."""

import contextlib
import copy
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from enum import Enum
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from autopilot._torch import call_hook, forward_hooks, private, rng
from autopilot._torch.batch_rows import split
from autopilot._torch.patching import around
from autopilot._torch.tensors import children, map_tensors, rebuild, tensors_in
from autopilot.diagnostics.model_state import storage_if_any
from autopilot.engine.overrides import Recomputation
from autopilot.loop.oom.rows import Call, IndependentRows

PLAIN = Recomputation()  # the call as it is

_NESTING = 6  # deep enough for the keys in the layers of a cache among the keywords
_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_TORCHS_TABLES = vars(nn.Module()).keys() - {"training"}  # of parameters, children and hooks
_PLACEHOLDER = torch.empty(0, device="meta")


def run_with(
    remedy: Recomputation, call: Call, rows: IndependentRows | None, mock: bool = False
) -> Any:
    """The output of `call`. `rows` says how its parts are joined, if it is to run in parts.

    A `mock` only takes the same memory: two parts are run, and copies stand for the others.
    """
    if remedy == PLAIN:
        return call.run()
    with _eager():
        if remedy.parts == 1 or rows is None:
            return _run_whole(remedy, call)
        most = -(-call.rows // remedy.parts)
        parts = [call.with_inputs(part) for part, _ in split(call.inputs, call.rows, most)]
        outputs = [_run_part(remedy, part) for part in (parts[-2:] if mock else parts)]
        while len(outputs) < len(parts):
            outputs.append(map_tensors(lambda tensor: tensor.detach().clone(), outputs[1]))
        return rows.join(outputs, parts)


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """The items of the lists of layers in `module`, such as a transformer's or a ResNet's.

    An item that has a list of blocks itself gives those. A single layer has nothing to recompute.
    """
    if isinstance(module, nn.DataParallel):  # its replicas would all call the original's blocks
        return []
    found: list[nn.Module] = []
    for child in module.children():
        inner = blocks_of(child)
        is_block = isinstance(module, _LISTS) and private.child_table(child) and not inner
        found += [child] if is_block else inner
    return list(dict.fromkeys(found))


def _run_part(remedy: Recomputation, part: Call) -> Any:
    if not torch.is_grad_enabled():
        return part.run()
    if remedy.stretches > 1:
        return _run_whole(remedy, part)

    def run(*args: Any, **kwargs: Any) -> Any:
        return _run_whole(remedy, Call(part.module, args, kwargs))

    return _checkpointed(part.module, run, *part.args, **part.kwargs)


def _run_whole(remedy: Recomputation, call: Call) -> Any:
    if remedy.stretches > 1:
        return _Stretches(call, remedy.stretches).run()
    with ExitStack() as stack:
        if remedy.offload:
            stack.enter_context(save_on_cpu())
        for block in blocks_of(call.module) if remedy.blocks else ():
            stack.enter_context(private.call_wrapped(block, around(_checkpointed, block)))
        return call.run()


def _checkpointed(module: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return run(*args, **kwargs)
    tensors = _distinct_tensors((args, kwargs))
    repeatable = _Repeatable(Call(module, args, kwargs), run)
    return checkpoint(repeatable, *tensors, use_reentrant=False, preserve_rng_state=False)


class _Repeatable:
    """A function of a call's tensors that makes the call, and from then on repeats it unnoticed.

    torch's checkpoint restores only its own generators. A repetition here also finds Python's and
    NumPy's, the buffers, the attributes and any cache among the arguments as the call did, and
    leaves them alone. So BatchNorm's statistics are counted once.
    """

    def __init__(self, call: Call, run: Callable[..., Any]) -> None:
        self._first: Call | None = call
        self._run = run
        inputs = call.args, call.kwargs
        # The caller keeps the tensors, which may so be offloaded.
        places = {id(tensor): place for place, tensor in enumerate(_distinct_tensors(inputs))}
        self._places = [places[id(tensor)] for tensor in tensors_in(inputs)]
        self._inputs = _copied(map_tensors(lambda _: _PLACEHOLDER, inputs))
        self._tables = _state_tables(call.module)
        self._state = _cloned(self._tables)
        self._trained = {p: p.requires_grad for p in call.module.parameters()}
        self._devices = [*{t.device for t in (*self._trained, *tensors_in(inputs))}]
        self._autocasts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {device.type for device in self._devices}
            if torch.amp.is_autocast_available(kind)
        ]
        self._draws: dict[str, Any] = {}

    def __call__(self, *tensors: Tensor) -> Any:
        first, self._first = self._first, None
        if first is None:
            return self._repeat(tensors)
        versions = list(map(private.version, tensors))
        with rng.recorded(self._devices) as self._draws:
            output = self._run(*first.args, **first.kwargs)
        if versions != list(map(private.version, tensors)):
            raise RuntimeError("a call that writes to its arguments cannot be repeated")
        return output

    def _repeat(self, tensors: tuple[Tensor, ...]) -> Any:
        places = iter(self._places)
        args, kwargs = map_tensors(lambda _: tensors[next(places)], _copied(self._inputs))
        with ExitStack() as undo:
            for table, then in zip(self._tables, _cloned(self._state), strict=True):
                undo.callback(table.update, table.copy())
                table.update(then)
            for parameter, was_trained in self._trained.items():
                if parameter.requires_grad != was_trained:  # as a GAN's loop freezes and thaws
                    undo.callback(parameter.requires_grad_, not was_trained)
                    parameter.requires_grad_(was_trained)
            for kind, dtype, enabled in self._autocasts:
                undo.enter_context(torch.autocast(kind, dtype, enabled))
            undo.enter_context(rng.replayed(self._draws, self._devices))
            with call_hook.inside_call(), forward_hooks.muted(), _eager():
                return self._run(*args, **kwargs)


class _Saved:
    """Stands for a saved tensor in the graph, and lives as long as the backward pass needs it."""

    def __init__(self, index: int, like: Tensor) -> None:
        self.index, self.shape = index, like.shape
        self.node = private.node_number()
        self.tensor: Tensor | None = None


class _FarEnough(Exception):
    """Ends a repetition that has reached the tensor that is wanted."""


class _Stretches:
    """Keeps only the last stretch of a call's saved tensors, and repeats the call up to the next.

    It needs no blocks, so it serves any model. The price is that each repetition starts afresh.
    """

    _latest: "Callable[[], _Stretches | None]" = lambda: None

    def __init__(self, call: Call, count: int) -> None:
        self._call, self._count = _Repeatable(call, call.module), count
        self._inputs = _distinct_tensors((call.args, call.kwargs))
        self._versions = list(map(private.version, self._inputs))
        self._lasting = [*self._inputs, *call.module.parameters()]
        self._saved: list[weakref.ref[_Saved]] = []
        self._sizes: list[int] = []  # in bytes; 0 for memory that is held anyway
        self._kept: deque[int] = deque()
        self._kept_bytes = self._total_bytes = 0

    def run(self) -> Any:
        # The backward pass comes to a later call first, so only that one's stretch is of use.
        if earlier := _Stretches._latest():
            earlier._release_all()
        _Stretches._latest = weakref.ref(self)
        counted = weakref.WeakSet(s for s in map(storage_if_any, self._lasting) if s is not None)

        def pack(tensor: Tensor) -> _Saved:
            saved, storage = _Saved(len(self._saved), tensor), storage_if_any(tensor)
            self._saved.append(weakref.ref(saved))
            self._sizes.append(0 if storage is None or storage in counted else storage.nbytes())
            self._total_bytes += self._sizes[-1]
            if storage is not None:
                counted.add(storage)
            self._keep(saved.index, tensor, saved.index)
            return saved

        with saved_tensors_hooks(pack, self._unpack):
            return self._call(*self._inputs)

    def _unpack(self, saved: _Saved) -> Tensor:
        if saved.tensor is None:
            self._repeat_up_to(saved)
        if saved.tensor is None or saved.tensor.shape != saved.shape:
            raise RuntimeError("the model's call took another course when it was repeated")
        return saved.tensor

    def _repeat_up_to(self, wanted: _Saved) -> None:
        if self._versions != list(map(private.version, self._inputs)):
            raise RuntimeError("an argument of the model's call was changed before `backward`")
        self._release_all()
        alive = (saved for held in self._saved if (saved := held()) is not None)
        of_node = [saved.index for saved in alive if saved.node == wanted.node]
        indices = iter(range(of_node[-1] + 1))

        def pack(tensor: Tensor) -> None:
            self._keep(index := next(indices), tensor, of_node[0])
            if index == of_node[-1]:
                raise _FarEnough

        hooks = saved_tensors_hooks(pack, lambda _: _PLACEHOLDER)  # this graph is never used
        with contextlib.suppress(_FarEnough), torch.enable_grad(), hooks:
            self._call(*self._inputs)

    def _keep(self, index: int, tensor: Tensor, needed_from: int) -> None:
        if (saved := self._saved[index]()) is not None:
            saved.tensor = tensor.detach()
            self._kept.append(index)
            self._kept_bytes += self._sizes[index]
            # A stretch is at least its share, or one more repetition would be left over.
            while self._kept[0] < needed_from and self._total_bytes <= self._count * (
                self._kept_bytes - self._sizes[self._kept[0]]
            ):
                self._release_oldest()

    def _release_oldest(self) -> None:
        index = self._kept.popleft()
        self._kept_bytes -= self._sizes[index]
        if (saved := self._saved[index]()) is not None:
            saved.tensor = None

    def _release_all(self) -> None:
        while self._kept:
            self._release_oldest()


def _eager() -> Any:
    """A context without compiled code, which saves all its tensors at once or overwrites them."""
    return torch.compiler.set_stance("force_eager") if private.has_compiled() else ExitStack()


def _distinct_tensors(inputs: Any) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors_in(inputs)}.values())


def _state_tables(model: nn.Module) -> list[dict[str, Any]]:
    tables = (t for module in model.modules() for t in (vars(module), private.buffer_table(module)))
    return [table for table in tables if isinstance(table, dict) and table]  # not TorchScript's


def _cloned(tables: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Copies of what a call may change in place. What several modules share stays shared."""

    def clone(value: Any) -> Any:
        if isinstance(value, torch.Generator):
            return value.clone_state()
        if isinstance(value, Tensor):
            return value if value.requires_grad else value.clone()
        return value.copy() if type(value) in (list, dict, set, deque) else value

    kept = [{name: table[name] for name in table.keys() - _TORCHS_TABLES} for table in tables]
    distinct = {id(value): value for table in kept for value in table.values()}
    clones = {key: clone(value) for key, value in distinct.items()}
    return [{name: clones[id(value)] for name, value in table.items()} for table in kept]


def _copied(item: Any, depth: int = _NESTING) -> Any:
    """A copy of containers and plain objects, which shares their tensors and modules."""
    if not depth or callable(item) or isinstance(item, Tensor | Enum | ModuleType):
        return item
    if (parts := children(item)) is not None:
        return rebuild(item, {key: _copied(part, depth - 1) for key, part in parts.items()})
    if not hasattr(item, "__dict__"):
        return item
    made = copy.copy(item)
    vars(made).update({name: _copied(value, depth - 1) for name, value in vars(item).items()})
    return made
