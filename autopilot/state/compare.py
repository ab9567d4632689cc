"""Measures how the weights have moved: since a snapshot, and in one update."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from autopilot._torch import private
from autopilot._torch.tensors import zip_chunks
from autopilot.state.objects import TrainingObjects


class TensorSums(NamedTuple):
    """Sums over this rank's part of one parameter. Those of several shards add up."""

    slope: float  # gradient · (weights - snapshot)
    squared_distance: float
    squared_norm: float  # of the snapshot
    elements: float


@torch.no_grad()
def compare(
    weights: Mapping[str, Tensor],
    snapshot: Mapping[str, Tensor],
    gradient_of: Callable[[Tensor], Tensor | None] | None = None,
) -> dict[str, TensorSums]:
    """The sums for each weight that the snapshot has too, with one read from each device.

    Without `gradient_of` the slopes are zero.
    """
    sums: dict[torch.device, dict[str, Tensor]] = {}
    for name, weight in weights.items():
        live, saved = private.local(weight), snapshot.get(name)
        if saved is None or not is_plain(live) or not is_plain(saved) or saved.shape != live.shape:
            continue
        gradient = gradient_of(weight) if gradient_of else None
        sums.setdefault(live.device, {})[name] = _sums(live.detach(), saved, gradient)
    return {
        name: TensorSums(slope, distance, norm, private.local(weights[name]).numel())
        for group in sums.values()
        for name, (slope, distance, norm) in zip(
            group, torch.stack(list(group.values())).tolist(), strict=True
        )
    }


def is_plain(tensor: Tensor) -> bool:
    """Whether it is a dense tensor of real numbers, not empty, quantized or offloaded."""
    ordinary = private.inner_tensors(tensor) is None and tensor.layout == torch.strided
    return ordinary and tensor.is_floating_point() and tensor.numel() > 0 and not tensor.is_meta


def relative_distance(sums: Mapping[str, TensorSums]) -> float:
    """How far the typical weight has moved, over the size of its tensor in the snapshot.

    It is a median, since one large embedding would hide the rest from a ratio of total norms.
    """
    ratios = sorted(
        (math.sqrt(each.squared_distance / each.squared_norm), each.elements)
        for each in sums.values()
        if 0 < each.squared_norm < math.inf and each.squared_distance > 0
    )
    left = sum(elements for _, elements in ratios) / 2
    for ratio, elements in ratios:
        if (left := left - elements) <= 0:
            return ratio
    return math.nan


def _sums(live: Tensor, saved: Tensor, gradient: Tensor | None) -> Tensor:
    total = torch.zeros(3, device=live.device)
    exact = torch.float64 if live.dtype is torch.float64 else torch.float32
    dense = None if gradient is None or gradient.is_sparse else private.local(gradient)
    if dense is not None and dense.shape != live.shape:
        dense = None
    for now, then, slope in zip_chunks(live, saved, live if dense is None else dense):
        then = then.to(live.device).to(exact)
        moved = _difference(now, then)
        along = moved.new_zeros(()) if dense is None else (slope * moved).sum()
        size = then.nan_to_num(posinf=0.0, neginf=0.0).square_().sum()
        total += torch.stack([along, moved.square_().sum(), size])
    if gradient is not None and gradient.is_sparse:
        gradient = gradient.coalesce()
        rows = tuple(gradient.indices())
        then = saved[tuple(gradient.indices().cpu())].to(live.device, exact)
        total[0] += (gradient.values() * _difference(live[rows], then)).sum()
    return total


def _difference(now: Tensor, then: Tensor) -> Tensor:
    """Masks hold infinities, which have no distance."""
    return (now.to(then.dtype) - then).nan_to_num_(nan=0.0, posinf=math.inf, neginf=-math.inf)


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
        gradient = self._objects.backend.gradient
        if step != self._summed_until + 1 or self._gradient_sum is None:
            self._gradient_sum = None
            self._parameters = choose_sampled(self._objects, lambda p: gradient(p) is not None)
        gradients = list(map(gradient, self._parameters))
        usable = [g for g in gradients if g is not None and is_plain(private.local(g))]
        if not usable or len(usable) != len(gradients):
            return
        length = _sample(usable).norm() / loss_scale
        if step == 1 or not self._objects.backend.optimizer_state:  # there is no momentum yet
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
        if wanted(p) and p.device == device and is_plain(private.local(p))
    ]
    return usable[:-1][:: math.ceil(len(usable) / _TENSORS) or 1] + usable[-1:]


def sample_each(tensors: list[Tensor]) -> list[Tensor]:
    """The first elements in memory of each, which needs no copy of a tensor of any layout."""
    parts = (private.local(tensor).detach() for tensor in tensors)
    return [part.as_strided((min(part.numel(), _ELEMENTS),), (1,)) for part in parts]


def _sample(tensors: list[Tensor]) -> Tensor:
    # The infinities of a mask never move, but their differences would be NaN.
    return torch.cat(sample_each(tensors)).float().nan_to_num_(math.nan, 0.0, 0.0)
