"""Tells people about a run's important events, through webhooks, Apprise and Python's `logging`."""

from autopilot.notifications.notifier import Notifier
from autopilot.notifications.python_logging import log_record
from autopilot.notifications.senders import AddressError, make_sender

__all__ = ["AddressError", "Notifier", "log_record", "make_sender"]
