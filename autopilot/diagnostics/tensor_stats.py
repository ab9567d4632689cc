"""Summary statistics of a tensor, whatever its layout, dtype or sharding."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


def children(value: Any) -> dict[Any, Any] | None:
    """The parts of a container by key, field or index; None for anything else."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return None


def tensors_in(value: Any, name: str = "batch") -> Iterator[tuple[str, Tensor]]:
    """Each tensor or numeric array in `value`, with the expression that reaches it."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        with contextlib.suppress(TypeError):  # torch has no long double
            yield name, torch.from_numpy(value.astype(value.dtype.newbyteorder("=")))
    elif parts := children(value):
        by_field = not isinstance(value, Mapping)
        for key, part in parts.items():
            suffix = f".{key}" if by_field and isinstance(key, str) else f"[{key!r}]"
            yield from tensors_in(part, name + suffix)


def values(tensor: Tensor) -> Tensor:
    """The numbers that this process holds of `tensor`: detached, dense and real."""
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.is_meta:
        return torch.empty(0)
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    elif tensor.is_nested or tensor.layout != torch.strided:
        tensor = tensor.values()
    return tensor.abs() if tensor.is_complex() else tensor


@dataclass(frozen=True, slots=True)
class TensorStats:
    """Summary statistics of a tensor. The floats describe its finite values only."""

    count: int = 0
    non_finite: int = 0
    zeros: int = 0
    mean: float = 0.0
    std: float = 0.0
    low: float = 0.0
    high: float = 0.0

    @property
    def peak(self) -> float:
        return max(abs(self.low), abs(self.high))

    @property
    def rms(self) -> float:
        return math.hypot(self.mean, self.std)

    @property
    def norm(self) -> float:
        return self.rms * math.sqrt(self.count - self.non_finite)


def measure(tensor: Tensor, divisor: float = 1.0) -> TensorStats:
    """The statistics of `tensor / divisor`. Reads from the device."""
    data = values(tensor).flatten()
    count = data.numel()
    data = data if data.dtype == torch.float64 else data.float()
    finite = data.isfinite()
    non_finite = count - int(finite.sum())
    if non_finite == count:
        return TensorStats(count, non_finite)
    if non_finite:
        data = data[finite]
    low, high = (float(end) for end in data.aminmax())
    # Scaled to 1 first: the squares of finite values overflow and underflow easily.
    unit = max(abs(low), abs(high)) or 1.0
    std, mean = (float(x) * unit for x in torch.std_mean(data / unit, correction=0))
    zeros = int((data == 0).sum())
    return TensorStats(count, non_finite, zeros, *(x / divisor for x in (mean, std, low, high)))


def count_non_finite(tensor: Tensor) -> int:
    """How many values are NaN or infinite. An additive mask, all 0 and -inf, has none."""
    data = values(tensor)
    if not data.is_floating_point():
        return 0
    data = data.float() if data.element_size() == 1 else data  # float8 has no isfinite
    count = data.numel() - int(data.isfinite().sum())
    if 0 < count < data.numel() and bool(((data == 0) | data.isneginf()).all()):
        return 0
    return count


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
