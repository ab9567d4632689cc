"""Working on a large tensor in chunks, so that no temporary grows with the tensor."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

CHUNK_ELEMENTS = 1 << 21  # 8 MB of float32


def chunks(tensor: Tensor) -> list[Tensor]:
    """Views that cover a strided tensor, of at most `CHUNK_ELEMENTS` each. None is empty."""
    if 0 < tensor.numel() <= CHUNK_ELEMENTS:
        return [tensor]
    return [chunk for (chunk,) in zip_chunks(tensor)]


def zip_chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The matching chunks of tensors of one shape, cut along the first one's memory order."""
    first = tensors[0]
    if first.numel() <= CHUNK_ELEMENTS:
        if first.numel():
            yield tensors
        return
    dim = max((d for d in range(first.ndim) if first.size(d) > 1), key=first.stride)
    rows = max(CHUNK_ELEMENTS // (first.numel() // first.size(dim)), 1)
    for parts in zip(*(tensor.detach().split(rows, dim) for tensor in tensors), strict=True):
        yield from zip_chunks(*parts)


def read_all(small: Sequence[Tensor]) -> list[Any]:
    """`tolist` of each of many small tensors, with one wait for each device, dtype and shape."""
    groups: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for index, tensor in enumerate(small):
        groups[tensor.device, tensor.dtype, tensor.shape].append(index)
    found: dict[int, Any] = {}
    for indices in groups.values():
        found.update(zip(indices, torch.stack([small[i] for i in indices]).tolist(), strict=True))
    return [found[index] for index in range(len(small))]


@torch.no_grad()
def extremes(tensor: Tensor) -> Tensor:
    """The least and the greatest value, on the device. Both are NaN if any value is."""
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    ends = torch.stack([end for chunk in chunks(real) for end in chunk.aminmax()])
    return ends if len(ends) == 2 else torch.stack(ends.aminmax())
