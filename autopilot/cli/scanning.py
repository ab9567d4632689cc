"""The `scan` command: runs the detectors over a past run's log and prints the findings."""

from pathlib import Path

from autopilot.cli import support
from autopilot.config_loading import load_config
from autopilot.core.errors import AutopilotError
from autopilot.history.readers import open_history
from autopilot.history.scan import scan as scan_rows
from autopilot.reports import wording
from autopilot.reports.chart import print_chart
from autopilot.reports.terminal import print_findings, print_timeline


def scan(source: str, config: Path | None, columns: list[str], as_json: bool) -> None:
    chosen: dict[str, str] = {}
    for choice in columns:
        role, equals, name = choice.partition("=")
        if not (role and equals and name):
            raise AutopilotError(f"--column takes ROLE=NAME, as in loss=train/ce, not '{choice}'")
        if chosen.setdefault(role.strip(), name) != name:
            raise AutopilotError(f"--column gives {role.strip()} twice; for a sum, write A+B")
    loaded = load_config(config, strict=False)
    history = open_history(source, chosen)
    result = scan_rows(history.rows(), loaded)
    notes = list(history.notes)
    if result.unlisted:
        notes.append(f"{result.unlisted:,} more findings and decisions are not listed.")
    if as_json:
        support.print_json(
            {
                "format": history.format,
                "columns": history.columns,
                "rows": result.rows,
                "notes": notes,
                "findings": result.findings,
                "decisions": result.decisions,
            }
        )
        return
    console = support.console()
    taken = ", ".join(f"{role}={name}" for role, name in history.columns.items())
    for line in (f"{history.format}, {result.rows:,} rows", f"columns: {taken}", *notes):
        console.print(wording.clean(line))
    print_chart(result.digest, console)
    answered = {(decision.detector, decision.step) for decision in result.decisions}
    others = [found for found in result.findings if (found.detector, found.step) not in answered]
    if result.decisions:
        print_timeline(result.digest, console)
    if others or not result.decisions:
        print_findings(others, console)
    if any(decision.intervention for decision in result.decisions):
        console.print(
            "\nAfter the first intervention the run would have gone differently, so later ones "
            "are no prediction."
        )
