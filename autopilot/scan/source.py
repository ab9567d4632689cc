"""What every format's reader starts from and returns: text, numbers, and the raw rows of a run."""

import gzip
import heapq
import io
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TextIO

from autopilot.errors import AutopilotError

# A string is text that is no number; None is a JSON null. An empty cell has no entry.
Cells = dict[str, float | str | None]
Entry = tuple[int, Cells]  # its place in the source, counted in `Source.unit`, and its cells

MAX_LINE = 1 << 24  # characters
MAX_COLUMNS = 50_000
# As tqdm and Ultralytics draw it: `40%|##  |`, `40% ━━──`, or without a total `12it [00:03`.
PROGRESS_BAR = re.compile(
    r"(?<![\w.])(?:\d{1,3}%(?:\|[^|]*\|(?: *[\d.]+\w?/\d|$)| [━╸─])|\d+it \[\d)"
)

# Colours, cursor moves, window titles and links, from output that was meant for a terminal.
_ESCAPE_CODE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\)|[()].|[=>78])")
_UNSUPPORTED = {
    b"PK\x03\x04": "a zip archive (a workbook or a checkpoint, say)",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1": "a Parquet file",
    b":W&B": "W&B's own log (for a synced run, give wandb:ENTITY/PROJECT/ID)",
}

MIXED = ".,"  # as a decimal mark: the table uses both

_ABSENT = frozenset(
    {"", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "<na>", "null", "none", "no log"}
)
_NON_FINITE = {"#num!": math.nan, "nan(ind)": math.nan, "-nan(ind)": math.nan, "∞": math.inf}
_WRAPPED = re.compile(
    r"""(?:tensor|array|(?:np\.)?float\d+)\(\[?([^,\])]+).*\)  # a printed scalar
      | \[([^,]+)\] | ="(.*)" | '([^']*)'?                     # a list of one; kept as text
      | (\d+)\ ?/\ ?\d+                                        # 10/500""",
    re.VERBOSE,
)
_GROUPING = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234: one and a bit, or over a thousand
_SPELLINGS = {
    ".": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?(e[+-]?\d+)?"),
    ",": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?(e[+-]?\d+)?"),
}


class HistoryError(AutopilotError):
    """A history that cannot be read, or not without guessing."""


@dataclass
class Source:
    """The raw rows of a history, before any column has a role."""

    format: str
    entries: Iterable[Entry]  # in the order written; read once
    unit: str = "line"
    name: str = ""  # tells it from the other histories in the same file
    chronological: bool = False  # nobody can have sorted or shuffled the rows
    aliases: dict[str, str] = field(default_factory=dict)  # what a column really holds
    # Columns whose name an earlier one has too. It is complete once `entries` has been read.
    namesakes: set[str] = field(default_factory=set)


@dataclass
class Location:
    """A file or tracker run that has been found. `read` opens it, given a list for notes."""

    name: str
    read: Callable[[list[str]], list[Source]]


class NoteCounter:
    """Counts the rows that had one kind of problem, and reports them all in a single note."""

    def __init__(self, what: str, unit: str = "line") -> None:
        self._what, self._unit = what, unit
        self._count = self._first = 0

    def add(self, place: int) -> None:
        self._first = self._first or place
        self._count += 1

    def report(self, notes: list[str]) -> None:
        more = f" and {self._count - 1:,} more" if self._count > 1 else ""
        note = f"{self._what} ({self._unit} {self._first}{more})."
        if self._count and note not in notes:
            notes.append(note)


def quote_all(names: Iterable[str], most: int = 30) -> str:
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more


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


def open_bytes(path: Path) -> io.BufferedReader | gzip.GzipFile:
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return gzip.GzipFile(path) if compressed else path.open("rb")


def read_text(path: Path, most: int) -> str:
    """The first `most` characters of a text file, however it was compressed and encoded."""
    with _open_text(path) as file:
        return file.read(most).removeprefix("\ufeff")


def read_lines(path: Path) -> Iterator[str]:
    with _open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
            if len(line) == MAX_LINE:
                raise HistoryError(f"line {number} is over the limit of {MAX_LINE:,} characters")
            # Joined files leave byte-order marks, crashes leave NULs, DOS tools leave Ctrl-Z.
            yield without_escape_codes(line.lstrip("\ufeff\0\x1a"))


def without_escape_codes(text: str) -> str:
    return _ESCAPE_CODE.sub("", text) if "\x1b" in text else text


def _open_text(path: Path) -> TextIO:
    with open_bytes(path) as file:
        head = file.read(4)
    if kind := _UNSUPPORTED.get(head):
        raise HistoryError(f"this is {kind}; export the metrics as CSV or JSON Lines")
    return io.TextIOWrapper(open_bytes(path), json.detect_encoding(head), "replace")


def parse_number(text: str, mark: str | None = None) -> float | str | None:
    """Returns the number in a cell, None if the cell is empty, or else its text.

    `mark` is the decimal mark, and only settles forms such as 1,234 and 1.234. Without it, a
    point is a decimal point and 1,234 is text. With `MIXED`, both are text.
    """
    if mark in (".", None) or "." not in text:
        try:
            return float(text)
        except ValueError:
            pass
    bare = _normalise(text)
    if bare in _ABSENT:
        return None
    if bare in _NON_FINITE:
        return _NON_FINITE[bare]
    percent = bare.endswith("%")
    bare = bare.removesuffix("%").rstrip()
    if not is_ambiguous(bare):
        mark = decimal_mark(bare)
    elif mark == MIXED or (mark is None and "," in bare):
        return text.strip()
    if mark == ",":
        bare = bare.replace(".", "").replace(",", ".")
    elif mark == ".":
        bare = bare.replace(",", "")
    try:
        return float(f"{bare}e-2" if percent else bare)
    except ValueError:
        return text.strip()


def decimal_mark(text: str) -> str | None:
    """Returns the decimal mark of a number that can be read only one way, or else None."""
    bare = _normalise(text).removesuffix("%").rstrip()
    marks = [mark for mark, spelling in _SPELLINGS.items() if spelling.fullmatch(bare)]
    return marks[0] if len(marks) == 1 and any(map(str.isdigit, bare)) else None


def is_ambiguous(text: str) -> bool:
    return _AMBIGUOUS.fullmatch(text) is not None


def _normalise(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).strip().lower().replace("\u2212", "-")
    if wrapped := _WRAPPED.fullmatch(text):
        text = wrapped[wrapped.lastindex or 0]
    return _GROUPING.sub("", text)
