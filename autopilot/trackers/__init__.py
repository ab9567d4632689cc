"""Publishes a run's journal to MLflow and W&B, and reads it back. Each is imported only if used."""

from autopilot.trackers.fetch import fetch_history, fetch_journal
from autopilot.trackers.publisher import Publisher, start
from autopilot.trackers.syncing import sync

__all__ = ["Publisher", "fetch_history", "fetch_journal", "start", "sync"]
