"""Opens a text file, however it was compressed and encoded."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from autopilot.history.readers.source import HistoryError

MAX_LINE = 1 << 24  # characters

# Colours, cursor moves, window titles and links, from output that was meant for a terminal.
_ESCAPE_CODE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\)|[()].|[=>78])")
_CONTROL_BYTE = re.compile(rb"[\x01-\x07\x0e-\x19]")
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # first: it begins with UTF-16's mark
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_UNSUPPORTED = {
    b"PK\x03\x04": "a zip archive (a workbook or a checkpoint, say)",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1": "a Parquet file",
    b":W&B": "W&B's own log (for a synced run, give wandb:ENTITY/PROJECT/ID)",
}


def open_bytes(path: Path) -> io.BufferedReader | gzip.GzipFile:
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return gzip.GzipFile(path) if compressed else path.open("rb")


def open_text(path: Path) -> TextIO:
    with open_bytes(path) as file:
        encoding = _encoding(file.read(1 << 16))
    return io.TextIOWrapper(open_bytes(path), encoding, errors="replace")


def lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
            if len(line) == MAX_LINE:
                raise HistoryError(f"line {number} is over the limit of {MAX_LINE:,} characters")
            # Joined files leave byte-order marks, crashes leave NULs, DOS tools leave Ctrl-Z.
            yield without_escape_codes(line.lstrip("\ufeff\0\x1a"))


def without_escape_codes(text: str) -> str:
    return _ESCAPE_CODE.sub("", text) if "\x1b" in text else text


def _encoding(head: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    for magic, kind in _UNSUPPORTED.items():
        if head.startswith(magic):
            raise HistoryError(f"this is {kind}; export the metrics as CSV or JSON Lines")
    start = head[:256]
    for zeros, letters, encoding in ((1, 0, "utf-16-le"), (0, 1, "utf-16-be")):
        if start[zeros::2].count(0) > len(start) / 4 and 0 not in start[letters::2]:
            return encoding
    if 0 in start and _CONTROL_BYTE.search(start):  # NULs alone are what a crash leaves in text
        raise HistoryError("this is a binary file; export the metrics as CSV or JSON Lines")
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"
