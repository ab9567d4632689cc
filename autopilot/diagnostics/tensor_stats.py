"""Summary statistics of a tensor, whatever its layout, dtype or sharding."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from autopilot._torch import private
from autopilot._torch.tensors import (
    chunks,
    is_wrapper_subclass,
    most_in_a_chunk,
    plain_tensors,
    read_all,
)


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
    return _combine(read_all(chunk_stats(tensor)), divisor)


def measure_all(tensors: Mapping[str, Tensor], divisor: float = 1.0) -> dict[str, TensorStats]:
    """`measure` of each tensor, with one read from the device for all of them."""
    stored = [_stored(tensor) for tensor in tensors.values()]
    return read_stats(dict(zip(tensors, _by_chunk(_stats_rows, stored), strict=True)), divisor)


def chunk_stats(tensor: Tensor) -> list[Tensor]:
    """A few numbers on the device for each chunk of `tensor`, which `read_stats` combines."""
    return _by_chunk(_stats_rows, [_stored(tensor)])[0]


def _by_chunk(summarize: Callable[[Tensor], Tensor], tensors: list[Tensor]) -> list[list[Tensor]]:
    """For each tensor, a row for each of its chunks. Small chunks of one form share a call."""
    alike: dict[object, list[tuple[int, Tensor]]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        for chunk in chunks(tensor):
            alike[chunk.device, chunk.dtype, chunk.shape].append((index, chunk))
    rows: list[list[Tensor]] = [[] for _ in tensors]
    for group in alike.values():
        count = most_in_a_chunk(group[0][1])
        for at in range(0, len(group), count):
            owners, parts = zip(*group[at : at + count], strict=True)
            stacked = torch.stack(parts) if parts[1:] else parts[0]
            summaries = summarize(_real(stacked).reshape(len(parts), -1))
            for owner, row in zip(owners, summaries.unbind(), strict=True):
                rows[owner].append(row)
    return rows


def read_stats(rows: Mapping[str, list[Tensor]], divisor: float) -> dict[str, TensorStats]:
    """Turns the `chunk_stats` of several tensors into their statistics."""
    read = iter(read_all([row for own in rows.values() for row in own]))
    return {name: _combine([next(read) for _ in own], divisor) for name, own in rows.items()}


def _stats_rows(matrix: Tensor) -> Tensor:
    data = matrix if matrix.dtype == torch.float64 else matrix.float()
    bad = ~data.isfinite()
    finite = data.shape[1] - bad.count_nonzero(1)
    low, high = data.masked_fill(bad, math.inf).amin(1), data.masked_fill(bad, -math.inf).amax(1)
    # Scaled to 1 first: the squares of finite values overflow and underflow easily.
    unit = torch.maximum(low.abs(), high.abs())
    unit = unit.masked_fill(unit == 0, 1.0)
    scaled = (data / unit[:, None]).masked_fill_(bad, 0.0)
    mean = scaled.sum(1) / finite
    std = (scaled.sub_(mean[:, None]).masked_fill_(bad, 0.0).square_().sum(1) / finite).sqrt()
    zeros = (data == 0).count_nonzero(1)
    row = (torch.full_like(low, data.shape[1]), finite, zeros, mean * unit, std * unit, low, high)
    return torch.stack([number.to(data.dtype) for number in row], 1)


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
    floats = [t if t.is_floating_point() or t.is_complex() else torch.empty(0) for t in stored]
    parts = _by_chunk(_count_rows, floats)
    read = iter(read_all([row for own in parts for row in own]))
    counts = []
    for data, own in zip(stored, parts, strict=True):
        rows = [next(read) for _ in own]
        bad, mask_like = sum(row[0] for row in rows), sum(row[1] for row in rows)
        counts.append(0 if bad < data.numel() == mask_like else bad)
    return counts


def _count_rows(matrix: Tensor) -> Tensor:
    data = matrix.float() if matrix.element_size() == 1 else matrix  # float8 has no isfinite
    mask_like = (data == 0) | data.isneginf()
    return torch.stack([(~data.isfinite()).count_nonzero(1), mask_like.count_nonzero(1)], 1)


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
