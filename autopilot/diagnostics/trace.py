"""Records the minimum and maximum of each activation and gradient, in execution order."""

import inspect
import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from autopilot._torch import loop_hooks
from autopilot._torch.forward_hooks import ForwardHooks
from autopilot._torch.tensors import extremes, named_tensors, read_all
from autopilot._torch.wrappers import is_compiled, named_modules
from autopilot.diagnostics.tensor_stats import dtype_name, values

MAX_EVENTS = 20_000
_EVENTS_A_MODULE = 4  # its input, its output, and two backward operations
MAX_TENSORS = 8  # for each call: a model may return every layer's cache

Place = Literal["input", "output", "gradient"]


@dataclass(slots=True)
class TraceEvent:
    """The extremes of a module's inputs or outputs, or of one backward operation's results."""

    place: Place
    module: str | None  # None is outside the model, where the loss is computed
    caller: str | None  # the module that called `module`
    names: list[str]  # of the tensors, or of the operation
    dtype: str
    extremes: list[Any]  # pairs of low and high, on the device until `Trace.read`

    @property
    def peak(self) -> float:
        ends = (abs(end) for pair in self.extremes for end in pair if math.isfinite(end))
        return float(max(ends, default=0.0))

    @property
    def severity(self) -> int:
        """0 if finite, 1 for -inf alone (masks do that on purpose), 2 for NaN or +inf."""
        return max(_severity(*pair) for pair in self.extremes)

    @property
    def worst(self) -> str:
        ranks = [(_severity(low, high), max(-low, high)) for low, high in self.extremes]
        return self.names[ranks.index(max(ranks))]


def _severity(low: float, high: float) -> int:
    if math.isnan(high) or high == math.inf:
        return 2
    return int(low == -math.inf and high != 0)


def can_trace(model: nn.Module) -> bool:
    """Not a compiled model, nor one with so many modules that a step's events would not be kept."""
    return not is_compiled(model) and len(named_modules(model)) * _EVENTS_A_MODULE <= MAX_EVENTS


class Trace(loop_hooks.LoopListener):
    """Hooks that record events. They keep two scalars a tensor, on the device until `read`."""

    def __init__(self, model: nn.Module) -> None:
        self._events: deque[TraceEvent] = deque(maxlen=MAX_EVENTS)
        self._previous = self._events
        self._calls: list[str] = []
        self._recording = False
        self._hooks = ForwardHooks()
        for name, module in named_modules(model).items():
            self._hooks.before(module, partial(self._enter, name, module))
            self._hooks.after(module, partial(self._leave, name))

    def close(self) -> None:
        self._hooks.close()
        loop_hooks.unsubscribe(self)

    def next_step(self) -> None:
        self._previous, self._events = self._events, deque(maxlen=MAX_EVENTS)

    def read(self) -> list[TraceEvent]:
        """The latest step's events, with their extremes as floats."""
        events = list(self._events or self._previous)
        unread = [event for event in events if isinstance(event.extremes[0], Tensor)]
        read = iter(read_all([pair for event in unread for pair in event.extremes]))
        for event in unread:
            event.extremes = [tuple(next(read)) for _ in event.extremes]
        return events

    def follow_loss(self, loss: Tensor) -> None:
        """Also records the backward operations between `loss` and the model."""
        self._hook_new_nodes([loss], None)

    def follow_backward_calls(self) -> None:
        """From now on, also follows each loss that the loop calls `backward` on."""
        loop_hooks.subscribe(self)

    def before_backward(self, tensors: Sequence[Any]) -> None:
        if self._events:  # else it is another model's loss
            self._hook_new_nodes([t for t in tensors if isinstance(t, Tensor)], None)

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        caller = self._calls[-1] if self._calls else None
        self._calls.append(name)
        if caller is None:
            self._recording = module.training or torch.is_grad_enabled()  # not validation
        if self._recording:
            given = zip(_argument_names(module, len(args), caller), args, strict=False)
            found = [t for key, arg in (*given, *kwargs.items()) for t in named_tensors(arg, key)]
            self._record("input", name, caller, found)
            self._hook_new_nodes((tensor for _, tensor in found), caller)

    def _leave(self, name: str, output: Any) -> None:
        if self._calls and self._calls[-1] == name:
            self._calls.pop()
        if not self._recording:
            return
        caller = self._calls[-1] if self._calls else None
        found = list(named_tensors(output, "output"))
        self._record("output", name, caller, found)
        self._hook_new_nodes((tensor for _, tensor in found), name)
        if caller is None:
            for _, tensor in found:
                if tensor.grad_fn is not None:
                    tensor.register_hook(lambda grad: self._backward(None, "", (grad,)))

    def _hook_new_nodes(self, tensors: Iterable[Tensor], owner: str | None) -> None:
        """Hooks the autograd nodes behind `tensors` that have no hook yet, as `owner`'s.

        Unlike a module's backward hook, this allows in-place activations and names the operation.
        """
        pending: list[Node | None] = [tensor.grad_fn for tensor in tensors]
        mark = id(self)
        while pending:
            node = pending.pop()
            if node is None or hasattr(node, "variable") or mark in node.metadata:  # type: ignore[operator]
                continue
            node.metadata[mark] = True  # type: ignore[index]
            node.register_hook(partial(self._backward, owner, node.name()))
            pending.extend(following for following, _ in node.next_functions)

    def _backward(self, owner: str | None, operation: str, grads: Any, *_: Any) -> None:
        if self._hooks:
            try:
                self._record("gradient", owner, None, [(operation, grad) for grad in grads])
            except Exception:  # an exotic tensor must not end training
                return

    def _record(
        self, place: Place, module: str | None, caller: str | None, found: list[tuple[str, Any]]
    ) -> None:
        floats = ((n, values(t)) for n, t in found if t is not None and t.is_floating_point())
        kept = list(islice(((n, t) for n, t in floats if t.numel()), MAX_TENSORS))
        if kept:
            ends = [extremes(tensor) for _, tensor in kept]
            names = [name for name, _ in kept]
            self._events.append(
                TraceEvent(place, module, caller, names, dtype_name(kept[0][1]), ends)
            )


def _argument_names(module: nn.Module, count: int, caller: str | None) -> list[str]:
    names = []
    if caller is None:  # only the model's own arguments are ever shown
        declared = inspect.signature(module.forward).parameters.values()
        names = [p.name for p in declared if p.kind is p.POSITIONAL_OR_KEYWORD]
    return names + [f"args[{index}]" for index in range(len(names), count)]


def first_non_finite(events: list[TraceEvent]) -> int | None:
    """The index of the event that began the non-finite values, ignoring a mask's -inf."""
    severities = [event.severity for event in events]
    if 2 in severities:
        index = severities.index(2)
    elif severities and severities[-1]:
        index = len(events) - 1
    else:
        return None
    while index and severities[index - 1]:
        index -= 1
    return index
