"""Keeps a history's rows in a temporary file, with statistics on each column."""

import copy
import marshal
import math
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from autopilot.history.readers import names, numbers
from autopilot.history.readers.source import Cells, HistoryError, Source

MAX_COLUMNS = 50_000
_CHUNK_CELLS = 20_000
_PHASE_COLUMNS = frozenset({"phase", "split", "mode", "stage", "set", "subset", "type", "event"})
METRIC_COLUMNS = frozenset({"key", "tag", "metric", "name", "metric_name", "variable"})
_RUN_COLUMNS = frozenset(
    {"run", "run_id", "run_name", "run id", "run_uuid", "experiment", "trial", "fold", "seed"}
)
_RUN_INDEX = "\0run"  # a row's index into the run labels, under a name that no column has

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
        self.format, self.unit, self.aliases = source.format, source.unit, source.aliases
        self.chronological = source.chronological
        self.columns: dict[str, ColumnStats] = {}
        self._run_columns: list[str] = []
        self._run_labels: dict[str, int] = {}
        self._file = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._parent: RowStore | None = None  # keeps the file open for a part of another store
        rows = ((place, self._add_row(place, cells)) for place, cells in source.entries)
        self._chunks = self._write(("", row) for row in rows if row[1]).get("", [])

    def rows(self, backwards: bool = False) -> Iterator[Row]:
        direction = -1 if backwards else 1
        for start, length in self._chunks[::direction]:
            self._file.seek(start)
            yield from marshal.loads(self._file.read(length))[::direction]

    def partition(self, rows: Iterable[tuple[str, Row]]) -> dict[str, "RowStore"]:
        """Makes a store for each key, in one pass. They share this one's file and statistics."""
        parts = {}
        for key, chunks in self._write(rows).items():
            part = parts[key] = copy.copy(self)
            part._chunks, part._parent, part._run_labels = chunks, self, {}
        return parts

    def split_by_run(self) -> dict[str, "RowStore"]:
        """Splits the rows by a column such as `run` or `fold`, if one labels several runs."""
        labels = list(self._run_labels)
        rows = max((self.columns[name].count for name in self.columns), default=0)
        if not 1 < len(labels) <= rows / 2:  # a seed for each step labels no run
            return {}

        def labelled() -> Iterator[tuple[str, Row]]:
            index = 0.0
            for place, values in self.rows():
                index = values.pop(_RUN_INDEX, index)
                yield labels[int(index)], (place, values)

        return self.partition(labelled())

    def _write(self, rows: Iterable[tuple[str, Row]]) -> dict[str, list[tuple[int, int]]]:
        """Appends rows to the file, and returns each key's chunks as an offset and a length."""
        chunks: dict[str, list[tuple[int, int]]] = {}
        waiting: dict[str, list[Row]] = {}

        def flush() -> None:
            for key, chunk in waiting.items():
                start = self._file.seek(0, os.SEEK_END)
                chunks.setdefault(key, []).append((start, self._file.write(marshal.dumps(chunk))))
            waiting.clear()

        size = 0
        for key, row in rows:
            waiting.setdefault(key, []).append(row)
            if (size := size + len(row[1])) > _CHUNK_CELLS:
                flush()
                size = 0
        flush()
        return chunks

    def _add_row(self, place: int, cells: Cells) -> dict[str, float]:
        if str in map(type, cells.values()):
            cells = self._pivot(cells)
        values = {}
        for name, value in cells.items():
            if (column := self.columns.get(name)) is None:
                column = self.columns[name] = ColumnStats()
                if name.lower() in _RUN_COLUMNS:
                    self._run_columns.append(name)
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
        if values and (labels := [(n, cells[n]) for n in self._run_columns if n in cells]):
            label = ", ".join(
                v if isinstance(v, str) else f"{n} {v:.15g}" for n, v in labels if v is not None
            )
            values[_RUN_INDEX] = float(self._run_labels.setdefault(label, len(self._run_labels)))
        return values

    def _pivot(self, cells: Cells) -> Cells:
        """Moves labels into names: `key=loss, value=2` gives `loss`, `split=val` a prefix."""
        for name, label in list(cells.items()):
            if isinstance(label, str) and name.lower() in METRIC_COLUMNS:
                cells = {label if k.lower() == "value" else k: v for k, v in cells.items()}
        for name, label in cells.items():
            marks_phase = isinstance(label, str) and name.lower() in _PHASE_COLUMNS
            if marks_phase and (phase := names.words(str(label)) & names.HELD_OUT):
                return {names.in_phase(key, min(phase)): value for key, value in cells.items()}
        return cells
