"""The backend for plain torch: `.grad`, `optimizer.state`, step hooks and a GradScaler.

It serves DDP, FSDP2, tensor parallelism and ZeroRedundancyOptimizer too, which keep to those.
"""

import contextlib
import math
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from operator import attrgetter, is_, is_not
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from autopilot._torch import loop_hooks, private
from autopilot._torch.stepping import ScalerStep, step_bypassed
from autopilot._torch.tensors import (
    are_tiny,
    chunks,
    extremes,
    joined_norms,
    read_all,
    total_norm,
    without_gradients,
)
from autopilot._torch.wrappers import delegates_of, members_of, parameters_of
from autopilot.backends import optimizer_state as states
from autopilot.backends.base import (
    Backend,
    GradientMarks,
    Gradients,
    Layout,
    UpdateHooks,
    UpdateListener,
)
from autopilot.errors import AutopilotError
from autopilot.signals import InterruptHold, is_within

# A rollback leaves these group values alone, since the schedule stays on the loop's clock.
_SCHEDULED = {"params", "param_names", "lr", "initial_lr", "momentum", "betas", "weight_decay"}
_SQUARES_OVERFLOW = 1e18  # the square of a larger norm is near the limit of float32
_ORDINARY_DTYPES = (torch.float32, torch.float64, torch.bfloat16)
_grad = attrgetter("grad")
_is_present = partial(is_not, None)
_is_sparse = attrgetter("is_sparse")


class TorchObjects(Protocol):
    """The part of `TrainingObjects` that this backend reads."""

    optimizer: Optimizer
    scaler: GradScaler | None
    norm_by_group: bool

    def named_parameters(self) -> dict[str, Tensor]: ...


