"""Finds each update's loss in the loop's own `backward`, so that the loop need report nothing."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from autopilot._torch import loop_hooks, private
from autopilot.backends.base import GradientMarks
from autopilot.state.objects import TrainingObjects

_WATCHED = 4  # parameters whose gradients show whether a backward pass counts
_COMPARISONS = 3  # updates in which a reported loss must be the same multiple of the one seen
_MISSES_TO_WARN = 2  # a loop that reports its loss after the update has none at the first

Scalar = Tensor | float  # a tensor on a device is left unread


class LossCapture(loop_hooks.LoopListener):
    """Adds up the losses whose gradients are in the optimizer's parameters.

    A backward pass counts if it writes to those gradients, and stops counting once they are
    zeroed. So the micro-batches of an accumulation add up, and in a GAN the generator's loss is not
    taken for the discriminator's. The sum is the function whose gradient the update follows.
    """

    def __init__(self, objects: TrainingObjects, warn: Callable[[str], None]) -> None:
        self._objects, self._warn = objects, warn
        self._backend, self._scaler = objects.backend, objects.scaler
        self._watched = list(objects.optimized())
        self._fsdp_modules = list(filter(private.is_fsdp2, objects.model.modules()))
        self._may_sample = True
        self._marks: GradientMarks = []
        self.passes = 0  # that count, since the last update
        self._total: Scalar | None = None  # None with `passes` where one had no scalar loss
        self._scaling: tuple[GradScaler, Any, Tensor] | None = None  # scaler, its output, its input
        self._misses = 0
        self._ratios: list[float] = []
        self.is_comparing = False  # a reported loss has come, and `multiple` is not yet known
        self.multiple = 1.0  # the loss that `backward` gets, over the one that the loop reports
        self.active = False  # between `start` and `stop`
        self._on_backward: Callable[[], None] = lambda: None

    def start(self, on_backward: Callable[[], None]) -> None:
        """Begins to listen. `on_backward` is called after each pass that counts."""
        self.active, self._on_backward = True, on_backward
        loop_hooks.subscribe(self)

    def stop(self) -> None:
        """For good: a loss that the loop reports may be on another scale, so the two never mix."""
        if self.active:
            self.active = self.is_comparing = False
            self.reset()
            loop_hooks.unsubscribe(self)

    def leave_counting_to_loop(self) -> None:
        """For a loop that reports the loss of each batch: `on_backward` is called no more."""
        self._on_backward = lambda: None

    def compare(self, captured: float | None, reported: float | None) -> None:
        """Finds `multiple` over the first updates that come with a reported loss, and then stops.

        A loop may report the mean over an accumulation, say, and call `backward` on the sum.
        """
        ratio = captured / reported if captured and reported else math.nan
        self._ratios.append(ratio)
        self.is_comparing = self.active
        steady = math.isfinite(ratio) and math.isclose(ratio, self._ratios[0], rel_tol=1e-5)
        if len(self._ratios) == 1 and ratio < 0:
            self.multiple = -1.0
        if steady and len(self._ratios) < _COMPARISONS:
            return
        if steady:
            self.multiple = ratio
        self.stop()

    def reset(self) -> None:
        self.passes, self._total, self._scaling = 0, None, None

    def continue_from(self, earlier: "LossCapture") -> None:
        """Takes over the passes that another capture has seen of the same optimizer."""
        self.passes, self._total = earlier.passes, earlier._total
        self._marks = self._backend.gradient_marks(self._watched)

    def take(self) -> Scalar | None:
        """The loss of the update in hand, if it is known. Only while `active`."""
        total, passes = self._total, self.passes
        self.passes, self._total, self._scaling = 0, None, None
        if not passes:  # the sample may be of parameters that this update has not used
            self._watched, self._may_sample = list(self._objects.optimized()), False
        elif self._may_sample:
            self._watch_fewer()
        return total

    def _watch_fewer(self) -> None:
        if used := [p for p in self._watched if self._backend.gradient(p) is not None]:
            last = len(used) - 1
            places = sorted({last * index // (_WATCHED - 1) for index in range(_WATCHED)})
            self._watched, self._may_sample = [used[place] for place in places], False

    def note_missing(self) -> None:
        """An update had gradients and no loss, on any rank."""
        self._misses += 1
        if self.active and self._misses == _MISSES_TO_WARN:
            self._warn(
                "the loss cannot be seen, since these gradients do not come from backward() on a "
                "scalar; only the gradients are judged until you call pilot.observe(loss=...)"
            )

    def loss_scaled(self, scaler: GradScaler, loss: Tensor, scaled: Tensor) -> None:
        if isinstance(scaled, Tensor):
            self._scaling = (scaler, weakref.ref(scaled), loss.detach())

    def before_backward(self, tensors: Sequence[Any]) -> None:
        marks = self._backend.gradient_marks(self._watched)
        if marks != self._marks:  # zeroed since the last pass
            self.passes, self._total, self._marks = 0, None, marks

    def after_backward(self, tensors: Sequence[Any], gradients: Sequence[Any]) -> None:
        marks = self._backend.gradient_marks(self._watched)
        # While it does not reduce them, FSDP2 accumulates the gradients out of sight.
        if marks != self._marks or any(map(private.fsdp2_defers_gradients, self._fsdp_modules)):
            self._marks = marks
            loss = self._loss_of(tensors, gradients)
            if not self.passes:
                self._total = loss
            elif self._total is not None:
                self._total = None if loss is None else self._total + loss
            self.passes += 1
            self._on_backward()
        self._scaling = None

    def before_clip(self, call: loop_hooks.ClipCall) -> None:
        if self.passes:
            self.before_backward(())

    def after_clip(self, call: loop_hooks.ClipCall) -> None:
        if self.passes:  # a clip between micro-batches writes to them, but zeroes nothing
            self._marks = self._backend.gradient_marks(self._watched)

    def failed(self, error: Exception) -> None:
        self.stop()
        self._warn(f"the loss cannot be seen ({error}); call pilot.observe(loss=...)")

    def _loss_of(self, tensors: Sequence[Any], gradients: Sequence[Any]) -> Scalar | None:
        """The roots of a pass, unscaled and added up. None unless each is one real number."""
        if (true_loss := self._backend.true_loss) is not None:
            is_scalar = len(tensors) == 1 and tensors[0].numel() == 1
            return _as_scalar(true_loss(tensors[0])) if is_scalar else None
        if self._scaling is not None:  # also of a scaler that `wrap` was not given
            self._scaler = self._scaling[0]
        scale = private.loss_scale(self._scaler) if self._scaler else None
        if scale is None and len(tensors) == 1 and _is_number(tensors[0]):  # the usual case
            return float(tensors[0].item() * gradients[0].item())
        total: Scalar | None = None
        for root, gradient in zip(tensors, gradients, strict=True):
            if not isinstance(root, Tensor) or root.numel() != 1 or root.is_complex():
                return None
            if self._scaling is not None and self._scaling[1]() is root:
                loss = _as_scalar(self._scaling[2])  # exact, even where the product overflowed
            else:
                loss = _as_scalar(root if scale is None else private.local(root).detach() / scale)
            # The product is also a copy, which the loop cannot go on to change in place.
            loss = loss * _as_scalar(gradient)
            total = loss if total is None else total + loss
        return total


def _is_number(root: Any) -> bool:
    return type(root) is Tensor and root.is_cpu and not root.ndim and root.dtype.is_floating_point


def _as_scalar(tensor: Tensor) -> Scalar:
    if type(tensor) is Tensor and tensor.is_cpu:
        return tensor.item()
    if type(tensor) is Tensor and tensor.dtype is torch.float32 and not tensor.ndim:
        return tensor.detach() if tensor.requires_grad else tensor
    dtype = torch.float64 if tensor.dtype is torch.float64 else torch.float32
    return private.local(tensor).detach().to(dtype).reshape(())
