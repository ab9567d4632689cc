"""Finds everything that a call to a model can change, and puts it back afterwards.

It starts at the model and follows its data: containers, tensors and generators. Other objects and
variables are followed only if code on the way names them, so a trainer or a tokenizer that the
model merely holds is left alone. The global variables of installed packages are not followed.
"""

import logging
import numbers
import operator
import random
import re
import sys
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
from functools import partial
from itertools import chain
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    FunctionType,
    ModuleType,
    NoneType,
    SimpleNamespace,
    UnionType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autopilot._torch import private, rng
from autopilot._torch.user_code import is_users_module, with_nested

_MOST_OBJECTS = 10_000  # a container with more, such as a data set, is not looked into
_MOST_ARRAY_BYTES = 64 << 20  # a larger NumPy array is not copied

_CONTAINERS = (OrderedDict, dict, list, deque, set, tuple, frozenset)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_DATA = (*_CONTAINERS, *_GENERATORS, Tensor, np.ndarray)
_CONSTANTS = (
    *(NoneType, str, bytes, numbers.Number, range, slice, Enum, PurePath, re.Pattern),
    *(torch.dtype, torch.device, torch.memory_format, torch.finfo, np.generic, np.dtype),
    *(logging.Logger, UnionType),
)
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Event)
_TRANSPARENT_BASES = {*_CONTAINERS, defaultdict, SimpleNamespace, nn.Module, object}
# The methods that run though no code names them.
_IMPLICIT = {"forward", "__iter__", "__next__", "__enter__", "__exit__", "__getattr__"}
_IMPLICIT |= {
    name for name, one in vars(operator).items() if name.startswith("__") and callable(one)
}
# Where methods, properties, partials and decorators keep what they call.
_WRAPPED = ("__self__", "__func__", "__wrapped__", "func", "args", "keywords", "fget", "fset")
_ANY_NAME = "getattr"  # by which the user's code may reach any attribute
_ABSENT = object()


def preserve_state(roots: Iterable[Any], undo: ExitStack, written: Iterable[Tensor] = ()) -> bool:
    """Registers callbacks on `undo` that restore all that calls to `roots` can change.

    Returns False if they can also reach what cannot be restored, such as an iterator, an object
    written in C or one that threads share. Buffers and `written` are copied to the host at once.
    """
    walk = _Walk(undo)
    walk.follow(roots)
    at_once = {*written, *walk.buffers}  # BatchNorm's kernels write without declaring it
    for tensor in at_once:
        if not tensor.is_meta:
            undo.callback(_put_back, tensor, private.unwatched_data(tensor), _host_copy(tensor))
    undo.enter_context(_preserve_on_write(walk.tensors - at_once))
    return walk.restores_all


