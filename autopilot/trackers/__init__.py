"""Publishes a run's journal to trackers, and reads it back. Each is imported only if used."""

from autopilot.trackers.base import PRIVATE, REPORT
from autopilot.trackers.publisher import Publisher, publish_late_end, renew_report, sync
from autopilot.trackers.sinks import fetch_history, fetch_journal, sink_named

__all__ = [
    "PRIVATE",
    "REPORT",
    "Publisher",
    "fetch_history",
    "fetch_journal",
    "publish_late_end",
    "renew_report",
    "sink_named",
    "sync",
]
