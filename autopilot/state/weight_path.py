"""The path that the weights take early in a run: how straight, how fast and how far."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

from autopilot._torch import private
from autopilot.engine.detectors.learning_rate import Path, stretch_after
from autopilot.state.compare import is_plain
from autopilot.state.objects import TrainingObjects

_TENSORS = 32
_ELEMENTS = 512  # of each


class WeightPath:
    """Copies a few thousand weights to the host at ever longer intervals, and compares the copies.

    Its clock is the count of the updates that made the weights, which a rollback takes back.
    """

    def __init__(self, objects: TrainingObjects) -> None:
        self._objects = objects
        self.start_again()

    def start_again(self) -> None:
        """The next weights count as the first."""
        self._tensors: list[Tensor] = []
        self._origin = torch.zeros(0)
        self.interrupt()

    def interrupt(self) -> None:
        """Other weights have been loaded, which is no part of the path."""
        self._points: list[tuple[int, Tensor]] = []
        self.due = 0  # the count of updates at which to call `measure`

    def measure(self, updates: int, step: int) -> Path | None:
        """Adds a point, and describes the last two stretches once there are two."""
        self.due = updates + stretch_after(updates)
        if not self._tensors:
            self._tensors = _choose_tensors(self._objects)
            self._origin = sample = _sample(self._tensors)
        else:
            sample = _sample(self._tensors)
        self._points = [*self._points[-2:], (updates, sample)]
        if len(self._points) < 3:
            return None
        (_, first), (since, middle), (_, last) = self._points
        earlier, later = middle - first, last - middle
        moves, sizes = later.norm(dim=1), self._origin.norm(dim=1)
        travels = (last - self._origin).norm(dim=1)
        trained = travels > 0
        # A matrix that began tiny must grow, so it is held to the size that torch would give it.
        usual = [(3 * math.prod(tensor.shape[1:])) ** -0.5 for tensor in self._tensors]
        least = sizes.new_tensor(usual) * self._origin.count_nonzero(dim=1).sqrt()
        return Path(
            cosine=_typical((earlier * later).sum(1) / (earlier.norm(dim=1) * moves), trained),
            pace=_typical(moves / sizes, trained) / (updates - since),
            churn=_typical(moves / last.norm(dim=1), trained),
            travel=_typical(travels / sizes.maximum(least), trained),
            share_of_rate=_share_of_rate(self._objects.optimizer),
            planned=_planned_steps(self._objects.scheduler, step),
        )


def _choose_tensors(objects: TrainingObjects) -> list[Tensor]:
    """A few matrices, evenly spread. Biases and gains start at 0 or 1, which gives no scale."""
    trained = [p for p in objects.optimized() if p.requires_grad and is_plain(private.local(p))]
    tensors = [p for p in trained if p.ndim > 1] or trained
    return tensors[:: math.ceil(len(tensors) / _TENSORS) or 1]


def _sample(tensors: list[Tensor]) -> Tensor:
    """A row for each tensor, of elements from all over it, filled up with zeros."""
    device = private.local(tensors[0]).device if tensors else "cpu"  # so that the host waits once
    rows = torch.zeros(len(tensors), _ELEMENTS, device=device)
    for row, owner in zip(rows, tensors, strict=True):
        tensor = private.local(owner).detach()
        if size := tensor.numel():
            stride = math.ceil(size / _ELEMENTS)
            while math.gcd(stride, size) > 1:  # or it could stay within a few columns
                stride += 1
            length = (size - 1) // stride + 1
            row[:length] = tensor.as_strided((length,), (stride,))
    return rows.cpu().nan_to_num_(math.nan, 0.0, 0.0)  # a mask's infinities never move


def _typical(values: Tensor, trained: Tensor) -> float:
    """The median, or NaN. A tensor that began at zero, or has not moved, gives no value."""
    known = values[trained & values.isfinite()]
    return float(known.quantile(0.5)) if len(known) else math.nan


def _share_of_rate(optimizer: Optimizer) -> float:
    """The rate, over the one that a scheduler has noted as its full height."""
    groups = optimizer.param_groups
    full = max(float(group.get("max_lr", group.get("initial_lr", 0.0))) for group in groups)
    return max(float(group.get("lr") or 0.0) for group in groups) / full if full else 1.0


def _planned_steps(scheduler: Any, step: int) -> float:
    """The length of the run by its schedule, which may count epochs. 0 where it does not say."""
    if isinstance(scheduler, lr_scheduler.CosineAnnealingLR):
        length = scheduler.T_max
    elif isinstance(scheduler, lr_scheduler.PolynomialLR):
        length = scheduler.total_iters
    elif isinstance(scheduler, lr_scheduler.LambdaLR):  # as Transformers makes them
        length = getattr(scheduler.lr_lambdas[0], "keywords", {}).get("num_training_steps", 0)
    else:
        return 0.0
    return length * step / scheduler.last_epoch if length and scheduler.last_epoch > 0 else 0.0
