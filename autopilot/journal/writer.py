"""Appends records to a journal, with its running checksum."""

import os
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from zlib import crc32

from autopilot.core.records import Observation, Record
from autopilot.journal.checksum import seal
from autopilot.journal.codec import ROUTINE_KINDS, encode, encode_step

# Steps lost to a failing disk are replaced by one `aside` with this fact: [first, last].
DROPPED_STEPS = "dropped_steps"

_MOST_WAITING = 256  # encoding many steps at once costs a fraction of encoding each as it comes
_READ_BYTES = 1 << 20
_HELD_BYTES = 1 << 25  # what is kept in memory while the disk refuses writes


class Writer:
    """Writes a journal. Steps are buffered; any other record is in the file when `write` returns.

    It is safe to call from several threads. A failing disk is reported once and never raises.
    Lines wait in memory for the disk to recover. Past a bound the steps among them are dropped,
    and one record in their place says which.
    """

    def __init__(self, path: Path, on_error: Callable[[str], None]) -> None:
        self._path = path
        self._on_error = on_error
        self._checksum = _prepare_to_append(path)
        self._file = path.open("ab", buffering=0)
        self._waiting: deque[Record] = deque()
        self._pending = bytearray()  # encoded, and not yet taken by the disk
        self._gap: Observation | None = None  # stands for the steps dropped since the last line
        self._lock = threading.RLock()
        self._failing = self._dropping = False

    def write(self, record: Record) -> None:
        self._waiting.append(record)
        routine = type(record) is Observation and record.kind in ROUTINE_KINDS
        if not routine or len(self._waiting) >= _MOST_WAITING:
            self.flush()

    def flush(self, durable: bool = False) -> None:
        """Hands the buffer to the operating system. With `durable` it also waits for the disk."""
        with self._lock:
            if self._file.closed:
                return
            if self._failing:
                # If the disk has recovered, this makes room before any step is dropped.
                self._write_pending(durable=False)
            self._encode_waiting()
            self._write_pending(durable)
            if self._gap and not self._dropping:
                self._dropping = True
                self._on_error(
                    f"{self._path} has been unwritable for so long that steps are left out of it, "
                    f"from step {self._gap.step} on; decisions are still kept"
                )

    def close(self) -> None:
        with self._lock:
            self.flush(durable=True)
            self._file.close()

    def _encode_waiting(self) -> None:
        waiting, full = self._waiting, len(self._pending) >= _HELD_BYTES
        lines = bytearray()
        while waiting:
            record = waiting.popleft()
            if full and type(record) is Observation and record.kind in ROUTINE_KINDS:
                self._drop(record)
                continue
            if self._gap is not None:
                lines += encode(self._gap)
                self._gap = None
            if type(record) is Observation and record.kind == "step":
                lines += encode_step(record)
                continue
            lines += encode(record)
            if type(record) is not Observation or record.kind not in ROUTINE_KINDS:
                self._seal(lines)
        if lines:
            self._seal(lines)

    def _seal(self, lines: bytearray) -> None:
        sealed, self._checksum = seal(bytes(lines), self._checksum)
        self._pending += sealed
        lines.clear()

    def _drop(self, record: Observation) -> None:
        if record.kind == "step":
            first = self._gap.step if self._gap else record.step
            facts = {DROPPED_STEPS: [first, record.step]}
            self._gap = Observation("aside", first, record.time, {}, facts)  # type: ignore[arg-type]

    def _write_pending(self, durable: bool) -> None:
        try:
            while self._pending:
                del self._pending[: self._file.write(self._pending)]
            if durable:
                os.fsync(self._file.fileno())
            self._failing = self._dropping = False
        except OSError as error:
            if not self._failing:
                self._failing = True
                self._on_error(f"cannot write {self._path} ({error}); training goes on")


def _prepare_to_append(path: Path) -> int:
    """Cuts off the half line that a kill can leave, and returns the CRC of the lines before it."""
    if not path.is_file():
        return 0
    running = position = end = checksum = 0
    with path.open("r+b") as file:
        while block := file.read(_READ_BYTES):
            if whole := block.rfind(b"\n") + 1:
                end, checksum = position + whole, crc32(block[:whole], running)
                running = crc32(block[whole:], checksum)
            else:
                running = crc32(block, running)
            position += len(block)
        file.truncate(end)
    return checksum
