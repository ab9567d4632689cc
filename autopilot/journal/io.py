"""Writes the journal file and reads it in flat memory: whole, skimmed, or as it grows.

From format 2 on a line may end with the key `crc32`, whose value is the CRC-32 of every byte of the
file before that key. The writer adds it to each record that is not a routine step, and to the last
line of each write. It shows damage and careless edits. It is no signature: anyone can compute it.
"""

import contextlib
import errno
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from zlib import crc32

from autopilot.journal.codec import FILE_NAME, JournalError, decode, encode, encode_step
from autopilot.records import Facts, Observation, Record, Start

_CRC_KEY = b',"crc32":"'
_CRC_SUFFIX = _CRC_KEY + b'%08x"}\n'
_CRC_LENGTH = len(_CRC_SUFFIX % 0)
_DECISION_PREFIX = b'{"type":"decision"'
_STEP_PREFIX = b'{"type":"observation","kind":"step"'
_ROUTINE_KINDS = ("step", "aside")  # the observations that are written in batches

LOCK_FILE = ".lock"  # in the run folder, held by the process that writes the journal

_MOST_WAITING = 256  # encoding many steps at once costs a fraction of encoding each as it comes
_READ_BYTES = 1 << 20
_HELD_BYTES = 1 << 25  # what is kept in memory while the disk refuses writes


def seal(lines: bytes, running: int) -> tuple[bytes, int]:
    """Adds the checksum to the last of `lines`, which follow bytes whose CRC is `running`.

    Returns the sealed lines and the CRC after them.
    """
    body = lines[:-2]  # without the last line's closing brace and newline
    running = crc32(body, running)
    suffix = _CRC_SUFFIX % running
    return body + suffix, crc32(suffix, running)


@dataclass(slots=True)
class ChecksumVerifier:
    """Follows a journal from its first line, and notes the first checksum that is wrong."""

    lines: int = 0
    last_good_line: int = 0  # the lines up to this one are as they were written
    problem: str | None = None
    _running: int = 0

    def add(self, line: bytes, required: bool) -> None:
        """Checks the next line. With `required`, it is one that must carry a checksum."""
        self.lines += 1
        if line.endswith(b'"}\n') and line.startswith(_CRC_KEY, -_CRC_LENGTH):
            if line[-_CRC_LENGTH:] != _CRC_SUFFIX % crc32(line[:-_CRC_LENGTH], self._running):
                self._fail("does not match")
            elif self.problem is None:
                self.last_good_line = self.lines
        elif required:
            self._fail("is missing")
        self._running = crc32(line, self._running)

    def _fail(self, how: str) -> None:
        first, last = self.last_good_line + 1, self.lines
        where = f"line {last}" if first == last else f"lines {first} to {last}"
        self.problem = self.problem or (
            f"the checksum of line {last} {how}, so the journal was changed at {where}"
        )


class Writer:
    """Writes a journal. Steps are buffered; any other record is in the file when `write` returns.

    It is safe to call from several threads. A failing disk is reported once and never raises.
    Lines wait in memory for the disk to recover. Past a bound the steps among them are dropped,
    and one record in their place says which.
    """

    def __init__(self, path: Path, on_error: Callable[[str], None], buffered: bool = True) -> None:
        self._path, self._most_waiting = path, _MOST_WAITING if buffered else 1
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
        routine = type(record) is Observation and record.kind in _ROUTINE_KINDS
        if not routine or len(self._waiting) >= self._most_waiting:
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
            if full and type(record) is Observation and record.kind in _ROUTINE_KINDS:
                self._drop(record)
                continue
            if self._gap is not None:
                lines += encode(self._gap)
                self._gap = None
            if type(record) is Observation and record.kind == "step":
                lines += encode_step(record)
                continue
            lines += encode(record)
            if type(record) is not Observation or record.kind not in _ROUTINE_KINDS:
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
            facts = Facts(dropped_steps=[first, record.step])
            self._gap = Observation("aside", first, record.time, {}, facts)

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
    size = checksum = 0
    with path.open("r+b") as file:
        for line in file:
            if line.endswith(b"\n"):
                size, checksum = size + len(line), crc32(line, checksum)
        file.truncate(size)
    return checksum


def find(run: str | Path) -> Path:
    """The journal of a run folder. The journal's own path is accepted too."""
    path = Path(os.path.expanduser(run))  # noqa: PTH111 (Path's raises on ~name)
    if path.is_file():
        return path
    if (path / FILE_NAME).is_file():
        return path / FILE_NAME
    if not path.exists():
        raise JournalError(f"{path} does not exist")
    inside = sorted(path.glob(f"*/{FILE_NAME}"), key=lambda file: file.stat().st_mtime)
    hint = f"; the newest run inside it is {inside[-1].parent}" if inside else ""
    raise JournalError(f"{path} is not a run folder: it holds no {FILE_NAME}{hint}")


