"""Counts forward passes during a long silence of the loop, which tells validation from a hang."""

import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from autopilot.torch_utils import compat
from autopilot.torch_utils.patching import Patch


class ForwardWatch:
    """One global forward hook for all the watchdogs of a process.

    Such a hook makes `torch.compile` recompile and a strict `torch.export` fail. So it is never
    set beside compiled code, and it is removed as soon as an export begins.
    """

    def __init__(self) -> None:
        self.passes = 0
        self._users: set[int] = set()
        self._hook: Any = None
        self._patch: Patch | None = None
        self._lock = threading.RLock()

    def arm(self, user: object) -> None:
        with self._lock:
            self._users.add(id(user))
            if self._hook is None and not compat.has_compiled():
                module, name = compat.EXPORT_ENTRY
                self._patch = self._patch or Patch(import_module(module), name, self._unhooking)
                self._patch.apply()
                self._hook = register_module_forward_pre_hook(self._count)

    def disarm(self, user: object) -> None:
        with self._lock:
            self._users.discard(id(user))
            if not self._users:
                self._remove_hook()

    def _count(self, module: nn.Module, args: Any) -> None:
        self.passes += 1

    def _unhooking(self, trace: Callable[..., Any]) -> Callable[..., Any]:
        def unhook_and_trace(*args: Any, **kwargs: Any) -> Any:
            self._remove_hook()
            return trace(*args, **kwargs)

        return unhook_and_trace

    def _remove_hook(self) -> None:
        with self._lock:
            if self._hook is not None and self._patch is not None:
                self._hook.remove()
                self._hook = None
                self._patch.revert()


FORWARD_WATCH = ForwardWatch()
