"""Read-only forward hooks that never raise and are left out of a model's copies and exports."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from autopilot._torch import private
from autopilot._torch.patching import Patch

_muted_threads: set[int] = set()


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """A context in which no such hook hears of this thread's passes, which are autopilot's own."""
    added = {threading.get_ident()} - _muted_threads  # none, inside another such context
    _muted_threads.update(added)
    try:
        yield
    finally:
        _muted_threads.difference_update(added)


class ForwardHooks:
    """A set of read-only forward hooks that are removed together."""

    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []

    def __bool__(self) -> bool:
        return bool(self._handles)

    def before(self, module: nn.Module, callback: Callable[[Any, Any], None]) -> None:
        """Calls `callback(args, kwargs)` as `module` is entered."""
        if not isinstance(module, torch.jit.ScriptModule):
            self._keep(module.register_forward_pre_hook(_SafeHook(callback), with_kwargs=True))

    def after(self, module: nn.Module, callback: Callable[[Any], None]) -> None:
        """Calls `callback(output)` as `module` is left; with None if it raised."""
        if not isinstance(module, torch.jit.ScriptModule):
            hook = _SafeHook(lambda _args, output: callback(output))
            self._keep(module.register_forward_hook(hook, always_call=True))

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
            for table in _tables(handle):
                _HiddenHooks.over(table).release(handle.id)
        self._handles.clear()

    def _keep(self, handle: RemovableHandle) -> None:
        self._handles.append(handle)
        for table in _tables(handle):
            _HiddenHooks.over(table).ids.add(handle.id)


class _SafeHook:
    """Calls a callback in eager mode only, and swallows its errors."""

    def __init__(self, callback: Callable[..., None]) -> None:
        self._callback = callback

    def __call__(self, _module: nn.Module, *seen: Any) -> None:
        if torch.compiler.is_compiling():
            return
        with contextlib.suppress(Exception):  # an exotic tensor must not end training
            if not private.is_tracing() and threading.get_ident() not in _muted_threads:
                self._callback(*seen)


class _HiddenHooks:
    """Overrides two methods of a module's hook dict, so that copies of it omit our hooks.

    A call finds its hooks with `items`. Copies and pickles use `__reduce_ex__`, and TorchScript
    and quantization use `values`. A subclass in the dict's place would orphan the user's handles.
    """

    def __init__(self, table: dict[int, Any]) -> None:
        self.ids: set[int] = set()
        self._table = table
        self._patches = contextlib.ExitStack()
        self._patches.enter_context(Patch(table, "values", lambda _: self._values))
        self._patches.enter_context(Patch(table, "__reduce_ex__", lambda _: self._reduce))

    @classmethod
    def over(cls, table: dict[int, Any]) -> "_HiddenHooks":
        hidden = getattr(table.values, "__self__", None)
        return hidden if isinstance(hidden, cls) else cls(table)

    def release(self, hook_id: int) -> None:
        self.ids.discard(hook_id)
        if not self.ids:
            self._patches.close()

    def _user_hooks(self) -> dict[int, Any]:
        return {key: hook for key, hook in self._table.items() if key not in self.ids}

    def _values(self) -> Any:
        return self._user_hooks().values()

    def _reduce(self, _protocol: int) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self._user_hooks().items())


def _tables(handle: RemovableHandle) -> list[Any]:
    tables = (ref() for ref in (handle.hooks_dict_ref, *handle.extra_dict_ref))
    return [table for table in tables if isinstance(table, OrderedDict)]
