"""Forward hooks that tell of each call to the model, for as long as a check asks for them."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from autopilot._torch import private
from autopilot._torch.forward_hooks import ForwardHooks
from autopilot.state.objects import TrainingObjects

_MAX_PARTS = 16


class ModelCalls:
    """Hooks the root module, or its direct parts if the loop turns out to call only those."""

    def __init__(
        self, objects: TrainingObjects, enter: Callable[[Any], None], leave: Callable[[], None]
    ) -> None:
        self._objects, self._enter, self._leave = objects, enter, leave
        self._hooks = ForwardHooks()
        self._by_parts = False
        self._called = False
        self._depth = 0
        self._thread = 0
        self.paused = False  # during a backward pass, where checkpointing calls modules again

    def between_updates(self, wanted: bool, compiled: bool) -> None:
        """Puts the hooks on or takes them off, for the update to come."""
        self._depth, self.paused = 0, False
        if self._hooks and not (self._called or self._by_parts):
            self._by_parts = True
            self._hooks.close()
        if not wanted:
            self._hooks.close()
        elif not self._hooks:
            self._thread = threading.get_ident()
            for module in self._targets(compiled):
                with contextlib.suppress(RuntimeError):  # some modules refuse hooks
                    self._hooks.after(module, self._after)
                    self._hooks.before(module, self._before)

    def close(self) -> None:
        self._hooks.close()

    def _targets(self, compiled: bool) -> list[nn.Module]:
        outer, model = self._objects.outer, self._objects.model
        # The wrapper that `torch.compile` returns runs its own hooks outside the graph.
        if private.COMPILED_CHILD in private.child_table(outer) or isinstance(
            outer, nn.DataParallel
        ):
            return [outer]
        # A hook on this layer, or on any of its parts, turns off its fused evaluation.
        if compiled or isinstance(model, nn.TransformerEncoderLayer):
            return []
        modules = list(_parts(model))[:_MAX_PARTS] if self._by_parts else [model]
        return [module for module in modules if not isinstance(module, nn.TransformerEncoderLayer)]

    def _before(self, args: Any, kwargs: Any) -> None:
        if not self.paused and threading.get_ident() == self._thread:
            self._called = True
            self._depth += 1
            if self._depth == 1:
                self._enter((args, kwargs))

    def _after(self, output: Any) -> None:
        if self._depth and not self.paused and threading.get_ident() == self._thread:
            self._depth -= 1
            if not self._depth:
                self._leave()


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _parts(child)
        else:
            yield child
