"""Reads JSON Lines, and JSON documents that hold rows or columns."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

from autopilot.scan import names
from autopilot.scan.source import (
    Cells,
    Entry,
    HistoryError,
    NoteCounter,
    Source,
    parse_number,
    quote_all,
    read_lines,
    read_text,
    without_escape_codes,
)

MAX_DOCUMENT = 1 << 27  # characters; a document is parsed whole
_OPENING = re.compile(r"""\s*(\{\s*(["'}]|$)|\[\s*([\[{\]]|$))""")
_COMMENT = re.compile(r"^[ \t]*(//|#|```).*", re.MULTILINE)
_VISIBLE = re.compile(r"\S")
# Unlike faster parsers, the standard one reads the NaN and Infinity that Python programs write.
_DECODER = json.JSONDecoder(parse_int=float)


def read_json(path: Path, notes: list[str]) -> list[Source] | None:
    """Returns the file's histories, or None if it is not JSON."""
    head = _COMMENT.sub("", without_escape_codes(read_text(path, 1 << 20)))
    lines = list(islice(filter(str.strip, head.splitlines()), 50))
    whole = [line.startswith("{") and _object(line) is not None for line in lines]
    opens = bool(lines and _OPENING.match(lines[0]))
    # A document may have a row on each line, but then there are commas between them.
    unjoined = any(whole[:1]) or any(map(all, pairwise(whole)))
    if len(lines) > 1 and (unjoined if opens else any(whole)):
        return [Source("JSON Lines", _lines(path, notes))]
    return _document(path) if opens else None


def _object(line: str) -> dict[str, Any] | None:
    try:
        value = _DECODER.decode(line)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _lines(path: Path, notes: list[str]) -> Iterator[Entry]:
    broken = NoteCounter("Left out lines that are cut short or are not JSON objects")
    for number, line in enumerate(read_lines(path), 1):
        if (row := _object(line)) is not None:
            yield number, _flatten(row)
        elif line.strip():
            broken.add(number)
    broken.report(notes)


def _flatten(row: dict[str, Any], prefix: str = "") -> Cells:
    cells: Cells = {}
    for key, value in row.items():
        name = prefix + key.strip()
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        if value is None or isinstance(value, float):
            cells[name] = value
        elif isinstance(value, dict):
            cells.update(_flatten(value, f"{name}/"))
        elif isinstance(value, str) and (parsed := parse_number(value)) is not None:
            cells[name] = parsed
    return cells


def _document(path: Path) -> list[Source]:
    data = _load(path)
    found = dict(_tables(data))
    if len(found) > 1:
        found = {key: rows for key, rows in found.items() if _has_loss(rows)} or found
    if not found and isinstance(data, dict):
        found = {"": [data]}
    runs: dict[str, dict[str, list[dict[str, Any]]]] = {}
    for key, rows in found.items():  # `a/train` and `a/val` are the two halves of run `a`
        parent, _, last = key.rpartition("/")
        runs.setdefault(parent if names.words(last) & names.PHASES else key, {})[key] = rows
    if all(names.words(key) & names.PHASES for key in found) and runs.keys() == found.keys():
        runs = {"": found}  # as in `train/log` and `val/log`
    return [_history(name if len(runs) > 1 else "", tables) for name, tables in runs.items()]


def _history(name: str, tables: dict[str, list[dict[str, Any]]]) -> Source:
    if list(tables) == ["log_history"]:
        entries = _trainer_log(tables["log_history"])
        return Source("Hugging Face trainer state", entries, "entry", name)
    rows = _join_phases(tables) if len(tables) > 1 else map(_flatten, chain(*tables.values()))
    return Source("JSON", enumerate(rows, 1), "entry", name)


def _join_phases(found: dict[str, list[dict[str, Any]]]) -> Iterable[Cells]:
    """Interleaves separate lists of training and validation rows in the order of logging."""
    phases = sorted(found, key=lambda phase: bool(names.words(phase) & names.HELD_OUT))
    tables = [[_flatten({"phase": phase, **row}) for row in found[phase]] for phase in phases]
    if all(any(_count(row, "step") is not None for row in table) for table in tables):
        return chain(*tables)
    if all(_count(row, "epoch") is not None for row in chain(*tables)):
        return sorted(chain(*tables), key=lambda row: _count(row, "epoch") or 0)
    if len(tables[-1]) == 1 and len(set(map(len, tables[:-1]))) == 1:  # a closing evaluation
        return chain(*zip(*tables[:-1], strict=True), tables[-1])
    if len(set(map(len, tables))) > 1:
        raise HistoryError(
            f"the lists {quote_all(phases)} differ in length, so their rows cannot be matched: "
            "give every row a step or an epoch"
        )
    return chain(*zip(*tables, strict=True))


def _count(row: Cells, unit: str) -> float | None:
    counts = (value for name, value in row.items() if names.rank(name, unit))
    return next((value for value in counts if isinstance(value, float)), None)


def _load(path: Path) -> Any:
    content = read_text(path, MAX_DOCUMENT + 1)
    if len(content) > MAX_DOCUMENT:
        raise HistoryError(
            f"a JSON document is limited to {MAX_DOCUMENT:,} characters; write it as JSON Lines "
            "or CSV, which have no limit"
        )
    content = _COMMENT.sub("", without_escape_codes(content)).rstrip("\0\x1a \t\n")
    values, end = [], 0
    try:
        while following := _VISIBLE.search(content, end):
            value, end = _DECODER.raw_decode(content, following.start())
            values.append(value)
    except json.JSONDecodeError as error:
        near = content[error.pos : error.pos + 30]
        cause = f"{error.msg.removesuffix(' at')} at {near!r}" if near else "the file is cut short"
        raise HistoryError(
            f"line {error.lineno}, column {error.colno}: not valid JSON ({cause})"
        ) from None
    return values[0] if len(values) == 1 else values


def _has_loss(rows: list[dict[str, Any]]) -> bool:
    return any("loss" in names.words(name) for row in rows for name in _flatten(row))


def _tables(data: Any, key: str = "") -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Yields every list of rows and every mapping of columns in a document, with its key."""
    if isinstance(data, list):
        if rows := [row for row in data if isinstance(row, dict)]:
            yield key, rows
    elif isinstance(data, dict):
        columns = dict(_columns(data))
        if any("loss" in names.words(name) for name in columns):
            yield key, _zip(columns)
            return
        tables = [
            table
            for name, value in data.items()
            for table in _tables(value, f"{key}/{name}" if key else name)
        ]
        yield from tables or ([(key, _zip(columns))] if columns and not key else [])


def _columns(data: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    for key, value in data.items():
        if isinstance(value, dict) and value and list(value) == list(map(str, range(len(value)))):
            value = list(value.values())  # as pandas writes a column
        if isinstance(value, dict):
            yield from _columns(value, f"{prefix}{key}/")
        elif isinstance(value, list) and value and not isinstance(value[0], dict | list):
            yield prefix + key, value


def _zip(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    known = {name: len(values) for name, values in columns.items() if names.is_known(name)}
    if len(set(known.values())) > 1:
        lengths = ", ".join(f"{name!r} has {length:,}" for name, length in known.items())
        raise HistoryError(
            f"the lists differ in length ({lengths}), so their values cannot be matched to steps: "
            "put null where a value was not logged"
        )
    length = max(known.values() or map(len, columns.values()))
    columns = {name: values for name, values in columns.items() if len(values) == length}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _trainer_log(rows: list[dict[str, Any]]) -> Iterator[Entry]:
    for number, row in enumerate(rows, 1):
        if "train_runtime" in row:
            continue  # the closing summary: its `train_loss` is the mean of the whole run
        cells = _flatten(row)
        for name in ("loss", "eval_loss"):
            # The Trainer omits what it did not log, so a null was a NaN before a strict writer.
            if name in cells and cells[name] is None:
                cells[name] = math.nan
        yield number, cells
