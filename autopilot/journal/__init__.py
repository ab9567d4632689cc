"""The journal is the record of a run: an append-only JSON Lines file in its folder."""

from autopilot.journal.codec import FILE_NAME, FORMAT, JournalError
from autopilot.journal.io import Tail, Writer, find, read, read_start

__all__ = ["FILE_NAME", "FORMAT", "JournalError", "Tail", "Writer", "find", "read", "read_start"]
