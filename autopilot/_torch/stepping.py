"""The patches of `optimizer.step` and `scaler.step`, by which an update can be skipped.

torch offers no way to cancel an update from a pre-hook. Clearing the gradients is not enough: some
optimizers crash on a missing gradient, and others take it for zero and move the weights by their
momentum. Replacing `optimizer.step` would miss a call that is under way, or that a scheduler or
the loop has bound. So the body is swapped where torch's wrapper looks it up, for the one call.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any

from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from autopilot._torch import patching, private

_lock = threading.Lock()


@contextlib.contextmanager
def step_bypassed(optimizer: Optimizer) -> Iterator[bool]:
    """A context in which `optimizer.step` runs only its hooks and its closure.

    Yields False where torch's wrapper is hidden or has changed, so that the body still runs.
    """
    cells = _step_bodies(optimizer)
    if not cells:
        kind = type(optimizer)
        patching.warn_runs(
            f"the body of {kind.__name__}.step cannot be reached, so a skipped update runs it "
            "without gradients",
            protects=not kind.__module__.startswith("torch."),  # torch's own then move nothing
        )
    with contextlib.ExitStack() as undo:
        for cell in cells:
            undo.enter_context(_bypassed(cell, optimizer))
        yield bool(cells)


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


class ScalerStep:
    """Stands in for one scaler's `step`, which after an overflow never calls the optimizer.

    A scaler may serve several optimizers. Each has its guard, which is called with the real
    `step` and its arguments.
    """

    def __init__(self, scaler: GradScaler) -> None:
        self._scaler, self._step = scaler, scaler.step
        self.guards: dict[int, Callable[..., Any]] = {}  # by the optimizer's id
        self._patch = patching.Patch(scaler, "step", lambda _: self)
        self._patch.apply()

    @classmethod
    def on(cls, scaler: GradScaler) -> "ScalerStep":
        step = vars(scaler).get("step")
        return step if isinstance(step, cls) else cls(scaler)

    def __call__(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        guard = self.guards.get(id(optimizer))
        if guard is None:
            return self._step(optimizer, *args, **kwargs)
        return guard(self._step, optimizer, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._scaler, "step")  # a copy of the scaler is an unhooked one

    def release(self, optimizer_id: int) -> None:
        self.guards.pop(optimizer_id, None)
        if not self.guards:
            self._patch.revert()
