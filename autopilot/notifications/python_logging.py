"""Passes a run's events to the `autopilot` logger of Python's `logging`."""

import logging

from autopilot.core.records import Decision, End, Note, Outcome, Record, Start
from autopilot.journal.timeline import is_informational
from autopilot.reports import wording

_logger = logging.getLogger("autopilot")
_logger.addHandler(logging.NullHandler())  # else warnings would reach stderr a second time

_END_LEVELS = {"gave_up": logging.ERROR, "failed": logging.ERROR, "finished": logging.INFO}


def log_record(record: Record, run: str) -> None:
    """Logs a record. Handlers get it as `autopilot_record`, and `run` as `autopilot_run`."""
    match record:
        case Decision():
            level = logging.INFO if is_informational(record) else logging.WARNING
            level = logging.ERROR if record.gave_up else level
            done = f"{'would have ' * record.dry_run}{wording.done(record)}"
            text = f"{record.detector}: {record.message}; {done}"
        case Outcome():
            level = logging.INFO
            text = f"decision {record.decision}: {record.verdict}: {record.message}"
        case Note():
            level = logging.WARNING if record.topic == "warning" else logging.INFO
            text = record.message
        case Start():
            level, text = logging.INFO, "resumed" if record.step else "started"
        case End():
            level = _END_LEVELS.get(record.status, logging.WARNING)
            text = f"{record.status}: {record.message}" if record.message else record.status
        case _:
            return
    if _logger.isEnabledFor(level):
        extra = {"autopilot_run": run, "autopilot_record": record}
        _logger.log(level, "%s, step %d: %s", run, record.step, wording.clean(text), extra=extra)
