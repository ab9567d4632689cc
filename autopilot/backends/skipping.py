"""Skips an optimizer's update from inside its pre-hook, where torch offers no way to cancel it.

Clearing the gradients is not enough: some optimizers crash on a missing gradient, and others take
it for zero and move the weights by their momentum. Replacing `optimizer.step` would miss a call
that is under way, or that a scheduler or the loop has bound. So the body is swapped where torch's
wrapper looks it up, for the length of the one call.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any

from torch.optim import Optimizer

from autopilot._torch import private
from autopilot.state.optimizer_state import parameters_of

_lock = threading.Lock()


@contextlib.contextmanager
def skipped_step(optimizer: Optimizer) -> Iterator[None]:
    """Zeroes the gradients in place. Meanwhile `optimizer.step` runs only its hooks and closure.

    The tensors stay, since a CUDA graph or a flat buffer goes on writing to them.
    """
    gradients = [(p, p.grad) for p in parameters_of(optimizer) if p.grad is not None]
    for _, gradient in gradients:
        gradient.detach().zero_()
    with contextlib.ExitStack() as undo:
        cells = _step_bodies(optimizer)
        for cell in cells:
            undo.enter_context(_bypassed(cell, optimizer))
        if not cells:  # other code has hidden torch's wrapper, so the body runs, with nothing to do
            for parameter, gradient in gradients:
                undo.callback(setattr, parameter, "grad", gradient)
                parameter.grad = None
        yield


def _step_bodies(optimizer: Optimizer) -> list[CellType]:
    """Those of the optimizer's class and of its parents, behind any decorators."""
    cells = {}
    for owner in (optimizer, *type(optimizer).__mro__):
        step = vars(owner).get("step")
        while step is not None:
            if (cell := private.step_body(step)) is not None:
                cells[id(cell)] = cell
            step = getattr(step, "__wrapped__", None)
    return list(cells.values())


class _Bypass:
    """Stands in for a class's `step`, which other threads' optimizers may call meanwhile."""

    def __init__(self, body: Callable[..., Any]) -> None:
        self.body = body
        self.skipped: set[int] = set()  # optimizers, by id
        private.never_compile(_Bypass.__call__)

    def __call__(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if id(optimizer) not in self.skipped:
            return self.body(optimizer, *args, **kwargs)
        closure = kwargs.get("closure") or (args[0] if args else None)
        return closure() if callable(closure) else None


@contextlib.contextmanager
def _bypassed(cell: CellType, optimizer: Optimizer) -> Iterator[None]:
    with _lock:
        if not isinstance(cell.cell_contents, _Bypass):
            cell.cell_contents = _Bypass(cell.cell_contents)
        bypass = cell.cell_contents
        bypass.skipped.add(id(optimizer))
    try:
        yield
    finally:
        with _lock:
            bypass.skipped.discard(id(optimizer))
            if not bypass.skipped:
                cell.cell_contents = bypass.body
