"""MLflow and W&B as views of the journal. Neither is imported until it is used."""

from autopilot.trackers.fetch import fetch_history, fetch_journal
from autopilot.trackers.publisher import Publisher, start
from autopilot.trackers.syncing import sync

__all__ = ["Publisher", "fetch_history", "fetch_journal", "start", "sync"]
