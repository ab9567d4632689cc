"""Defines what every format's reader returns, and the error that the readers raise."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from autopilot.core.errors import AutopilotError

# A string is text that is no number; None is a JSON null. An empty cell has no entry.
Cells = dict[str, float | str | None]
Entry = tuple[int, Cells]  # its place in the source, counted in `Source.unit`, and its cells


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
