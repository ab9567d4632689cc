"""Forward hooks that tell of each call to the model, for as long as a check asks for them."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autopilot._torch import private
from autopilot._torch.forward_hooks import ForwardHooks
from autopilot._torch.tensors import tensors_in
from autopilot._torch.wrappers import wrapper_chain

_MAX_PARTS = 16
_MAX_LEVEL = 2  # as when a LightningModule calls `self.model.encoder`


@dataclass(frozen=True, slots=True)
class FinishedCall:
    """A finished call to the model, or to one of its parts."""

    module: nn.Module  # without its wrappers
    inputs: Any  # the arguments and the keywords
    outputs: list[Tensor]  # none if it raised
    autocast: dict[str, torch.dtype]  # by the type of device, where it was on


class ModelCalls:
    """Hooks the root module, or its parts if the loop turns out to call only those."""

    def __init__(
        self,
        outer: nn.Module,
        enter: Callable[[nn.Module, Any], None],
        leave: Callable[[FinishedCall], None],
    ) -> None:
        self._outer, self._enter, self._leave = outer, enter, leave
        self._hooks = ForwardHooks()
        self._level = 0  # of the hooked modules, below the root
        self._called = False
        self._inputs: list[Any] = []  # of the calls that are under way
        self._thread = 0
        self.paused = False  # during a backward pass, where checkpointing calls modules again

    def between_updates(self, wanted: bool, compiled: bool) -> None:
        """Puts the hooks on or takes them off, for the update to come."""
        self._inputs, self.paused = [], False
        if self._hooks and not self._called and self._level < _MAX_LEVEL:
            self._level += 1
            self._hooks.close()
        if not wanted:
            self._hooks.close()
        elif not self._hooks:
            self._hook(self._targets(compiled))

    def hook_root_and_parts(self) -> None:
        """For a single pass, before which it cannot be known which of them are called."""
        self._hook([self._outer, *_parts(self._outer)])

    def close(self) -> None:
        self._hooks.close()

    def _hook(self, modules: list[nn.Module]) -> None:
        self._thread = threading.get_ident()
        for module in modules:
            *_, plain = wrapper_chain(module)
            with contextlib.suppress(RuntimeError):  # some modules refuse hooks
                self._hooks.after(module, partial(self._after, plain))
                self._hooks.before(module, partial(self._before, plain))

    def _targets(self, compiled: bool) -> list[nn.Module]:
        *wrappers, model = wrapper_chain(self._outer)
        for wrapper in wrappers:
            # The wrapper that `torch.compile` returns runs its own hooks outside the graph.
            is_compiled = private.COMPILED_CHILD in private.child_table(wrapper)
            if is_compiled or isinstance(wrapper, nn.DataParallel):
                return [wrapper]
        # A hook on this layer, or on any of its parts, turns off its fused evaluation.
        if compiled or isinstance(model, nn.TransformerEncoderLayer):
            return []
        modules = [model]
        for _ in range(self._level):
            modules = [part for module in modules for part in _parts(module)][:_MAX_PARTS]
        return [module for module in modules if not isinstance(module, nn.TransformerEncoderLayer)]

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self.paused and threading.get_ident() == self._thread:
            self._called = True
            self._inputs.append((args, kwargs))
            if len(self._inputs) == 1:
                self._enter(module, (args, kwargs))

    def _after(self, module: nn.Module, output: Any) -> None:
        if self._inputs and not self.paused and threading.get_ident() == self._thread:
            inputs = self._inputs.pop()
            if not self._inputs:
                outputs = tensors_in(output)
                devices = {tensor.device.type for tensor in outputs} - {"meta"}
                cast = {d: torch.get_autocast_dtype(d) for d in devices if _autocasts(d)}
                self._leave(FinishedCall(module, inputs, outputs, cast))


def _autocasts(device: str) -> bool:
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _parts(child)
        else:
            yield child
