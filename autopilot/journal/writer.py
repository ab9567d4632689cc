"""Appends records to a journal."""

import os
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path

from autopilot.core.records import Observation, Record
from autopilot.journal.codec import encode

_MOST_WAITING = 256
_SEARCH_BYTES = 1 << 16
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
        self._waiting: deque[Record] = deque()
        self._pending = bytearray()
        self._lock = threading.RLock()
        self._failing = False

    def write(self, record: Record) -> None:
        # Encoding many steps at once costs a fraction of encoding each as it comes.
        self._waiting.append(record)
        if len(self._waiting) >= _MOST_WAITING or not _is_routine(record):
            self.flush()

    def flush(self, durable: bool = False) -> None:
        """Hands the buffer to the system; `durable` also waits for the disk."""
        with self._lock:
            if self._file.closed:
                return
            while self._waiting:
                record = self._waiting.popleft()
                if len(self._pending) < _HELD_BYTES or not _is_routine(record):
                    self._pending += encode(record)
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


def _is_routine(record: Record) -> bool:
    return type(record) is Observation and record.kind in ("step", "aside")


def _drop_torn_line(path: Path) -> None:
    """A kill can leave half a line, which the next record must not be glued to."""
    if not path.exists():
        return
    with path.open("r+b") as file:
        end = file.seek(0, os.SEEK_END)
        while end > 0:
            start = max(0, end - _SEARCH_BYTES)
            file.seek(start)
            newline = file.read(end - start).rfind(b"\n")
            if newline >= 0:
                end = start + newline + 1
                break
            end = start
        file.truncate(end)
