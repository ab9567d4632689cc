"""Finds the samples behind an update that is not finite."""

from collections.abc import Container, Iterator
from typing import Any

from torch import Tensor

from autopilot._torch.tensors import children, named_tensors

# Where more of a field's rows are not finite, it is a mask or a stretch of bad data.
_MOST_ROWS = 0.25
_FALSE_BLAME = 0.01  # the chance, over a run whose NaNs come at random, that a sample is blamed


def rows_not_finite(
    batch: Any, rows: int, is_batched: bool, ignored: Container[str] = ()
) -> dict[int, str]:
    """The few rows that hold a NaN or an infinity, each with the field that does."""
    found: dict[int, str] = {}
    for name, broken in fields_not_finite(batch, rows, is_batched).items():
        if name not in ignored and len(broken) <= max(1, _MOST_ROWS * rows):
            found = dict.fromkeys(broken, name) | found
    return found


def fields_not_finite(batch: Any, rows: int, is_batched: bool) -> dict[str, list[int]]:
    """The fields that hold a NaN or an infinity, each with the rows that do."""
    if not is_batched:
        return {name: [0] for name, one in named_tensors(batch) if _is_broken(one)}
    return {
        name: broken
        for name, field in _fields(batch, rows, "batch")
        if (broken := [row for row in range(rows) if _holds_broken(field[row])])
    }


def _fields(item: Any, rows: int, name: str) -> Iterator[tuple[str, Any]]:
    """Each part of a batch that has an entry for each row."""
    parts = children(item)
    if parts is None:
        for _, tensor in named_tensors(item):
            if rows in tensor.shape[:2] and _is_broken(tensor):  # sequences may have time first
                yield name, tensor.movedim(tensor.shape.index(rows), 0)
        return
    tensors = [part for part in parts.values() if isinstance(part, Tensor)]
    are_columns = bool(tensors) and all(tensor.shape[:1] == (rows,) for tensor in tensors)
    if isinstance(item, list | tuple) and len(item) == rows and not are_columns:
        yield name, item
        return
    for key, part in parts.items():
        yield from _fields(part, rows, f"{name}[{key!r}]")


def _holds_broken(value: Any) -> bool:
    return any(_is_broken(tensor) for _, tensor in named_tensors(value))


def _is_broken(tensor: Tensor) -> bool:
    is_plain = not (tensor.is_sparse or tensor.is_nested or tensor.is_meta)
    return is_plain and tensor.is_floating_point() and not bool(tensor.isfinite().all())


class Suspects:
    """Finds a finite sample that makes each update with it NaN, as an empty label does.

    As the batches are shuffled, it is the only one that they all have in common.
    """

    def __init__(self) -> None:
        self.counts: dict[Any, int] = {}  # NaN updates in a row that each sample was near
        self.batches = 0  # that the loader has given
        self._latest: set[Any] = set()
        self._nans = 0

    def add(self, keys: list[Any]) -> list[Any]:
        """Notes the samples near a NaN update. Returns the culprit, once chance is ruled out."""
        self._nans += 1
        self._latest, again = set(keys), self._latest
        for key in self._latest - again:
            self.counts[key] = self.counts.get(key, 0) + 1
        most = max((self.counts.get(key, 0) for key in keys), default=0)
        leaders = [key for key in self._latest if self.counts.get(key) == most]
        near_one = min(2 * self._nans / max(self.batches, 1), 1.0)  # a batch, or the one before
        by_chance = self._nans * len(keys) * near_one ** (most - 1)
        return leaders if len(leaders) == 1 and by_chance < _FALSE_BLAME else []

    def clear(self, keys: list[Any]) -> None:
        """These samples have gone through their update."""
        for key in keys:
            if key in self._latest:
                self._latest.remove(key)
            else:
                self.counts.pop(key, None)
