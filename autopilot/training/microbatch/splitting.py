"""Cuts a batch of any usual shape into parts, along its rows."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, MutableMapping
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_ARRAYS = (Tensor, np.ndarray)


def count_rows(batch: Any) -> int | None:
    """The first dimension that most of the batch's tensors share; None where there is none."""
    if type(batch) in (list, tuple) and len(batch) == 2:  # the usual case, at every step
        first, second = batch
        if type(first) is Tensor and type(second) is Tensor and first.ndim:
            return first.shape[0]
    if _is_list_of_samples(batch):
        return len(batch)
    votes = Counter(_lengths(batch, top=True))
    return votes.most_common(1)[0][0] if votes and None not in votes else None


def split(batch: Any, rows: int, most: int, least: int = 1) -> list[tuple[Any, int]]:
    """Parts of near-equal size, each with its number of rows: `most` at most if `least` allows."""
    count = max(1, min(-(-rows // most), rows // least))
    edges = [rows * index // count for index in range(count + 1)]
    spans = [slice(start, stop) for start, stop in pairwise(edges)]
    whole = _is_list_of_samples(batch)
    return [
        (batch[span] if whole else _cut(batch, rows, span, top=True), span.stop - span.start)
        for span in spans
    ]


def _fields(item: Any, top: bool) -> list[Any] | None:
    """What a container of fields holds. Below the top, a plain list may be a column instead."""
    if isinstance(item, Mapping):
        return list(item.values())
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return [getattr(item, field.name) for field in dataclasses.fields(item)]
    if isinstance(item, list | tuple) and (top or hasattr(item, "_fields")):
        return list(item)
    return None


def _is_list_of_samples(batch: Any) -> bool:
    """As a loader yields when it does not collate: texts, dicts, pairs or ragged tensors."""
    if type(batch) is not list or len({type(item) for item in batch}) != 1:
        return False
    first = batch[0]
    if isinstance(first, _ARRAYS):
        alike = len({(item.ndim, item.dtype) for item in batch}) == 1
        ragged = len({item.shape[:1] for item in batch}) > 1
        return alike and (first.ndim == 0 or (ragged and len(batch) != 2))
    if isinstance(first, Mapping):
        return len(batch) != 2 and all(item.keys() == first.keys() for item in batch)
    return isinstance(first, str | int | float) or (type(first) is tuple and len(batch) != 2)


def _lengths(item: Any, top: bool = False) -> Iterator[int | None]:
    if isinstance(item, PackedSequence):
        yield None  # its rows are interleaved
    elif isinstance(item, _ARRAYS):
        yield from item.shape[:1]
    elif (fields := _fields(item, top)) is not None:
        arrays = {f.shape[0] for f in fields if isinstance(f, _ARRAYS) and f.ndim}
        for field in fields:
            if not isinstance(field, list | tuple) or hasattr(field, "_fields"):
                yield from _lengths(field)
            elif _shared_rows(field) is not None and (
                _shared_rows(field) in arrays or (not arrays and type(field) is tuple)
            ):
                yield _shared_rows(field)  # several views of the same rows
            elif field and (not arrays or len(field) in arrays):
                yield len(field)


def _shared_rows(items: list[Any] | tuple[Any, ...]) -> int | None:
    rows = {item.shape[0] if isinstance(item, _ARRAYS) and item.ndim else None for item in items}
    return rows.pop() if len(rows) == 1 else None


def _cut(item: Any, rows: int, span: slice, top: bool = False) -> Any:
    if isinstance(item, _ARRAYS):
        if not item.ndim or item.shape[0] != rows:
            return item
        if isinstance(item, Tensor) and item.is_sparse:
            return item.narrow_copy(0, span.start, span.stop - span.start)
        return item[span]
    if isinstance(item, Mapping):
        parts = {key: _cut(value, rows, span) for key, value in item.items()}
        if not isinstance(item, MutableMapping):
            return parts
        mapping = copy.copy(item)  # a BatchEncoding stays one
        for key, value in parts.items():
            mapping[key] = value
        return mapping
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        record = copy.copy(item)
        for field in dataclasses.fields(item):
            object.__setattr__(record, field.name, _cut(getattr(item, field.name), rows, span))
        return record
    if not isinstance(item, list | tuple):
        return item
    if hasattr(item, "_fields"):
        return type(item)(*(_cut(value, rows, span) for value in item))
    if not top and len(item) == rows and _shared_rows(item) != rows:
        return item[span]
    return type(item)(_cut(value, rows, span) for value in item)
