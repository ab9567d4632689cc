"""Summary statistics of a tensor, whatever its layout, dtype or sharding."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from autopilot.torch_utils import compat


def values(tensor: Tensor) -> Tensor:
    """The numbers that this process holds of `tensor`: detached, dense and real."""
    tensor = compat.local(tensor).detach()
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
