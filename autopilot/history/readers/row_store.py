"""Keeps a history's rows in a temporary file, with statistics on each column."""

import marshal
import math
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from autopilot.history.readers import names, numbers
from autopilot.history.readers.source import Cells, HistoryError, Source

MAX_COLUMNS = 50_000
_CHUNK_CELLS = 20_000
_PHASE_COLUMNS = frozenset({"phase", "split", "mode", "stage", "set", "subset", "type", "event"})
_METRIC_COLUMNS = frozenset({"key", "tag", "metric", "name", "metric_name", "variable"})
_RUN_COLUMNS = frozenset({"run", "run_id", "run_name", "run id", "run_uuid"})

Row = tuple[int, dict[str, float]]  # its place in the source, and its numbers


@dataclass(slots=True)
class ColumnStats:
    """What one column holds: how many numbers, whether they vary, and any text."""

    count: int = 0  # of numbers
    fingerprint: int = 0  # equal for columns that hold the same series
    first: float = 0.0
    varies: bool = False
    nulls: int = 0
    text: tuple[int, str] | None = None  # the first cell that is no number, and its place

    @property
    def ambiguous(self) -> bool:
        return self.text is not None and numbers.is_ambiguous(self.text[1])


class RowStore:
    """The numeric rows of a source, which is read once. They can be reread in either order."""

    def __init__(self, source: Source) -> None:
        self.unit = source.unit
        self.columns: dict[str, ColumnStats] = {}
        self.runs: dict[str, set[str]] = {}  # up to a few values of each run column
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._chunks: list[tuple[int, int]] = []
        chunk: list[Row] = []
        size = 0
        for place, cells in source.entries:
            if values := self._add_row(place, cells):
                chunk.append((place, values))
                if (size := size + len(values)) > _CHUNK_CELLS:
                    self._write_chunk(chunk)
                    chunk, size = [], 0
        self._write_chunk(chunk)

    def rows(self, backwards: bool = False) -> Iterator[Row]:
        direction = -1 if backwards else 1
        for start, length in self._chunks[::direction]:
            self._file.seek(start)
            yield from marshal.loads(self._file.read(length))[::direction]

    def _write_chunk(self, chunk: list[Row]) -> None:
        self._chunks.append((self._file.tell(), self._file.write(marshal.dumps(chunk))))

    def _add_row(self, place: int, cells: Cells) -> dict[str, float]:
        if str in map(type, cells.values()):
            cells = self._pivot(cells)
        values = {}
        for name, value in cells.items():
            if (column := self.columns.get(name)) is None:
                column = self.columns[name] = ColumnStats()
                if len(self.columns) > MAX_COLUMNS:
                    raise HistoryError(f"it is over the limit of {MAX_COLUMNS:,} columns")
            if isinstance(value, float):
                values[name] = value
                if not column.count:
                    column.first = value
                elif value != column.first:
                    column.varies = True
                column.count += 1
                column.fingerprint = hash((column.fingerprint, 0 if math.isnan(value) else value))
            elif value is None:
                column.nulls += 1
            elif column.text is None:
                column.text = (place, value)
        return values

    def _pivot(self, cells: Cells) -> Cells:
        """Moves labels into names: `key=loss, value=2` gives `loss`, `split=val` a prefix."""
        for name, label in list(cells.items()):
            if not isinstance(label, str):
                continue
            kind = name.lower()
            if kind in _METRIC_COLUMNS:
                cells = {label if k.lower() == "value" else k: v for k, v in cells.items()}
            elif kind in _RUN_COLUMNS and len(runs := self.runs.setdefault(name, set())) < 5:
                runs.add(label)
        for name, label in cells.items():
            marks_phase = isinstance(label, str) and name.lower() in _PHASE_COLUMNS
            if marks_phase and (phase := names.words(str(label)) & names.HELD_OUT):
                return {_in_phase(key, min(phase)): value for key, value in cells.items()}
        return cells


def _in_phase(name: str, phase: str) -> str:
    shared = names.rank(name, "step") or names.rank(name, "epoch") or names.rank(name, "lr")
    return name if shared or names.words(name) & names.HELD_OUT else f"{phase}_{name}"
