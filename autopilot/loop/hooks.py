"""Hooks on the optimizer and the GradScaler, which let each update be checked before it runs."""

import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from autopilot._torch import loop_hooks, private
from autopilot._torch.stepping import ScalerStep
from autopilot._torch.wrappers import members_of
from autopilot.errors import AutopilotError
from autopilot.loop.signals import InterruptHold, is_within
from autopilot.state.objects import TrainingObjects


class UpdateListener(Protocol):
    """What the hooks ask before each update."""

    def allows_update(self, optimizer: Optimizer, scale: Tensor | None, scaled: bool) -> bool:
        """Whether to apply the update. `scaled` gradients still carry the loss `scale`."""


class UpdateScope(Protocol):
    """What the hooks tell of the start and the end of each update."""

    def enter_update(self) -> None:
        """The optimizer's own `step` is about to run."""

    def exit_update(self) -> None:
        """It has returned or raised."""

    def after_post_hooks(self) -> None:
        """Somebody else's hooks have run since `exit_update`, and are a part of the update."""


def listeners_of(optimizer: Optimizer) -> list[UpdateListener]:
    """Whoever guards this optimizer, or a member of it, now."""
    hooked = filter(private.takes_step_hooks, members_of(optimizer))
    hooks = [hook for one in hooked for hook in private.step_pre_hooks(one)]
    owners = (getattr(hook, "__self__", None) for hook in hooks)
    return [owner._listener for owner in owners if isinstance(owner, UpdateHooks)]


def refuse_if_wrapped(optimizer: Optimizer) -> None:
    if listeners_of(optimizer):
        raise AutopilotError("this optimizer is already wrapped; close its pilot first")