class TorchBackend(Backend):
    """Reads the optimizer and the scaler from `objects` each time, since either may come late."""

    def __init__(self, objects: TorchObjects) -> None:
        self._objects = objects

    def parameters(self) -> list[Tensor]:
        return parameters_of(self._objects.optimizer)

    def adopt_weights(self) -> None:
        """The optimizer steps the model's own."""

    def gradients(self, layout: Layout, member: Optimizer | None = None) -> Gradients:
        return TorchGradients(self._objects, layout, member)

    # No method of our own, since it is called for each parameter.
    gradient = staticmethod(_grad)  # type: ignore[assignment]

    def gradient_marks(self, parameters: Iterable[Tensor]) -> GradientMarks:
        marks: GradientMarks = []
        for parameter in parameters:
            if (grad := parameter.grad) is None:
                marks.append(None)
            else:
                data = grad if type(grad) is Tensor else private.local(grad)
                marks.append((id(grad), private.version(data)))
        return marks

    def without_gradients(self, parameters: Iterable[Tensor]) -> AbstractContextManager[None]:
        return without_gradients(parameters)

    def own_gradients(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters if private.has_compiled() else ():
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()

    def drop_gradients(self) -> None:
        self._objects.optimizer.zero_grad()

    def hook_updates(self, listener: UpdateListener) -> UpdateHooks:
        return TorchHooks(self._objects, listener)

    @property
    def optimizer_state(self) -> Mapping[Tensor, dict[str, Any]]:
        return self._objects.optimizer.state

    def state_view(self, parameters: Mapping[str, Tensor]) -> dict[str, Any]:
        optimizer = self._objects.optimizer
        return {
            "optimizer": states.state_by_name(optimizer, parameters),
            "delegates": {
                name: states.state_by_name(delegate, parameters)
                for name, delegate in delegates_of(optimizer).items()
            },
            "groups": [
                {key: value for key, value in group.items() if key not in _SCHEDULED}
                for group in optimizer.param_groups
            ],
            "scaler": self._scaler_state(),
        }

    def restore_state(self, parameters: Mapping[str, Tensor], saved: dict[str, Any]) -> None:
        optimizer = self._objects.optimizer
        states.restore_group_values(optimizer, saved["groups"])
        states.restore_by_name(optimizer, parameters, saved["optimizer"])
        delegates = delegates_of(optimizer)
        for name, state in saved.get("delegates", {}).items():
            # In a snapshot of 0.1, the optimizer that is now guarded may be its wrapper's delegate.
            states.restore_by_name(delegates.get(name, optimizer), parameters, state)
        # A snapshot from before the first scaled loss has no scale, and the present one stays.
        for live, value in zip(self._scaler_state(), saved["scaler"], strict=True):
            if live is not None and value is not None:
                live.copy_(value)

    def state_dict(self) -> dict[str, Any]:
        return states.local_state_dict(self._objects.optimizer)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        states.load_state_dict(self._objects.optimizer, saved)

    def loss_scale(self) -> Tensor | None:
        scaler = self._objects.scaler
        return None if scaler is None else private.loss_scale(scaler)

    def set_loss_scale(self, scale: float | None) -> None:
        scaler, (live, growth) = self._objects.scaler, self._scaler_state()
        if scaler is not None and live is not None and growth is not None:
            live.fill_(scale or max(private.initial_loss_scale(scaler), 1.0))
            growth.zero_()

    def gradients_are_scaled(self, member: Optimizer | None = None) -> bool:
        if (scaler := self._objects.scaler) is None:
            return False
        return private.scaler_stage(scaler, member or self._objects.optimizer) is OptState.READY

    def _scaler_state(self) -> list[Tensor | None]:
        """The live scale, and the count of updates since it last changed."""
        if (scaler := self._objects.scaler) is None:
            return [None, None]
        return [private.loss_scale(scaler), private.growth_tracker(scaler)]


class TorchGradients(Gradients):
    """Takes the norms of the `.grad` tensors once, for both the measurement and the clip."""

    def __init__(self, objects: TorchObjects, layout: Layout, member: Optimizer | None) -> None:
        self._objects, self._layout, self._member = objects, layout, member
        self._listed: list[Tensor] = []  # the optimizer's parameters, in its order
        self._parameters: list[Tensor] = []
        self._copies: list[int] = []  # for each, the ranks that count it towards the norm
        self._comparisons = 0  # that the layout had made when those were counted
        self._uniform = False  # plain parameters of one ordinary dtype, on one device
        self._tiny = False  # if so, whether they are measured together
        self._grads: list[Tensor] = []
        self._norms: list[Tensor] = []
        self._had_grads = False
        self._ever_had_grad: set[int] = set()
        self._never_had_grad: list[Tensor] = []

    def collect(self) -> list[Tensor]:
        held: list[Tensor] = []
        for group in (self._member or self._objects.optimizer).param_groups:
            held += group["params"]
        same = len(held) == len(self._listed) and all(map(is_, held, self._listed))
        if not same or self._comparisons != self._layout.comparisons:
            self._list_parameters(held)
        grads = self._grads = list(filter(_is_present, map(_grad, self._parameters)))
        self.grew = False
        if self._never_had_grad:
            self._notice_first_gradients()
        self.plain = self._uniform and True not in map(_is_sparse, grads)
        self._norms = []
        return grads

    def norms(self) -> list[Tensor]:
        grads = self._grads
        if self._norms or not grads:
            return self._norms
        if self.plain:
            self._norms = list(private.foreach_norm(grads))
        else:
            pairs = zip(self._parameters, self._copies, strict=True)
            counted = [(_counted(p.grad, p), copies) for p, copies in pairs if p.grad is not None]
            self._norms = [total_norm([v for v, _ in counted], [copies for _, copies in counted])]
        return self._norms

    def partial_norms(self) -> list[Tensor]:
        joins = self._tiny and self.plain and self._grads
        return joined_norms(self._grads) if joins else self.norms()

    def exact_norm(self, measured: float) -> float:
        values = [chunk for grad in self._grads for chunk in chunks(_local_values(grad))]
        ends = [abs(end) for pair in read_all([*map(extremes, values)]) for end in pair]
        if not ends or not all(map(math.isfinite, ends)):
            return measured
        largest: float = max(ends)
        if not largest:  # the overflow came from another rank's term of a partial gradient
            return measured
        squares = sum(read_all([(v / largest).abs().float().square().sum() for v in values]))
        return largest * math.sqrt(squares)

    def clip(self, limit: float, norm: float, scale: float, whole: bool) -> None:
        """With the `whole` norm, it gives the bits of `clip_grad_norm_(model.parameters())`."""
        norm *= self._layout.own_share
        if not 0.98 * limit - 1e-6 < norm < math.inf or not self.norms():  # bfloat16 rounds by 1%
            return
        factor: Tensor | float = min(1.0, limit / (norm + 1e-6))
        if whole and self._layout.has_whole_gradient and norm * scale < _SQUARES_OVERFLOW:
            total = torch.linalg.vector_norm(torch.stack(self._norms))
            factor = (limit / ((total if scale == 1 else total / scale) + 1e-6)).clamp(max=1.0)
        if self.plain:
            private.foreach_mul_(self._grads, factor)
            return
        for grad in map(private.local, self._grads):
            grad.mul_(factor.to(grad.device) if isinstance(factor, Tensor) else factor)

    def release(self) -> None:
        self._grads = []

    def _list_parameters(self, held: list[Tensor]) -> None:
        named = self._objects.named_parameters()
        optimized = set(map(id, held))
        self._parameters = [p for p in named.values() if id(p) in optimized]
        if self._objects.norm_by_group:
            self._parameters = held
        names = {id(p): name for name, p in named.items()}
        self._copies = [self._layout.copies_of(p, names.get(id(p), "")) for p in self._parameters]
        self._ever_had_grad &= optimized  # a new parameter may get the id of one that has left
        self._never_had_grad = [p for p in self._parameters if id(p) not in self._ever_had_grad]
        self._listed, self._comparisons = held, self._layout.comparisons
        self._note_kinds()

    def _notice_first_gradients(self) -> None:
        waiting = [p for p in self._never_had_grad if p.grad is None]
        if len(waiting) < len(self._never_had_grad):
            self.grew, self._had_grads = self._had_grads, True
            self._ever_had_grad.update(id(p) for p in self._never_had_grad if p.grad is not None)
            self._never_had_grad = waiting
            self._note_kinds()

    def _note_kinds(self) -> None:
        trained = [p for p in self._parameters if p.requires_grad]
        self._uniform = (
            len({(p.device, p.dtype) for p in trained}) == 1
            and trained[0].dtype in _ORDINARY_DTYPES
            and not any(map(private.is_dtensor, trained))
            and set(self._copies) == {1}
        )
        self._tiny = self._uniform and are_tiny(trained)


def _counted(grad: Any, parameter: Any) -> Tensor:
    """This rank's values of a gradient, laid out over the ranks as its parameter is.

    Under sequence parallelism each rank holds one term of a sum, and a sum's norm does not follow
    from those of its terms. So a copy is reduced, which is a collective.
    """
    if private.is_dtensor(grad) and grad.placements != parameter.placements:
        grad = grad.redistribute(placements=parameter.placements)
    return _local_values(grad)


def _local_values(grad: Tensor) -> Tensor:
    return grad.coalesce().values() if grad.is_sparse else private.local(grad)


class TorchHooks(UpdateHooks, loop_hooks.LoopListener):
    """Asks a listener before each `optimizer.step`, and skips an update that it refuses.

    On an overflow a scaler never calls an ordinary optimizer, so each scaler in use is hooked too.
    The one that steps the optimizer is the run's, whether or not `wrap` was given it.
    """

    def __init__(self, objects: TorchObjects, listener: UpdateListener) -> None:
        self._objects = objects
        self._optimizers: list[Optimizer] = []
        self._scalers = weakref.WeakSet([objects.scaler] if objects.scaler else [])
        self._listener = listener
        self._allowed: bool | None = None  # decided before `optimizer.step` was called
        self._inside: FrameType | None = None  # the call to `optimizer.step` that is under way
        self._hold: InterruptHold | None = None  # on Ctrl-C, for as long as that call lasts
        self._handles: list[Any] = []
        self._last_hook: RemovableHandle | None = None
        self._skip: ExitStack | None = None  # closed when a skipped update ends
        self.add(objects.optimizer)
        loop_hooks.subscribe(self)

    def add(self, optimizer: Optimizer) -> None:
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
        self._leave()

    def update(self, allowed: bool) -> None:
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
        if not optimizer.state:  # plain SGD never has any, so the stack is searched last
            rate = optimizer.param_groups[0].get("lr")
            if (isinstance(rate, Tensor) or not rate) and private.only_builds_state(caller):
                return None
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
                self._skip.enter_context(_skipped_step(optimizer))
            if self._last_hook or private.last_step_post_hook(optimizer) != self._after:
                self._follow_later_hooks(optimizer)
            self._inside = caller
            self._listener.enter_update()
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
            self._listener.after_post_hooks()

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
            self._listener.exit_update()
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


@contextlib.contextmanager
def _skipped_step(optimizer: Optimizer) -> Iterator[None]:
    """Zeroes the gradients in place, since a CUDA graph or a flat buffer goes on using them."""
    parameters = parameters_of(optimizer)
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.detach().zero_()
    # Where the body cannot be left out, it runs with nothing to do.
    with step_bypassed(optimizer) as bypassed, without_gradients(() if bypassed else parameters):
        yield
