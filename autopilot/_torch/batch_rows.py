"""Splitting a batch of any usual shape into micro-batches, along its rows."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from autopilot._torch.tensors import children, is_named_tuple, rebuild, tensors_in
from autopilot.errors import AutopilotError

_ARRAYS = (Tensor, np.ndarray)

# Gives a part of a batch its share of the mean loss, such as its number of tokens.
Weight = Callable[[Any], Any] | None


class Piece(NamedTuple):
    """The rows of one forward and backward pass."""

    part: Any
    rows: int | None
    share: float  # what its loss is multiplied by


def count_rows(batch: Any) -> int | None:
    """The first dimension that most of the batch's tensors share. None where there is none."""
    if type(batch) in (list, tuple) and len(batch) == 2:  # the usual case, at every step
        first, second = batch
        if type(first) is Tensor and type(second) is Tensor and first.ndim:
            return first.shape[0]
    if _is_list_of_samples(batch):
        return len(batch)
    votes = Counter(_lengths(batch, top=True))
    return votes.most_common(1)[0][0] if votes and None not in votes else None


def row_size(batch: Any) -> int:
    """The entries in one row, over the tensors that have the batch's rows."""
    rows = count_rows(batch)
    tensors = [t for t in tensors_in(batch) if not t.is_nested and t.shape[:1] == (rows,)]
    return sum(tensor.numel() for tensor in tensors) // (rows or 1)


def obstacle_to_splitting(batch: Any) -> str | None:
    """Why this batch cannot be split by rows, in words, though it has rows. None where it can.

    A tensor with another first dimension is taken to be the same for all rows, and goes to every
    part whole. That is wrong for one that holds the items of all rows end to end.
    """
    rows = count_rows(batch)
    if not rows or _is_list_of_samples(batch):
        return None
    tensors = dict(_fields_with_rows(batch, "batch"))
    for name, tensor in tensors.items():
        if len(tensor) != rows and (
            "pixel_values" in name or any(_counts(tensor, rows, by) for by in tensors.values())
        ):
            return (
                f"This batch cannot be split: {name} has {len(tensor)} entries for {rows} rows, "
                "and it is not known which belong to which."
            )
    return None


