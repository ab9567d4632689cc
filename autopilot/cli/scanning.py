"""The `scan` command: runs the detectors over past runs' logs and prints what they suspect."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from autopilot.cli import support
from autopilot.config.loading import load_config
from autopilot.config.model import Config
from autopilot.errors import AutopilotError
from autopilot.scan.findings import Scan, for_moving_objective
from autopilot.scan.findings import scan as scan_rows
from autopilot.scan.history import Histories, History
from autopilot.scan.source import quote_all
from autopilot.views import wording
from autopilot.views.chart import print_chart
from autopilot.views.terminal import print_findings, print_timeline

_MOST_DETAILED = 5  # of several runs, how many get a chart and a timeline
_FINDING_KEYS = ("detector", "step", "message", "evidence", "advice")  # the rest is the engine's
_ONLY_A_CURVE = (
    "These are suspicions, since a log holds only the curve. A live run would have tested whether "
    "a rise came from the weights or from the data before it acted. After its first intervention "
    "it would have gone differently, so later ones are no prediction."
)


@dataclass
class _ScannedRun:
    """One run's scan, with how its history was read."""

    name: str
    format: str
    columns: dict[str, str]
    notes: list[str]
    result: Scan


def scan(
    source: str, config: Path | None, columns: list[str], only: str | None, as_json: bool
) -> None:
    histories = Histories(source, _column_choices(columns))
    loaded = load_config(config, strict=False)
    names, runs = [], []
    for history in histories:
        names.append(history.name)
        if only is None or _is_named(history.name, only):
            runs.append(_scan_run(history, loaded))
    unreadable = {
        name: cause
        for name, cause in histories.unreadable.items()
        if only is None or _is_named(name, only)
    }
    if not runs:
        known = f"its runs are {quote_all(names)}" if any(names) else "it holds only one run"
        raise AutopilotError(f"--run {only}: {next(iter(unreadable.values()), known)}")
    if as_json:
        support.print_json(_as_json(runs, unreadable))
        return
    console = support.console()
    if len(runs) == 1 and not unreadable:
        _print_run(runs[0], console)
    else:
        _print_runs(runs, unreadable, console)
    if any(run.result.findings for run in runs):
        console.print(f"\n{_ONLY_A_CURVE}")


def _column_choices(columns: list[str]) -> dict[str, str]:
    chosen: dict[str, str] = {}
    for choice in columns:
        role, equals, name = choice.partition("=")
        if not (role and equals and name):
            raise AutopilotError(f"--column takes ROLE=NAME, as in loss=train/ce, not '{choice}'")
        if chosen.setdefault(role.strip(), name) != name:
            raise AutopilotError(f"--column gives {role.strip()} twice; for a sum, write A+B")
    return chosen


def _is_named(name: str, wanted: str) -> bool:
    """Whether `wanted` is this run's name, with or without its attempt's number or MLflow id."""
    return name == wanted or name.startswith((f"{wanted}, ", f"{wanted} ("))


def _scan_run(history: History, config: Config) -> _ScannedRun:
    moving = bool(history.reward or history.adversarial)
    result = scan_rows(history.rows(), for_moving_objective(config) if moving else config)
    notes = list(history.notes)
    if moving:
        reason = f"Beside the reward {history.reward!r}" if history.reward else "In a GAN"
        notes.append(f"{reason}, the loss is no measure of progress, so a rise in it is no fault.")
    if result.unlisted:
        notes.append(f"{result.unlisted:,} more findings and decisions are not listed.")
    return _ScannedRun(history.name, history.format, history.columns, notes, result)


def _as_json(runs: list[_ScannedRun], unreadable: dict[str, str]) -> dict[str, Any]:
    """The `--json` output: each run under `runs`, and all runs together in the other keys."""
    each: list[dict[str, Any]] = [
        {
            "name": run.name,
            "format": run.format,
            "columns": run.columns,
            "rows": run.result.rows,
            "notes": run.notes,
            "findings": [
                {key: getattr(found, key) for key in _FINDING_KEYS} | {"run": run.name}
                for found in run.result.findings
            ],
            "decisions": [asdict(made) | {"run": run.name} for made in run.result.decisions],
        }
        for run in runs
    ]
    notes = [f"{run.name}: {note}" if run.name else note for run in runs for note in run.notes]
    return {
        "format": runs[0].format,
        "columns": runs[0].columns,
        "rows": sum(run.result.rows for run in runs),
        "notes": notes + [f"{name} was not read: {cause}" for name, cause in unreadable.items()],
        "findings": [found for run in each for found in run["findings"]],
        "decisions": [made for run in each for made in run["decisions"]],
        "caveat": _ONLY_A_CURVE if any(run.result.findings for run in runs) else None,
        "runs": each,
        "unreadable": unreadable,
    }


def _print_runs(runs: list[_ScannedRun], unreadable: dict[str, str], console: Console) -> None:
    formats = ", ".join(dict.fromkeys(run.format for run in runs))
    console.print(f"{formats}, {len(runs) + len(unreadable):,} runs\n")
    table = Table(box=None, pad_edge=False)
    table.add_column("run", overflow="fold")
    table.add_column("rows", justify="right")
    table.add_column("suspected", overflow="fold")
    for run in runs:
        first: dict[str, int] = {}
        for finding in run.result.findings:
            first.setdefault(finding.detector, finding.step)
        found = ", ".join(f"{detector} at {step:,}" for detector, step in first.items())
        cells = (wording.clean(run.name), f"{run.result.rows:,}", found or "nothing")
        table.add_row(*cells, style="yellow" if found else None)
    for name, cause in unreadable.items():
        table.add_row(wording.clean(name), "", wording.clean(f"not read: {cause}"), style="red")
    console.print(table)
    troubled = [run for run in runs if run.result.findings]
    for run in troubled[:_MOST_DETAILED]:
        console.print()
        _print_run(run, console)
    console.print("\n--run NAME shows one run, with the columns taken and the notes on its rows.")


def _print_run(run: _ScannedRun, console: Console) -> None:
    result = run.result
    if run.name:
        console.print(wording.clean(run.name), style="bold")
    taken = ", ".join(f"{role}={name}" for role, name in run.columns.items())
    for line in (f"{run.format}, {result.rows:,} rows", f"columns: {taken}", *run.notes):
        console.print(wording.clean(line))
    print_chart(result.report, console)
    answered = {(decision.detector, decision.step) for decision in result.decisions}
    others = [found for found in result.findings if (found.detector, found.step) not in answered]
    if result.decisions:
        print_timeline(result.report, console)
    if others or not result.decisions:
        print_findings(others, console)