class UpdateHooks(loop_hooks.LoopListener):
    """Asks a listener before each `optimizer.step`, and skips an update that it refuses.

    On an overflow a scaler never calls an ordinary optimizer, so each scaler in use is hooked too.
    The one that steps the optimizer is the run's, whether or not `wrap` was given it.
    """

    def __init__(
        self, objects: TrainingObjects, listener: UpdateListener, scope: UpdateScope
    ) -> None:
        self._objects = objects
        self._optimizers: list[Optimizer] = []
        self._scalers = weakref.WeakSet([objects.scaler] if objects.scaler else [])
        self._listener, self._scope = listener, scope
        self._allowed: bool | None = None  # decided before `optimizer.step` was called
        self._inside: FrameType | None = None  # the call to `optimizer.step` that is under way
        self._hold: InterruptHold | None = None  # on Ctrl-C, for as long as that call lasts
        self._handles: list[Any] = []
        self._last_hook: RemovableHandle | None = None
        self._skip: ExitStack | None = None  # closed when a skipped update ends
        self.add(objects.optimizer)
        loop_hooks.subscribe(self)

    def add(self, optimizer: Optimizer) -> None:
        """Hooks one more optimizer, or each of a group."""
        for one in members_of(optimizer):
            self._optimizers.append(one)
            self._handles.append(one.register_step_pre_hook(self._before))
            self._handles.append(one.register_step_post_hook(self._after))
        for scaler in self._scalers:
            self._hook_scaler(scaler)

    def loss_scaled(self, scaler: GradScaler, loss: Tensor, scaled: Tensor) -> None:
        if scaler not in self._scalers:
            self._scalers.add(scaler)
            self._hook_scaler(scaler)

    def _hook_scaler(self, scaler: GradScaler) -> None:
        for optimizer in self._optimizers:
            ScalerStep.on(scaler).guards[id(optimizer)] = partial(self._scaler_step, scaler)

    @property
    def mid_update(self) -> bool:
        return self._inside is not None

    def remove(self) -> None:
        loop_hooks.unsubscribe(self)
        self._remove_last_hook()
        for handle in self._handles:
            handle.remove()
        for scaler in self._scalers:
            for optimizer in self._optimizers:
                ScalerStep.on(scaler).release(id(optimizer))

    def abandon(self) -> None:
        """Cleans up after an update that raised."""
        self._leave()

    def update(self, allowed: bool) -> None:
        """Runs the optimizers for an update that has been checked already."""
        scaler = self._objects.scaler
        try:
            for optimizer in self._optimizers:
                self._allowed = allowed
                if scaler is None:
                    optimizer.step()
                else:
                    scaler.step(optimizer)
            if scaler is not None:
                scaler.update()
        finally:
            self._allowed = None

    @private.never_compile_below
    def _ask(self, optimizer: Optimizer, scale: Tensor | None, scaled: bool) -> bool:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise AutopilotError(
                "optimizer.step() is being captured in a CUDA graph, whose replays run no hooks; "
                "capture only the forward and backward pass, and step outside the graph"
            )
        return self._listener.allows_update(optimizer, scale, scaled)

    def _scaler_step(
        self,
        scaler: GradScaler,
        step: Callable[..., Any],
        optimizer: Optimizer,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        self._objects.scaler = scaler
        scale, stage = private.loss_scale(scaler), private.scaler_stage(scaler, optimizer)
        if scale is None or stage is OptState.STEPPED:
            return step(optimizer, *args, **kwargs)  # a misuse, which torch explains
        hold = InterruptHold()
        try:
            if self._allowed is None:
                self._allowed = self._ask(optimizer, scale, stage is OptState.READY)
            if self._allowed:
                return step(optimizer, *args, **kwargs)
            # A skipped update says nothing about the scale: a run of bad batches must not ruin it.
            private.mark_stepped_without_overflow(scaler, optimizer)
            return optimizer.step(*args, **kwargs)
        finally:
            self._allowed = None
            hold.release()

    @private.never_compile_below
    def _before(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        caller = sys._getframe(1)
        if self._inside is not None:
            if is_within(caller, self._inside):  # a subclass calls its parent's hooked `step`
                return None
            self.abandon()
        replaced = None
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if callable(closure):  # as Lightning passes: the gradients do not exist until it has run
            replaced = _with_closure_run(closure, args, kwargs)
        self._hold = InterruptHold(caller)
        try:
            allowed = self._allowed
            if allowed is None:
                # Set on a fused optimizer, by a scaler that is not hooked.
                scale = getattr(optimizer, "grad_scale", None)
                allowed = self._ask(optimizer, scale, scale is not None)
            if not allowed:
                self._skip = ExitStack()
                self._skip.enter_context(self._objects.backend.skipped_step(optimizer))
            self._follow_later_hooks(optimizer)
            self._inside = caller
            self._scope.enter_update()
        except BaseException:
            self._leave()
            raise
        return replaced

    @private.never_compile_below
    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._inside is sys._getframe(1):
            self._leave()

    def _follow_later_hooks(self, optimizer: Optimizer) -> None:
        self._remove_last_hook()
        if private.last_step_post_hook(optimizer) != self._after:
            self._last_hook = register_optimizer_step_post_hook(self._after_all)

    @private.never_compile_below
    def _after_all(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._inside is None and optimizer in self._optimizers:
            self._scope.after_post_hooks()

    def _remove_last_hook(self) -> None:
        if self._last_hook is not None:
            self._last_hook.remove()
            self._last_hook = None

    def _leave(self) -> None:
        hold, self._hold, self._inside = self._hold, None, None
        try:
            if self._skip is not None:
                self._skip.close()
                self._skip = None
            self._scope.exit_update()
        finally:
            if hold is not None:
                hold.release()


def _with_closure_run(
    closure: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    with torch.enable_grad():
        results = [closure()]

    def stand_in() -> Any:
        return results.pop() if results else closure()

    if "closure" in kwargs:
        return args, {**kwargs, "closure": stand_in}
    return (args[0], stand_in, *args[2:]), kwargs
