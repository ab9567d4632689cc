"""Measures updates on a small sample of the weights, to see what the optimizer really does."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from autopilot.torch_utils import compat
from autopilot.training.objects import TrainingObjects
from autopilot.training.snapshot_comparison import is_plain

_TENSORS = 12
_ELEMENTS = 128  # of each
_MOMENTUM_SUM = 10  # gradients that a momentum buffer holds, at the usual 0.9
_MARGIN = 2.5  # Nesterov's form doubles a first update, and a momentum of 0.95 the later ones


class UpdateSampler:
    """Compares the length of an update with the most that SGD could have made it.

    Nothing is read from the device until `update_gain` is asked for.
    """

    def __init__(self, objects: TrainingObjects) -> None:
        self._objects = objects
        self._parameters: list[Tensor] = []
        self._before: Tensor | None = None  # the sampled weights, while an update is awaited
        self._gradient_sum: Tensor | None = None  # of their lengths, while none has been missed
        self._summed_until = 0  # the step
        self._sgd_step = torch.zeros(())  # the longest that SGD could make the coming update
        self._gain: Tensor | None = None

    def clear(self) -> None:
        self._before = self._gradient_sum = None

    def before_update(self, step: int, rate: float, loss_scale: float) -> None:
        """Samples the weights, and the gradients as the optimizer is about to get them."""
        if step != self._summed_until + 1 or self._gradient_sum is None:
            self._gradient_sum = None
            self._parameters = choose_sampled(self._objects, lambda p: p.grad is not None)
        gradients = [p.grad for p in self._parameters]
        usable = [g for g in gradients if g is not None and is_plain(compat.local(g))]
        if not usable or len(usable) != len(gradients):
            return
        length = _sample(usable).norm() / loss_scale
        if step == 1 or not self._objects.optimizer.state:  # there is no momentum yet
            self._gradient_sum = length
        elif self._gradient_sum is not None:
            self._gradient_sum = self._gradient_sum + length
        summed = _MOMENTUM_SUM * length if self._gradient_sum is None else self._gradient_sum
        self._sgd_step, self._summed_until = _MARGIN * rate * summed, step
        self._before = _sample(self._parameters)

    def after_update(self) -> None:
        before, self._before = self._before, None
        if before is None:
            return
        update = _sample(self._parameters) - before
        update -= before * (update @ before / (before @ before)).nan_to_num()  # weight decay
        rounding = torch.finfo(before.dtype).eps * before.norm()
        gain = (update.norm() / (self._sgd_step + rounding)).nan_to_num(nan=0.0, posinf=0.0)
        self._gain = gain if self._gain is None else torch.maximum(gain, self._gain)

    def update_gain(self) -> float:
        """The highest ratio of a measured update's length to the most that SGD could make it.

        Over 1, the optimizer sets the length by itself, as Adam does. That shows most plainly in
        the first updates, when no momentum has built up that could explain it.
        """
        return math.nan if self._gain is None else float(self._gain)


def choose_sampled(objects: TrainingObjects, wanted: Callable[[Tensor], bool]) -> list[Tensor]:
    """A few optimized parameters, evenly spread. The last, which is often a head, is among them."""
    device = objects.device
    usable = [
        p
        for p in objects.optimized()
        if wanted(p) and p.device == device and is_plain(compat.local(p))
    ]
    return usable[:-1][:: math.ceil(len(usable) / _TENSORS) or 1] + usable[-1:]


def sample_each(tensors: list[Tensor]) -> list[Tensor]:
    """The first elements in memory of each, which needs no copy of a tensor of any layout."""
    parts = (compat.local(tensor).detach() for tensor in tensors)
    return [part.as_strided((min(part.numel(), _ELEMENTS),), (1,)) for part in parts]


def _sample(tensors: list[Tensor]) -> Tensor:
    # The infinities of a mask never move, but their differences would be NaN.
    return torch.cat(sample_each(tensors)).float().nan_to_num_(math.nan, 0.0, 0.0)