class _Walk:
    """Visits each object once, and registers what restores it."""

    def __init__(self, undo: ExitStack) -> None:
        self.tensors: set[Tensor] = set()
        self.buffers: list[Tensor] = []
        self.restores_all = True
        self._undo = undo
        self._pending: list[Any] = []
        self._names = set(_IMPLICIT)  # that the code so far uses
        self._once_named: dict[str, list[Callable[[], None]]] = defaultdict(list)
        self._classes: set[type] = set(_TRANSPARENT_BASES)

    def follow(self, roots: Iterable[Any]) -> None:
        seen: dict[int, Any] = {}  # it holds them, so that no id is used again
        self._pending += roots
        while self._pending:
            if id(item := self._pending.pop()) not in seen:
                seen[id(item)] = item
                self._visit(item, type(item))

    def _visit(self, item: Any, kind: type) -> None:
        if kind in _CONTAINERS:
            self._container(item, kind)
        elif issubclass(kind, _CONSTANTS) or str(kind.__module__).startswith("autopilot."):
            return
        elif issubclass(kind, Tensor):
            self.tensors.add(item)
        elif issubclass(kind, _GENERATORS):
            self._generator(item)
        elif kind is np.ndarray and item.nbytes <= _MOST_ARRAY_BYTES:
            self._undo.callback(_refill_array, item, item.copy())
        elif kind is FunctionType:
            self._function(item)
        elif issubclass(kind, type):
            if is_users_module(sys.modules.get(item.__module__)):
                self._class(item)
                self._pending.append(item.__init__)
        elif issubclass(kind, ModuleType):
            self._variables(item, vars(item) if is_users_module(item) else ())
        elif issubclass(kind, weakref.ref):
            self._pending.append(item())
        elif _is_transparent(item):
            self._instance(item, kind)
        elif callable(item) or hasattr(kind, "__get__"):
            self._pending += [getattr(item, name, None) for name in _WRAPPED]
        elif kind is not object:  # which is a mere marker
            self.restores_all = False

    def _container(self, item: Any, base: type) -> None:
        items = _items(base, item)
        objects = [one for one in items if type(one) not in (int, float, bool, str, NoneType)]
        if len(objects) > _MOST_OBJECTS:
            self.restores_all = False
        else:
            self._pending += objects
        if base not in (tuple, frozenset):
            self._undo.callback(_refill, base, item, items)

    def _generator(self, item: Any) -> None:
        if isinstance(item, torch.Generator):
            self._undo.callback(item.set_state, item.get_state())
        elif isinstance(item, np.random.Generator):
            self._undo.callback(setattr, item.bit_generator, "state", item.bit_generator.state)
        elif type(item) is np.random.RandomState and "numpy" not in rng.shared_with_threads():
            self._undo.callback(item.set_state, item.get_state(legacy=False))
        elif type(item) is random.Random and "python" not in rng.shared_with_threads():
            self._undo.callback(item.setstate, item.getstate())
        else:
            self.restores_all = False

    def _instance(self, item: Any, kind: type) -> None:
        attributes = getattr(item, "__dict__", {})
        if issubclass(kind, nn.Module):
            self.buffers += [b for b in private.buffer_table(item).values() if b is not None]
        elif any(issubclass(type(value), _LOCKS) for value in attributes.values()):
            self.restores_all = False  # to put it back would undo another thread's work
            return
        if base := next((base for base in _CONTAINERS if issubclass(kind, base)), None):
            self._container(item, base)
        self._class(kind)
        self._undo.callback(_refill, dict, attributes, _items(dict, attributes))
        for name, value in attributes.items():
            if issubclass(type(value), _DATA):
                self._pending.append(value)
            else:
                for word in (name, _ANY_NAME):
                    self._when_named(word, partial(self._pending.append, value))

    def _class(self, kind: type) -> None:
        for base in set(kind.__mro__) - self._classes:
            self._classes.add(base)
            self._variables(base, vars(base))

    def _variables(self, owner: Any, names: Iterable[str]) -> None:
        for name in list(names):
            self._when_named(name, partial(self._variable, owner, name))

    def _variable(self, owner: Any, name: str) -> None:
        """An attribute of a class, of a Python module or of a function, or a global variable."""
        value = (owner if type(owner) is dict else vars(owner)).get(name, _ABSENT)
        self._undo.callback(_reassign, owner, name, value)
        self._pending.append(value)

    def _function(self, function: FunctionType) -> None:
        home = str(function.__globals__.get("__name__"))
        codes = list(with_nested(function.__code__))
        names = {name for code in codes for name in code.co_names}
        self._pending.append(vars(function).get("__wrapped__"))
        if is_users_module(sys.modules.get(home)):
            for name in names:
                self._variable(function.__globals__, name)
            self._pending += [function.__defaults__, function.__kwdefaults__, vars(function)]
        else:
            names.discard(_ANY_NAME)
        if home.partition(".")[0] not in ("torch", "autopilot"):  # whose closures hold machinery
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            for cell in (cell for name, cell in cells if name != "__class__"):
                with suppress(ValueError):  # it is empty
                    self._undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
                    self._pending.append(cell.cell_contents)
        names |= {text for code in codes for text in code.co_consts if type(text) is str}
        self._names |= names
        for name in names:
            for visit in self._once_named.pop(name, ()):
                visit()

    def _when_named(self, name: str, visit: Callable[[], None]) -> None:
        if name in self._names:
            visit()
        else:
            self._once_named[name].append(visit)


def _is_transparent(item: Any) -> bool:
    """Whether all its state is in its `__dict__` and its items, and none in slots or in C."""
    own = [vars(base) for base in type(item).__mro__ if base not in _TRANSPARENT_BASES]
    hides = (t.get("__slots__") or type(t.get("__new__")) is BuiltinFunctionType for t in own)
    return not any(hides) and (isinstance(item, _CONTAINERS) or hasattr(item, "__dict__"))


def _items(base: Any, container: Any) -> list[Any]:
    """As the built-in `base` holds them, whatever a subclass overrides; keys with values."""
    if base in (dict, OrderedDict):
        return list(chain.from_iterable(base.items(container)))
    return list(base.__iter__(container))


def _refill(base: Any, container: Any, items: list[Any]) -> None:
    """Restores a container's items, but only if they have changed: a thread may be reading it."""
    now = _items(base, container)
    if len(now) == len(items) and all(map(operator.is_, now, items)):
        return
    base.clear(container)
    if base in (dict, OrderedDict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(container, key, value)
    else:
        (set.update if base is set else base.extend)(container, items)


def _reassign(owner: Any, name: str, value: Any) -> None:
    if type(owner) is not dict:
        if vars(owner).get(name) is not value:
            setattr(owner, name, value)
    elif value is _ABSENT:
        owner.pop(name, None)
    else:
        owner[name] = value


def _refill_array(array: np.ndarray, content: np.ndarray) -> None:
    if array.flags.writeable and array.tobytes() != content.tobytes():
        np.copyto(array, content)


def _put_back(tensor: Tensor, data: Tensor, saved: Tensor) -> None:
    # Through `.data`, so that a graph that the user still holds stays valid.
    if tensor.layout != torch.strided:
        tensor.data = saved.to(tensor.device)
        return
    if 0 not in data.stride():  # an expanded tensor cannot be written, by anyone
        data.copy_(saved)
    tensor.data = data


@contextmanager
def _preserve_on_write(tensors: Iterable[Tensor]) -> Iterator[None]:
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
