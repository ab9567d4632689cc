"""Reads the recorded metrics of a run, whichever trainer wrote them."""

from autopilot.history.readers.history import History, open_history
from autopilot.history.readers.names import ROLES
from autopilot.history.readers.source import HistoryError

__all__ = ["ROLES", "History", "HistoryError", "open_history"]
