"""Metrics on their way from `observe` to an observation, and the one read from the device."""

import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from autopilot.core.errors import AutopilotError
from autopilot.training.parts import local

_MOST_WAITING = 1024


class Inbox:
    """Holds tensors unread, and averages what is reported several times."""

    def __init__(self) -> None:
        self._values: dict[str, list[Tensor | float]] = {}

    def __bool__(self) -> bool:
        return bool(self._values)

    def add(self, metrics: Mapping[str, Any]) -> None:
        for name, value in [(name, _scalar(name, value)) for name, value in metrics.items()]:
            waiting = self._values.setdefault(name, [])
            waiting.append(value)
            if len(waiting) > _MOST_WAITING:  # the optimizer is not stepping
                del waiting[0]

    def take(self, also: Mapping[str, Tensor | float] | None = None) -> dict[str, float]:
        """Empties it. Every tensor, those in `also` too, is read in one transfer."""
        values, self._values = self._values, {}
        if also:
            for name, value in also.items():
                values[name] = [value]
        tensors = [v for waiting in values.values() for v in waiting if isinstance(v, Tensor)]
        read = iter(_read(tensors))
        means = {}
        for name, waiting in values.items():
            total = 0.0
            for value in waiting:
                total += next(read) if isinstance(value, Tensor) else value
            means[name] = total / len(waiting)
        return means


def _read(tensors: list[Tensor]) -> list[float]:
    if not tensors:
        return []
    if len({t.device for t in tensors}) > 1:
        device = next((t.device for t in tensors if not t.is_cpu), tensors[0].device)
        tensors = [t.to(device, non_blocking=True) for t in tensors]
    return torch.stack(tensors).tolist()


def _scalar(name: str, value: Any) -> Tensor | float:
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.is_complex():
            raise AutopilotError(
                f"{name} has shape {tuple(value.shape)}; a metric is one real number, so take "
                "its mean"
            )
        # A copy, since the loop may go on to change it in place, as in `loss /= steps`.
        copy = local(value).detach().to(_held_as(value.dtype), copy=True)
        return copy.reshape(()) if copy.ndim else copy
    if isinstance(value, numbers.Real) or (getattr(value, "size", None) == 1):
        return float(value.item() if hasattr(value, "item") else value)
    raise AutopilotError(f"{name} is a {type(value).__name__}; a metric is a number or a tensor")


def _held_as(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32
