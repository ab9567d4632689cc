"""Collects reported metrics until the next update, then reads them from the device at once."""

import numbers
from collections.abc import Mapping
from itertools import islice
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from autopilot._torch.private import local
from autopilot.errors import AutopilotError
from autopilot.redact import redact

_MOST_WAITING = 10_000
_OWN = ""  # the buffer's own tensors, among the lists that are read
_is_cpu = attrgetter("is_cpu")


class MetricBuffer:
    """A buffer of scalar metrics. Those on a device stay unread. Repeated names are averaged."""

    def __init__(self) -> None:
        self.size = 0  # values that are waiting
        self._names: list[str] = []
        self._tensors: list[Tensor] = []
        self._numbers: list[tuple[str, float]] = []

    def holds(self, name: str) -> bool:
        return name in self._names or name in dict(self._numbers)

    def add(self, metrics: Mapping[str, Any]) -> None:
        for name, value in metrics.items():
            # A name is stored and shown everywhere, so it loses any credentials here.
            self.put(redact(name) if "@" in name or "=" in name else name, _scalar(name, value))
        if self.size > _MOST_WAITING:  # the optimizer is not stepping
            for name, mean in self.take().items():
                self.put(name, mean)

    def put(self, name: str, value: Tensor | float) -> None:
        """For a number, or a detached tensor of no dimensions that will not change."""
        self.size += 1
        if isinstance(value, float):
            self._numbers.append((name, value))
        else:
            self._names.append(name)
            self._tensors.append(value)

    def take(self) -> dict[str, float]:
        """Empties the buffer, and returns the mean of each metric."""
        return self.take_with({})[0]

    def take_with(
        self, others: dict[str, list[Tensor]]
    ) -> tuple[dict[str, float], dict[str, list[float]]]:
        """As `take`, and reads the lists of scalar tensors in `others` in the same transfer."""
        if not self.size:
            return {}, _read(others)
        names, pairs = self._names, self._numbers
        self.size, self._numbers = 0, []
        if names:
            others = {_OWN: self._tensors, **others}
            self._names, self._tensors = [], []
        read = _read(others)
        if names:
            pairs += zip(names, read.pop(_OWN), strict=True)
        means = dict(pairs)
        if len(means) < len(pairs):
            grouped: dict[str, list[float]] = {name: [] for name in means}
            for name, value in pairs:
                grouped[name].append(value)
            means = {name: sum(values) / len(values) for name, values in grouped.items()}
        return means, read


def _read(lists: dict[str, list[Tensor]]) -> dict[str, list[float]]:
    read, on_device = {}, []
    for name, tensors in lists.items():
        if all(map(_is_cpu, tensors)):  # these need no transfer
            read[name] = list(map(Tensor.item, tensors))
        else:
            on_device.append(name)
    if on_device:
        values = iter(_transfer([tensor for name in on_device for tensor in lists[name]]))
        read |= {name: list(islice(values, len(lists[name]))) for name in on_device}
    return read


def _transfer(tensors: list[Tensor]) -> list[float]:
    try:
        return torch.stack(tensors).tolist()
    except RuntimeError:  # they are on several devices
        device = next(t.device for t in tensors if not t.is_cpu)
        return torch.stack([t.to(device, non_blocking=True) for t in tensors]).tolist()


def _scalar(name: str, value: Any) -> Tensor | float:
    if isinstance(value, Tensor):
        # Read or copied now, since the loop may go on to change it, as in `loss /= steps`.
        if type(value) is Tensor and value.dtype is torch.float32 and not value.ndim:
            return value.item() if value.is_cpu else value.data.clone()
        if value.numel() != 1 or value.is_complex():
            raise AutopilotError(
                f"{name} has shape {tuple(value.shape)}; a metric is one real number, so take "
                "its mean"
            )
        dtype = torch.float64 if value.dtype is torch.float64 else torch.float32
        return local(value).detach().to(dtype, copy=True).reshape(())
    if isinstance(value, numbers.Real) or (getattr(value, "size", None) == 1):
        return float(value.item() if hasattr(value, "item") else value)
    raise AutopilotError(f"{name} is a {type(value).__name__}; a metric is a number or a tensor")
