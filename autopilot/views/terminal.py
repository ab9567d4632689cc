"""Prints a recorded run, or follows a live one. Text from the run is never read as markup."""

from collections import Counter
from pathlib import Path
from time import monotonic, sleep, time

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from autopilot.journal import Tail
from autopilot.journal.io import is_live
from autopilot.journal.timeline import DecisionCount, Event
from autopilot.records import Decision, End, Finding, Note, Observation, Outcome, Start
from autopilot.views import wording
from autopilot.views.chart import print_chart
from autopilot.views.repeats import RateLimiter, group_repeats
from autopilot.views.report import RunReport

_FULL_REPEATS = 3
_MAX_EVIDENCE = 12
_STEP_WIDTH = 5
_POLL_SECONDS = 0.25
_PLAIN_SECONDS = 30.0  # between status lines where they cannot be redrawn
_SILENT_SECONDS = 60.0
_SILENT_STEPS = 20  # a pause is flagged once it exceeds both this many steps and those seconds

Rows = list[tuple[str, str]]


def print_timeline(run: RunReport, console: Console) -> None:
    """Prints each decision with its evidence and outcome, among the starts, warnings and ends."""
    events = [event for event in run.timeline.in_order() if _is_notable(event)]
    timeline = TimelinePrinter(console, run.steps)
    for group in group_repeats(events, _FULL_REPEATS):
        if len(group) > 1:
            timeline.repeats(run.timeline.count_group(group))
        else:
            timeline.print(group[0])
    if not any(isinstance(event.record, Decision) for event in events):
        console.print(Text("No decision was taken.", "dim"))


def print_findings(findings: list[Finding], console: Console) -> None:
    """Prints findings in step order. A detector that keeps firing is counted after a few."""
    timeline = TimelinePrinter(console, max((finding.step for finding in findings), default=0))
    ordered = sorted(findings, key=lambda finding: finding.step)
    seen: Counter[str] = Counter()
    for finding in ordered:
        seen[finding.detector] += 1
        if seen[finding.detector] <= _FULL_REPEATS:
            began = [] if finding.onset is None else [("began", f"at step {finding.onset:,}")]
            rows = began + _reasons(finding) + timeline.new_advice(finding)
            timeline.entry(finding.step, finding.detector, finding.message, rows, "yellow")
        elif seen[finding.detector] == _FULL_REPEATS + 1:
            rest = [one.step for one in ordered if one.detector == finding.detector][_FULL_REPEATS:]
            text = f"{len(rest):,} more in {wording.span(rest[0], rest[-1])}"
            timeline.entry(finding.step, finding.detector, text, [], "yellow")
    if not findings:
        console.print(Text("No detector fired.", "dim"))


def print_summary(run: RunReport, console: Console) -> None:
    summary = run.summary()
    console.print(_text(console, summary.verdict.headline, "bold"))
    _print_trimmed(console, _details(console, summary.rows(run.wants_perplexity)))


def _is_notable(event: Event) -> bool:
    return not isinstance(event.record, Note) or event.record.topic != "checkpoint"


