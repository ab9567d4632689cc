"""The seam at a model's call: a hook that can catch the call's error, and make the call anew.

A forward hook can do neither. This one takes the place that torch keeps for a module's compiled
call, on the module's class. So the module itself is unchanged: its copies and pickles hold nothing
of ours, and `torch.compile`, export and TorchScript, which never look there, see the plain module.
"""

import contextlib
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from autopilot._torch import private
from autopilot._torch.patching import Listeners, Patch


class CallListener(ABC):
    """Takes part in the outermost calls to the modules that it claims.

    Its methods must be marked `never_compile_below`, since compiled code may be the caller.
    """

    hooked: frozenset[type] = frozenset()  # the classes whose calls it hears of
    hears_output = False  # of the call that is under way

    @abstractmethod
    def claims(self, module: nn.Module) -> bool:
        """If not, the calls that `module` makes to others count as outermost."""

    @abstractmethod
    def before_call(self, module: nn.Module, args: Any, kwargs: Any) -> bool:
        """Whether the call is to run as it is. If not, `run_call` makes it."""

    @abstractmethod
    def after_call(self, output: Any) -> None:
        """The call has returned, and `hears_output` is set."""

    @abstractmethod
    def takes_over(self, error: Exception) -> bool:
        """The call has raised. Whether `run_call` is to make it again."""

    @abstractmethod
    def run_call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Returns the call's output. Calls to modules from here on run as they are."""


class _Thread(threading.local):
    in_call = False


_thread = _Thread()
_patches: dict[type, Patch] = {}
_call_awaited = False
awaited_calls = 0  # that have come


def subscribe(listener: CallListener, classes: Iterable[type]) -> None:
    """Has `listener`, which is held weakly, hear of the calls to modules of just these classes."""
    listener.hooked = frozenset(classes)
    _listeners.add(listener)


def unsubscribe(listener: CallListener) -> None:
    _listeners.remove(listener)


def await_call(wanted: bool = True) -> None:
    """From any thread: hooks all modules until one is called, which `awaited_calls` then counts.

    A global forward hook would not do. Compiled code depends on those, and a compilation fails if
    one is removed while it is under way.
    """
    global _call_awaited
    with _listeners.lock:
        _call_awaited = wanted
        _patch_classes()


def around_compiled(module: nn.Module) -> Patch:
    """The hook for a module that `module.compile()` has given a compiled call of its own."""
    return private.call_wrapped(module, lambda call: partial(_hook(call), module))


@contextlib.contextmanager
def inside_call() -> Iterator[None]:
    """A context in which this thread's calls to modules are not outermost."""
    before, _thread.in_call = _thread.in_call, True
    try:
        yield
    finally:
        _thread.in_call = before


def _patch_classes() -> None:
    wanted = {kind for listener in _listeners for kind in listener.hooked}
    if _call_awaited:
        wanted.add(nn.Module)
    for kind in _patches.keys() - wanted:
        if patch := _patches.pop(kind, None):  # a listener may be collected meanwhile
            patch.revert()
    for kind in wanted - _patches.keys():
        _patches[kind] = private.call_patch(kind, lambda _: _hook(None))
        _patches[kind].apply()


_listeners = Listeners[CallListener](on_change=_patch_classes)
if hasattr(os, "register_at_fork"):  # a watchdog's thread may hold the lock at that moment
    os.register_at_fork(after_in_child=lambda: setattr(_listeners, "lock", threading.RLock()))


def _hook(compiled: Callable[..., Any] | None) -> Callable[..., Any]:
    def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        call = compiled or private.uncompiled_call(module)
        if torch.compiler.is_compiling():
            return call(*args, **kwargs)
        if _call_awaited:
            _count_call()
        if _thread.in_call or (listener := _listener_of(module)) is None:
            return call(*args, **kwargs)
        _thread.in_call = True
        try:
            if has_run := listener.before_call(module, args, kwargs):
                try:
                    output = call(*args, **kwargs)
                except Exception as error:
                    if not listener.takes_over(error):
                        raise
                    has_run = False
            if not has_run:
                output = listener.run_call(module, args, kwargs)
            if listener.hears_output:
                listener.after_call(output)
            return output
        finally:
            _thread.in_call = False

    return private.never_compile(call_module)


@private.never_compile_below
def _count_call() -> None:
    global awaited_calls
    awaited_calls += 1
    await_call(False)


@private.never_compile_below
def _listener_of(module: nn.Module) -> CallListener | None:
    if private.in_backward() or private.is_tracing():
        return None
    for held in reversed(_listeners.held):  # the newest run first
        if (listener := held()) is not None and listener.claims(module):
            return listener
    return None
