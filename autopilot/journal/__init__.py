"""The record of a run: append-only JSON Lines in its folder."""

from autopilot.journal.codec import FILE_NAME, FORMAT, JournalError
from autopilot.journal.reader import Tail, find, read
from autopilot.journal.writer import Writer

__all__ = ["FILE_NAME", "FORMAT", "JournalError", "Tail", "Writer", "find", "read"]