def _fields_with_rows(item: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Each field that is a tensor with a first dimension. Lists with a tensor a row are not."""
    for key, field in (children(item) or {}).items():
        if isinstance(field, Tensor) and field.ndim and not field.is_nested:
            yield f"{name}[{key!r}]", field
        elif not _is_plain_sequence(field):
            yield from _fields_with_rows(field, f"{name}[{key!r}]")


def _counts(flat: Tensor, rows: int, by: Tensor) -> bool:
    """Whether `by` accounts for the entries of `flat`, as each row's offset, count or grid."""
    if len(flat) < rows or by.dtype not in (torch.int32, torch.int64) or by.is_sparse:
        return False
    if by.shape == (rows + 1,):
        return int(by[0]) == 0 and int(by[-1]) == len(flat) and by is not flat
    if len(by) != rows or by[0].numel() > 3 or flat.ndim == 1:  # class weights may fit by chance
        return False
    counts = by.reshape(rows, -1).prod(1)
    return bool((counts > 0).all()) and int(counts.sum()) == len(flat)


def split(batch: Any, rows: int, most: int) -> list[tuple[Any, int]]:
    """Parts of near-equal size and at most `most` rows, each with its number of rows."""
    count = -(-rows // most)
    edges = [rows * index // count for index in range(count + 1)]
    spans = [range(start, stop) for start, stop in pairwise(edges)]
    return [(take_rows(batch, rows, span), len(span)) for span in spans]


def take_rows(batch: Any, rows: int, wanted: range) -> Any:
    """A batch of the same shape with only the `wanted` ones of its `rows`."""
    span = slice(wanted.start, wanted.stop, wanted.step)
    return batch[span] if _is_list_of_samples(batch) else _slice(batch, rows, span, top=True)


def shares_of(parts: Sequence[tuple[Any, int]], weight: Weight) -> list[float]:
    """Each part's share of a mean loss, by `weight` or else by its number of rows."""
    weights = [float(weight(part) if weight else size) for part, size in parts]
    if min(weights) < 0:
        raise AutopilotError(f"weight(part) returned {min(weights)}; a share cannot be negative")
    weights = weights if any(weights) else [size for _, size in parts]
    total = sum(weights)
    return [each / total for each in weights]


def _is_list_of_samples(batch: Any) -> bool:
    """Whether this is a batch that was not collated: texts, dicts, pairs or ragged tensors."""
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


def _is_plain_sequence(item: Any) -> bool:
    """Inside a batch, such a sequence may hold one entry for each row rather than fields."""
    return isinstance(item, list | tuple) and not is_named_tuple(item)


def _lengths(item: Any, top: bool = False) -> Iterator[int | None]:
    """Each field's vote for the number of rows. None vetoes splitting."""
    if isinstance(item, PackedSequence):
        yield None  # its rows are interleaved
    elif isinstance(item, _ARRAYS):
        yield from item.shape[:1]
    elif (top or not _is_plain_sequence(item)) and (fields := children(item)):
        arrays = {f.shape[0] for f in fields.values() if isinstance(f, _ARRAYS) and f.ndim}
        for field in fields.values():
            if not _is_plain_sequence(field):
                yield from _lengths(field)
            elif (shared := _shared_rows(field)) is not None and (
                shared in arrays or (not arrays and type(field) is tuple)
            ):
                yield shared  # several views of the same rows
            elif field and (not arrays or len(field) in arrays):
                yield len(field)


def _shared_rows(items: list[Any] | tuple[Any, ...]) -> int | None:
    rows = {item.shape[0] if isinstance(item, _ARRAYS) and item.ndim else None for item in items}
    return rows.pop() if len(rows) == 1 else None


def _slice(item: Any, rows: int, span: slice, top: bool = False) -> Any:
    if isinstance(item, _ARRAYS):
        if not item.ndim or item.shape[0] != rows:
            return item
        if isinstance(item, Tensor) and item.is_sparse:
            return item.index_select(0, torch.arange(rows, device=item.device)[span])
        if isinstance(item, Tensor) and span.step > 1:
            return item[span].clone()  # dense again, so that the model can `view` it
        return item[span]
    if not top and _is_plain_sequence(item) and len(item) == rows and _shared_rows(item) != rows:
        return item[span]
    if (fields := children(item)) is None:
        return item
    return rebuild(item, {key: _slice(field, rows, span) for key, field in fields.items()})


def wider_padding(batch: Any, known: list[int]) -> list[int] | None:
    """How far the rows differ in each sign of padding, if that is over twice as far as is `known`.

    A mean over tokens can be told from one over rows only on rows that differ, so a measurement
    holds for the batches that are not much more uneven than its own.
    """
    signs = padding_signs(batch, count_rows(batch) or 1)
    spreads = (int(counts.max() - counts.min()) for counts in signs)
    pairs = list(zip_longest(spreads, known, fillvalue=0))
    return list(map(max, pairs)) if any(now > 2 * before for now, before in pairs) else None


def padding_signs(batch: Any, rows: int) -> Iterator[Tensor]:
    """For each tensor and each sign of padding, a count for each row."""
    for tensor in tensors_in(batch):
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.shape[:1] != (rows,):
            continue
        flat = tensor.reshape(rows, tensor.numel() // rows)
        is_index = flat.is_signed() and not (flat.is_floating_point() or flat.is_complex())
        yield from torch.stack(
            [
                (flat == 0).count_nonzero(1),  # a mask
                (flat < 0 if is_index else flat.isnan()).count_nonzero(1),  # an ignored target
                _leading_run(flat != flat[:, :1]),  # any padding token, on either side
                _leading_run((flat != flat[:, -1:]).flip(1)),
                (flat != flat[:1]).any(1).long(),  # a length or a class
            ]
        ).cpu()


def _leading_run(differs: Tensor) -> Tensor:
    """For each row, how many entries come before the first that is true."""
    return torch.nn.functional.pad(differs, (0, 1), value=True).byte().argmax(1)