class Tail:
    """Follows a growing journal: each call of `records` reads on from `offset`.

    A last line without its newline is still being written, and is left for the next call.
    """

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path = path
        self.offset = offset  # the byte after the last record yielded

    def records(self, on_damage: Callable[[str], None] | None = None) -> Iterator[Record]:
        """Yields the new records. A damaged line goes to `on_damage`, or raises `JournalError`."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                if line[-1:] != b"\n":
                    return
                try:
                    record = decode(line)
                except ValueError as error:
                    if line.strip():
                        damage = _damage(self.path, self._line_number(), error)
                        if on_damage is None:
                            raise damage from None
                        on_damage(str(damage))
                    self.offset += len(line)
                    continue
                self.offset += len(line)
                yield record

    def skip_to_decision(self) -> bool:
        """Passes over the new lines without decoding them, up to a decision if there is one."""
        with self.path.open("rb", buffering=_READ_BYTES) as file:
            file.seek(self.offset)
            for line in file:
                if line[-1:] != b"\n":
                    break
                if line.startswith(_DECISION_PREFIX):
                    return True
                self.offset += len(line)
        return False

    def _line_number(self) -> int:
        number, position = 1, 0
        with self.path.open("rb") as file:
            while (position := position + len(file.readline())) <= self.offset:
                number += 1
        return number


class Reader:
    """An iterator over all the records of a journal, the first of which is a `Start`.

    It verifies the checksums on the way. A wrong one raises nothing, so that an edited journal can
    still be looked at: see `checksums` afterwards.
    """

    def __init__(self, run: str | Path) -> None:
        self.checksums = ChecksumVerifier()
        self._records = _records(run, self.checksums)

    def __iter__(self) -> Iterator[Record]:
        return self._records

    def __next__(self) -> Record:
        return next(self._records)


def read(run: str | Path) -> Reader:
    """Every record of a run, in order. A damaged line raises `JournalError` when it is reached."""
    return Reader(run)


def read_start(run: str | Path) -> Start:
    """The start record that a run's journal opens with."""
    start = next(read(run))
    assert isinstance(start, Start)
    return start


def _records(run: str | Path, checksums: ChecksumVerifier) -> Iterator[Record]:
    path, verify = find(run), checksums.add
    opened = sealed = False
    with path.open("rb") as file:
        for line in file:
            if line[-1:] != b"\n":
                break
            try:
                record = decode(line)
            except ValueError as error:
                if line.strip():
                    raise _damage(path, checksums.lines + 1, error) from None
                verify(line, False)
                continue
            if type(record) is Start:
                opened, sealed = True, record.format >= 2
            elif not opened:
                break
            routine = type(record) is Observation and record.kind in _ROUTINE_KINDS
            verify(line, sealed and not routine)
            yield record
    if not opened:
        raise JournalError(f"{path} is empty or does not open with a start record")


def _damage(path: Path, line: int, error: ValueError) -> JournalError:
    return JournalError(f"{path}, line {line}: not a journal record ({error})")


def skim(
    path: Path, end: int | None = None, on_damage: Callable[[str], None] | None = None
) -> Iterator[Record]:
    """Every record before byte `end`, but of the steps only the last since the latest start.

    That step comes last. A damaged line is passed over, after a call of `on_damage` with its
    number and fault. Damage in the steps that are left out goes unnoticed.
    """
    last_step, position = None, 0
    with path.open("rb", buffering=_READ_BYTES) as file:
        for number, line in enumerate(file, 1):
            if line[-1:] != b"\n" or (end is not None and (position := position + len(line)) > end):
                break  # a line without its newline is still being written
            if line.startswith(_STEP_PREFIX):
                last_step = line
            elif line.strip():
                try:
                    record = decode(line)
                except ValueError as error:
                    if on_damage:
                        on_damage(f"line {number}: {error}")
                    continue
                if isinstance(record, Start):
                    last_step = None
                yield record
    if last_step:
        with contextlib.suppress(ValueError):
            yield decode(last_step)


def is_live(run_dir: Path) -> bool | None:
    """Whether a process holds the folder's lock. None where the file system cannot tell."""
    path = run_dir / LOCK_FILE
    try:
        if not path.is_file():
            return False
        # Closing any descriptor of the file would drop this process's own lock.
        if _is_open_here(path.stat()):
            return True
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return None
    try:
        if sys.platform == "win32":
            os.read(descriptor, 1)  # fails while another process has locked that byte
        else:
            os.lockf(descriptor, os.F_TEST, 0)
    except OSError as error:
        return True if error.errno in (errno.EACCES, errno.EAGAIN) else None
    finally:
        os.close(descriptor)
    return False


def _is_open_here(file: os.stat_result) -> bool:
    with contextlib.suppress(OSError):
        for entry in Path("/dev/fd").iterdir():
            with contextlib.suppress(OSError):
                if os.path.samestat(os.fstat(int(entry.name)), file):
                    return True
    return False
