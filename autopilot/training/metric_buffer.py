"""Collects reported metrics until the next update, then reads them from the device at once."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autopilot.core.errors import AutopilotError
from autopilot.core.redact import redact
from autopilot.torch_utils.compat import local

_MOST_WAITING = 10_000


class MetricBuffer:
    """A buffer of scalar metrics. Tensors stay unread, and repeated names are averaged."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._tensors: list[Tensor] = []
        self._numbers: list[tuple[str, float]] = []

    def __bool__(self) -> bool:
        return bool(self._names or self._numbers)

    def holds(self, name: str) -> bool:
        return name in self._names or name in dict(self._numbers)

    def add(self, metrics: Mapping[str, Any]) -> None:
        for name, value in metrics.items():
            # A name is stored and shown everywhere, so it loses any credentials here.
            self.put(redact(name) if "@" in name or "=" in name else name, _scalar(name, value))
        if len(self._names) + len(self._numbers) > _MOST_WAITING:  # the optimizer is not stepping
            self._numbers = list(self.take().items())

    def put(self, name: str, value: Tensor | float) -> None:
        """For a number, or a detached tensor of no dimensions that will not change."""
        if isinstance(value, Tensor):
            self._names.append(name)
            self._tensors.append(value)
        else:
            self._numbers.append((name, value))

    def take(self) -> dict[str, float]:
        """Empties the buffer, and returns the mean of each metric."""
        return self.take_with(())[0]

    def take_with(self, others: Sequence[Tensor]) -> tuple[dict[str, float], list[float]]:
        """As `take`, and reads the scalar tensors `others` in the same transfer."""
        names, tensors, pairs = self._names, self._tensors, self._numbers
        self._names, self._tensors, self._numbers = [], [], []
        read = _read([*tensors, *others])
        pairs += zip(names, read, strict=False)
        means = dict(pairs)
        if len(means) < len(pairs):
            grouped: dict[str, list[float]] = {name: [] for name in means}
            for name, value in pairs:
                grouped[name].append(value)
            means = {name: sum(values) / len(values) for name, values in grouped.items()}
        return means, read[len(names) :]


def _read(tensors: list[Tensor]) -> list[float]:
    if not tensors:
        return []
    try:
        return torch.stack(tensors).tolist()
    except RuntimeError:  # they are on several devices
        device = next((t.device for t in tensors if not t.is_cpu), tensors[0].device)
        return torch.stack([t.to(device, non_blocking=True) for t in tensors]).tolist()


def _scalar(name: str, value: Any) -> Tensor | float:
    if isinstance(value, Tensor):
        # A copy, since the loop may go on to change it in place, as in `loss /= steps`.
        if type(value) is Tensor and value.dtype is torch.float32 and not value.ndim:
            return value.data.clone()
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
