"""Streams a journal, whole or as it grows."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from autopilot.core.records import Record, Start
from autopilot.journal.codec import FILE_NAME, JournalError, decode


def find(run: str | Path) -> Path:
    """The journal of a run folder; the journal's own path is accepted too."""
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
    """Reads on from `offset` at each call. A last line without its newline is left for later."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path = path
        self.offset = offset  # the byte after the last record yielded

    def records(self, on_damage: Callable[[str], None] | None = None) -> Iterator[Record]:
        """A line that is not a record raises, unless `on_damage` is there to be told of it."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                if line[-1:] != b"\n":
                    return
                try:
                    record = decode(line)
                except ValueError as error:
                    if line.strip():
                        if on_damage is None:
                            raise self._damaged(error) from None
                        on_damage(str(self._damaged(error)))
                    self.offset += len(line)
                    continue
                self.offset += len(line)
                yield record

    def _damaged(self, error: ValueError) -> JournalError:
        number, position = 1, 0
        with self.path.open("rb") as file:
            while (position := position + len(file.readline())) <= self.offset:
                number += 1
        return JournalError(f"{self.path}, line {number}: not a journal record ({error})")


def read(run: str | Path) -> Iterator[Record]:
    """Every record of a run, in order and in flat memory. The first is a `Start`."""
    path = find(run)
    records = Tail(path).records()
    first = next(records, None)
    if not isinstance(first, Start):
        raise JournalError(f"{path} is empty or does not open with a start record")
    yield first
    yield from records
