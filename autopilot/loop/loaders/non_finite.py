"""Finds the rows of a batch that hold a NaN or an infinity. Workers use it too."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from autopilot._torch.tensors import children, named_tensors


def fields_not_finite(batch: Any, rows: int, is_batched: bool) -> dict[str, list[int]]:
    """The fields that hold a NaN or an infinity, each with the rows that do."""
    if not is_batched:
        return {name: [0] for name, one in named_tensors(batch) if is_broken(one)}
    return {
        name: broken
        for name, field in _fields(batch, rows, "batch")
        if (broken := [row for row in range(rows) if holds_broken(field[row])])
    }


def _fields(item: Any, rows: int, name: str) -> Iterator[tuple[str, Any]]:
    """Each part of a batch that has an entry for each row."""
    parts = children(item)
    if parts is None:
        for _, tensor in named_tensors(item):
            if rows in tensor.shape[:2] and is_broken(tensor):  # sequences may have time first
                yield name, tensor.movedim(tensor.shape.index(rows), 0)
        return
    tensors = [part for part in parts.values() if isinstance(part, Tensor)]
    are_columns = bool(tensors) and all(tensor.shape[:1] == (rows,) for tensor in tensors)
    if isinstance(item, list | tuple) and len(item) == rows and not are_columns:
        yield name, item
        return
    for key, part in parts.items():
        yield from _fields(part, rows, f"{name}[{key!r}]")


def holds_broken(value: Any) -> bool:
    return any(is_broken(tensor) for _, tensor in named_tensors(value))


def is_broken(tensor: Tensor) -> bool:
    is_plain = not (tensor.is_sparse or tensor.is_nested or tensor.is_meta)
    # A finite sum settles it without a temporary of the tensor's size.
    may_be = is_plain and tensor.is_floating_point() and not tensor.sum().isfinite()
    return may_be and not tensor.isfinite().all()
