"""Prints a live run's journal as it grows, for `autopilot replay --follow`."""

from collections.abc import Iterator
from pathlib import Path
from time import monotonic, sleep, time

from rich.console import Console
from rich.live import Live
from rich.text import Text

from autopilot.core.records import Observation, Outcome, Record
from autopilot.journal import JournalError, Tail
from autopilot.journal.io import is_live
from autopilot.journal.timeline import Event, adds_information
from autopilot.reports import wording
from autopilot.reports.chart import print_chart
from autopilot.reports.rate_limiter import RateLimiter
from autopilot.reports.run_summary import RunSummary
from autopilot.reports.terminal import TimelinePrinter, is_notable, print_summary, print_timeline

_PLAIN_SECONDS = 30.0  # between status lines where they cannot be redrawn
_SILENT_SECONDS = 60.0
_SILENT_STEPS = 20  # a pause is flagged once it exceeds both this many steps and those seconds


def follow(journal_path: Path, console: Console, poll_seconds: float = 0.25) -> RunSummary:
    """Prints the run so far, then each new record, until the run ends or its process is gone."""
    run, tail = RunSummary(), Tail(Path(journal_path))
    for record in _new_records(tail):
        run.add(record)
    print_timeline(run, console)
    printer = _LivePrinter(run, console)
    next_plain = 0.0
    with Live(console=console, auto_refresh=False, transient=True) as live:
        while run.end is None and run.live is not False:
            if console.is_interactive:
                live.update(_status(run), refresh=True)
            elif monotonic() >= next_plain:
                next_plain = monotonic() + _PLAIN_SECONDS
                console.print(_status(run))
            sleep(poll_seconds)
            # Asked first, since a run writes its end before it lets go of the folder.
            run.live = is_live(tail.path.parent)
            for record in _new_records(tail):
                run.add(record)
                printer.tell(record)
    console.print()
    print_chart(run, console)
    console.print()
    print_summary(run, console)
    return run


def _new_records(tail: Tail) -> Iterator[Record]:
    try:
        yield from tail.records()
    except OSError as error:
        raise JournalError(f"cannot follow {tail.path}: {error.strerror}") from None


class _LivePrinter:
    """Prints new records as timeline entries, and holds back frequent repeats."""

    def __init__(self, run: RunSummary, console: Console) -> None:
        self._run = run
        self._timeline = TimelinePrinter(console, run.steps, headed=bool(run.start))
        self._repeats = RateLimiter()

    def tell(self, record: Record) -> None:
        if isinstance(record, Outcome):
            event = self._run.timeline.find(record.decision)
            if event and adds_information(event.decision, record) and self._repeats.due(record):
                self._timeline.outcome(record, event.decision)
        elif not isinstance(record, Observation):
            event = Event(record, order=0)
            if is_notable(event) and self._repeats.due(record):
                self._timeline.print(event)


def _status(run: RunSummary) -> Text:
    if (seen := run.latest) is None:
        since = f", {_ago(run.start.time)} after the start" if run.start else ""
        return Text(f"no step yet{since}", "dim")
    total = run.start.setup.get("total_steps") if run.start else None
    parts = [f"step {seen.step:,}" + (f"/{total:,}" if total else "")]
    metrics = seen.metrics
    parts += [
        f"{name} {wording.number(metrics[name])}" for name in ("loss", "lr") if name in metrics
    ]
    parts.append(f"last step {_ago(seen.time)} ago")
    patience = max(_SILENT_SECONDS, _SILENT_STEPS * metrics.get("step_time", 0.0))
    if time() - seen.time > patience:
        return Text("  ".join([*parts, "(busy, hung or killed?)"]), "yellow")
    return Text("  ".join(parts), "dim")


def _ago(moment: float) -> str:
    seconds = round(time() - moment)
    return wording.duration(seconds) if seconds > 0 else "0 s"
