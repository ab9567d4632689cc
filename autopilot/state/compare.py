"""Measures how far the weights have moved since a snapshot, and whether that was downhill."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from autopilot._torch import private
from autopilot._torch.tensors import read_all, zip_chunks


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
    sums: dict[str, Tensor] = {}
    for name, weight in weights.items():
        live, saved = private.local(weight), snapshot.get(name)
        if saved is None or not is_plain(live) or not is_plain(saved) or saved.shape != live.shape:
            continue
        gradient = gradient_of(weight) if gradient_of else None
        sums[name] = _sums(live.detach(), saved, gradient)
    return {
        name: TensorSums(slope, distance, norm, private.local(weights[name]).numel())
        for name, (slope, distance, norm) in zip(sums, read_all([*sums.values()]), strict=True)
    }


def is_plain(tensor: Tensor) -> bool:
    """Whether it is a dense tensor of real numbers, not empty, lazy, quantized or offloaded."""
    if torch.nn.parameter.is_lazy(tensor):
        return False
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
