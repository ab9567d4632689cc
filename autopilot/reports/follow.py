"""Watches a live run from another shell."""

from collections.abc import Iterator
from pathlib import Path
from time import monotonic, sleep, time

from rich.console import Console
from rich.live import Live
from rich.text import Text

from autopilot.core.records import Observation, Outcome, Record
from autopilot.journal import JournalError, Tail
from autopilot.reports import wording
from autopilot.reports.events import Event, is_news
from autopilot.reports.rate_limiter import RateLimiter
from autopilot.reports.run_summary import RunSummary
from autopilot.reports.terminal import (
    Timeline,
    is_notable,
    print_chart,
    print_summary,
    print_timeline,
)

_PLAIN_SECONDS = 30.0  # between status lines where they cannot be redrawn
_SILENT_SECONDS = 60.0
_SILENT_STEPS = 20  # a silence this many steps long, and at least that many seconds, is odd


def follow(journal_path: Path, console: Console, poll_seconds: float = 0.25) -> RunSummary:
    """Prints the run so far, then what happens next, until it ends. A killed run never does."""
    digest, tail = RunSummary(), Tail(Path(journal_path))
    for record in _news(tail):
        digest.add(record)
    print_timeline(digest, console)
    teller = _Teller(digest, console)
    next_plain = 0.0
    with Live(console=console, auto_refresh=False, transient=True) as live:
        while digest.end is None:
            if console.is_interactive:
                live.update(_status(digest), refresh=True)
            elif monotonic() >= next_plain:
                next_plain = monotonic() + _PLAIN_SECONDS
                console.print(_status(digest))
            sleep(poll_seconds)
            for record in _news(tail):
                digest.add(record)
                teller.tell(record)
    console.print()
    print_chart(digest, console)
    console.print()
    print_summary(digest, console)
    return digest


def _news(tail: Tail) -> Iterator[Record]:
    try:
        yield from tail.records()
    except OSError as error:
        raise JournalError(f"cannot follow {tail.path}: {error.strerror}") from None


class _Teller:
    def __init__(self, digest: RunSummary, console: Console) -> None:
        self._digest = digest
        self._timeline = Timeline(console, digest.steps, headed=bool(digest.start))
        self._repeats = RateLimiter()

    def tell(self, record: Record) -> None:
        if isinstance(record, Outcome):
            event = self._digest.events.find(record.decision)
            if event and is_news(event.decision, record) and self._repeats.due(record):
                self._timeline.outcome(record, event.decision)
        elif not isinstance(record, Observation):
            event = Event(record, order=0)
            if is_notable(event) and self._repeats.due(record):
                self._timeline.print(event)


def _status(digest: RunSummary) -> Text:
    if (seen := digest.latest) is None:
        since = f", {_ago(digest.start.time)} after the start" if digest.start else ""
        return Text(f"no step yet{since}", "dim")
    total = digest.start.setup.get("total_steps") if digest.start else None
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
