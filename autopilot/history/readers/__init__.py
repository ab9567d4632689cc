"""Reads the recorded metrics of a run, whichever trainer wrote them.

`locate` picks the reader for a source, `row_store` keeps the rows that it yields, `column_roles`
decides which column is the loss, the step and so on, and `steps` puts the rows in step order.
`history` joins these stages, and keeps apart the runs that share a file.
"""

from autopilot.history.readers.history import Histories, History, open_history
from autopilot.history.readers.names import ROLES
from autopilot.history.readers.source import HistoryError

__all__ = ["ROLES", "Histories", "History", "HistoryError", "open_history"]
