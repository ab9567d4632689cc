"""Reads a journal in flat memory, whole or as it grows."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from autopilot.core.records import Observation, Record, Start
from autopilot.journal.checksum import ChecksumVerifier
from autopilot.journal.codec import FILE_NAME, ROUTINE_KINDS, JournalError, decode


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
            routine = type(record) is Observation and record.kind in ROUTINE_KINDS
            verify(line, sealed and not routine)
            yield record
    if not opened:
        raise JournalError(f"{path} is empty or does not open with a start record")


def _damage(path: Path, line: int, error: ValueError) -> JournalError:
    return JournalError(f"{path}, line {line}: not a journal record ({error})")