class TimelinePrinter:
    """Prints entries beside a column of step numbers. Each piece of advice is given once."""

    def __init__(self, console: Console, last_step: int, headed: bool = False) -> None:
        self._console = console
        self._step_width = max(_STEP_WIDTH, len(f"{last_step:,}"))
        self._advised: set[str] = set()
        self._headed = headed

    def print(self, event: Event) -> None:
        record = event.record
        if isinstance(record, Decision):
            self._decision(record, event)
        elif isinstance(record, Start):
            title = "resumed" if record.step else "started"
            self.entry(record.step, title, wording.setup(record), [], "cyan")
        elif isinstance(record, End):
            colour = "red" if record.status in ("gave_up", "failed") else "cyan"
            self.entry(record.step, wording.words(record.status), record.message, [], colour)
        else:
            colour = "yellow" if record.topic == "warning" else "cyan"
            self.entry(record.step, record.topic, record.message, [], colour)

    def repeats(self, counted: DecisionCount) -> None:
        text = f"{counted.count:,} more in {wording.span(counted.first_step, counted.last_step)}"
        rows = [("dry run" if counted.dry_run else "action", ", ".join(counted.actions))]
        rows.append(("outcome", wording.verdicts(counted)))
        colour = "magenta" if counted.intervention else "yellow"
        self.entry(counted.first_step, counted.detector, text, rows, colour)

    def outcome(self, outcome: Outcome, decision: Decision) -> None:
        text = f"{decision.detector} at step {decision.step:,}: {outcome.message}".rstrip(": ")
        colour = "green" if outcome.verdict == "recovered" else "yellow"
        self.entry(outcome.step, wording.words(outcome.verdict), text, [], colour)

    def entry(self, step: int, title: str, text: str, rows: Rows, colour: str) -> None:
        console = self._console
        head = _text(console, title, f"bold {colour}")
        head = Text.assemble(head, _text(console, f": {text}" if text else ""))
        grid = Table.grid(padding=(0, 2, 0, 0))
        grid.add_column(justify="right", min_width=self._step_width, no_wrap=True)
        grid.add_column(overflow="fold")
        if not self._headed:
            self._headed = True
            grid.add_row(Text("step", "dim"))
        grid.add_row(Text(f"{step:,}", "bold"), head)
        if any(text for _, text in rows):
            grid.add_row("", _details(console, rows, len("evidence")))
        _print_trimmed(console, grid)

    def new_advice(self, about: Decision | Finding) -> Rows:
        lines = [line for line in wording.advice(about) if line not in self._advised]
        self._advised.update(lines)
        return [("advice", line) for line in lines]

    def _decision(self, decision: Decision, event: Event) -> None:
        rows = _reasons(decision)
        rows.append(("would have" if decision.dry_run else "action", wording.done(decision)))
        rows += [("outcome", wording.outcome(event)), *self.new_advice(decision)]
        if event.superseded:
            rows.append(("note", "a later resume went back to before this"))
        colour = "red" if decision.gave_up else "magenta" if decision.intervention else "yellow"
        self.entry(decision.step, decision.detector, decision.message, rows, colour)


def _reasons(about: Decision | Finding) -> Rows:
    evidence = [f"{label}: {value}" for label, value in wording.evidence(about)[:_MAX_EVIDENCE]]
    return [("evidence", "; ".join(evidence)), ("cause", wording.cause(about))]


def _details(console: Console, rows: Rows, label_width: int = 0) -> Table:
    grid = Table.grid(padding=(0, 2, 0, 0))
    grid.add_column(style="dim", min_width=label_width, overflow="fold")
    grid.add_column(overflow="fold")
    for label, text in rows:
        if text:
            grid.add_row(_text(console, label), _text(console, text))
    return grid


def _print_trimmed(console: Console, grid: Table) -> None:
    """Prints a table without the padding at the end of its lines."""
    for segments in console.render_lines(grid, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line)


def _text(console: Console, text: str, style: str = "") -> Text:
    return Text(wording.encodable(wording.clean(text), console.encoding), style)


def follow(journal_path: Path, console: Console) -> RunReport:
    """Prints the run so far, then each new record, until the run ends or its process is gone."""
    run, tail, repeats = RunReport(), Tail(journal_path), RateLimiter()
    for record in tail.records():
        run.add(record)
    print_timeline(run, console)
    timeline = TimelinePrinter(console, run.steps, headed=bool(run.start))
    next_plain = 0.0
    with Live(console=console, auto_refresh=False, transient=True) as live:
        while run.end is None and run.live is not False:
            if console.is_interactive:
                live.update(_status(run), refresh=True)
            elif monotonic() >= next_plain:
                next_plain = monotonic() + _PLAIN_SECONDS
                console.print(_status(run))
            sleep(_POLL_SECONDS)
            # Asked first, since a run writes its end before it lets go of the folder.
            run.live = is_live(tail.path.parent)
            for record in tail.records():
                run.add(record)
                if isinstance(record, Outcome):
                    if decision := repeats.decision_to_judge(record, run.timeline):
                        timeline.outcome(record, decision)
                elif not isinstance(record, Observation):
                    event = Event(record, order=0)
                    if _is_notable(event) and repeats.due(record):
                        timeline.print(event)
    console.print()
    print_chart(run, console)
    console.print()
    print_summary(run, console)
    return run


def _status(run: RunReport) -> Text:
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
