"""Merges scalars that were logged one at a time, as TensorBoard and MLflow do, into rows."""

import heapq
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from autopilot.history.readers.source import Cells, Entry


class Scalar(NamedTuple):
    """One logged value. The time comes first so that streams merge in the order written."""

    time: float
    step: float
    name: str
    value: float


def merge_scalars(streams: Iterable[Iterable[Scalar]]) -> Iterator[Entry]:
    """Yields a row for each stretch of scalars that share a step."""
    cells: Cells = {}
    place = 0
    for number, (_, step, name, value) in enumerate(heapq.merge(*streams), 1):
        if cells and (cells["step"] != step or name in cells):
            yield place, cells
            cells = {}
        if not cells:
            place, cells = number, {"step": float(step)}
        cells.setdefault(name, value)
    if cells:
        yield place, cells
