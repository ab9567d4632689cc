"""Appends records to a journal."""

import os
import threading
from collections.abc import Callable
from pathlib import Path

from autopilot.core.records import Observation, Record
from autopilot.journal.codec import encode

_FLUSH_BYTES = 1 << 16
_HELD_BYTES = 1 << 25  # what is kept in memory while the disk refuses writes


class Writer:
    """Steps are buffered; any other record is in the file when `write` returns.

    Safe to call from several threads. A failing disk is reported once and never raises: lines wait
    in memory for it to recover, and past a bound the steps among them are dropped.
    """

    def __init__(self, path: Path, on_error: Callable[[str], None]) -> None:
        self._path = path
        self._on_error = on_error
        _drop_torn_line(path)
        self._file = path.open("ab", buffering=0)
        self._pending = bytearray()
        self._lock = threading.RLock()
        self._failing = False

    def write(self, record: Record) -> None:
        line = encode(record)
        routine = type(record) is Observation and record.kind in ("step", "aside")
        with self._lock:
            if routine and len(self._pending) > _HELD_BYTES:
                return
            self._pending += line
            if not routine or (len(self._pending) > _FLUSH_BYTES and not self._failing):
                self.flush()

    def flush(self, durable: bool = False) -> None:
        """Hands the buffer to the system; `durable` also waits for the disk."""
        with self._lock:
            if self._file.closed:
                return
            try:
                while self._pending:
                    del self._pending[: self._file.write(self._pending)]
                if durable:
                    os.fsync(self._file.fileno())
                self._failing = False
            except OSError as error:
                if not self._failing:
                    self._failing = True
                    self._on_error(f"cannot write {self._path} ({error}); training goes on")

    def close(self) -> None:
        with self._lock:
            self.flush(durable=True)
            self._file.close()


def _drop_torn_line(path: Path) -> None:
    """A kill can leave half a line, which the next record must not be glued to."""
    if not path.exists():
        return
    with path.open("r+b") as file:
        end = file.seek(0, os.SEEK_END)
        while end > 0:
            start = max(0, end - _FLUSH_BYTES)
            file.seek(start)
            newline = file.read(end - start).rfind(b"\n")
            if newline >= 0:
                end = start + newline + 1
                break
            end = start
        file.truncate(end)
