"""Summary statistics of a tensor, whatever its layout, dtype or sharding."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from autopilot._torch import private
from autopilot._torch.tensors import chunks, is_wrapper_subclass, plain_tensors, read_all


def values(tensor: Tensor) -> Tensor:
    """The numbers that this process holds of `tensor`: detached, dense and real."""
    return _real(_stored(tensor))


def _stored(tensor: Tensor) -> Tensor:
    tensor = private.local(tensor).detach()
    if tensor.is_meta:
        return torch.empty(0)
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    elif tensor.is_nested or tensor.layout != torch.strided:
        tensor = tensor.values()
    elif is_wrapper_subclass(tensor):
        tensor = _unquantized(tensor)
    return tensor


def _real(tensor: Tensor) -> Tensor:
    return tensor.abs() if tensor.is_complex() else tensor


def _unquantized(tensor: Tensor) -> Tensor:
    """The values of a subclass such as torchao's, on which few operators work."""
    floats = [plain for plain in plain_tensors(tensor) if plain.is_floating_point()]
    if type(tensor).dequantize is not Tensor.dequantize:
        return tensor.dequantize()
    return max(floats, key=Tensor.numel, default=torch.empty(0))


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
    return read_stats({"": chunk_stats(tensor)}, divisor)[""]


def measure_all(tensors: Mapping[str, Tensor], divisor: float = 1.0) -> dict[str, TensorStats]:
    """`measure` of each tensor, with one read from the device for all of them."""
    return read_stats({name: chunk_stats(tensor) for name, tensor in tensors.items()}, divisor)


def chunk_stats(tensor: Tensor) -> list[Tensor]:
    """A few numbers on the device for each chunk of `tensor`, which `read_stats` combines."""
    return [_chunk_row(_real(chunk)) for chunk in chunks(_stored(tensor))]


def read_stats(rows: Mapping[str, list[Tensor]], divisor: float = 1.0) -> dict[str, TensorStats]:
    """Turns the `chunk_stats` of several tensors into their statistics."""
    read = iter(read_all([row for own in rows.values() for row in own]))
    return {name: _combine([next(read) for _ in own], divisor) for name, own in rows.items()}


def _chunk_row(chunk: Tensor) -> Tensor:
    data = chunk if chunk.dtype == torch.float64 else chunk.float()
    bad = ~data.isfinite()
    finite = data.numel() - bad.count_nonzero()
    low, high = data.masked_fill(bad, math.inf).amin(), data.masked_fill(bad, -math.inf).amax()
    # Scaled to 1 first: the squares of finite values overflow and underflow easily.
    unit = torch.maximum(low.abs(), high.abs())
    unit = unit.masked_fill(unit == 0, 1.0)
    scaled = (data / unit).masked_fill_(bad, 0.0)
    mean = scaled.sum() / finite
    std = (scaled.sub_(mean).masked_fill_(bad, 0.0).square_().sum() / finite).sqrt()
    zeros = (data == 0).count_nonzero()
    row = (torch.full_like(low, data.numel()), finite, zeros, mean * unit, std * unit, low, high)
    return torch.stack([number.to(data.dtype) for number in row])


def _combine(rows: list[list[float]], divisor: float) -> TensorStats:
    count = int(sum(row[0] for row in rows))
    if not (rows := [row for row in rows if row[1]]):
        return TensorStats(count, count)
    _, finites, zeros, means, stds, lows, highs = zip(*rows, strict=True)
    shares = [finite / sum(finites) for finite in finites]
    mean = sum(share * own for share, own in zip(shares, means, strict=True))
    spreads = zip(shares, means, stds, strict=True)
    std = math.hypot(*(math.sqrt(share) * math.hypot(m - mean, s) for share, m, s in spreads))
    floats = (x / divisor for x in (mean, std, min(lows), max(highs)))
    return TensorStats(count, count - int(sum(finites)), int(sum(zeros)), *floats)


def count_non_finite(tensor: Tensor) -> int:
    """How many values are NaN or infinite. An additive mask, all 0 and -inf, has none."""
    return count_all_non_finite([tensor])[0]


def count_all_non_finite(tensors: list[Tensor]) -> list[int]:
    """`count_non_finite` of each tensor, with one read from the device for all of them."""
    stored = [_stored(tensor) for tensor in tensors]
    parts = [chunks(t) if t.is_floating_point() or t.is_complex() else [] for t in stored]
    read = iter(read_all([_chunk_counts(_real(chunk)) for own in parts for chunk in own]))
    counts = []
    for data, own in zip(stored, parts, strict=True):
        rows = [next(read) for _ in own]
        bad, mask_like = sum(row[0] for row in rows), sum(row[1] for row in rows)
        counts.append(0 if bad < data.numel() == mask_like else bad)
    return counts


def _chunk_counts(chunk: Tensor) -> Tensor:
    data = chunk.float() if chunk.element_size() == 1 else chunk  # float8 has no isfinite
    mask_like = (data == 0) | data.isneginf()
    return torch.stack([(~data.isfinite()).count_nonzero(), mask_like.count_nonzero()])


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
