"""The commands `replay` and `report`, which read a run's journal."""

import contextlib
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.table import Table

from autopilot import journal
from autopilot.cli import support
from autopilot.config.loading import load_config
from autopilot.config.trackers import tracker_in
from autopilot.errors import AutopilotError
from autopilot.journal.io import is_live
from autopilot.journal.verify import Replay
from autopilot.journal.verify import replay as replay_records
from autopilot.journal.what_if import WhatIf, what_if
from autopilot.views import wording
from autopilot.views.chart import print_chart
from autopilot.views.overview import overview_of
from autopilot.views.report import RunReport, read_report
from autopilot.views.terminal import follow as follow_journal
from autopilot.views.terminal import print_summary, print_timeline

_NO_PREDICTION = (
    "From there on the run would have gone differently, so the recorded curve no longer predicts "
    "anything: later decisions are only what these policies make of a run that they did not steer."
)


@contextlib.contextmanager
def _journal_of(run: str) -> Iterator[Path]:
    if not tracker_in(run):
        yield journal.find(run)
        return
    from autopilot import trackers

    with tempfile.TemporaryDirectory() as folder:
        yield trackers.fetch_journal(run, Path(folder))


def _is_live(run: str, path: Path) -> bool | None:
    """Asked before the journal is read, since a run may end meanwhile. A tracker cannot tell."""
    return None if tracker_in(run) else is_live(path.parent)


@contextlib.contextmanager
def _while_output_is_read() -> Iterator[None]:
    """Ends printing quietly where a pipe closes, as under `head`: status 1 means "not verified"."""
    try:
        yield
        sys.stdout.flush()
    except (BrokenPipeError, SystemExit):  # rich turns the first into the second
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def replay(run: str, config: Path | None, follow: bool, as_json: bool) -> bool:
    """Shows a run, and returns whether its journal is verified."""
    other = load_config(config, strict=False) if config else None
    console = support.console()
    if follow:
        if as_json or other or not Path(run).exists():
            raise AutopilotError("--follow takes a run folder, and neither --json nor --config")
        support.wait_for_journal(run, math.inf)
    with _journal_of(run) as path:
        if follow:
            with _while_output_is_read():
                follow_journal(path, console)
        recorded, imagined = RunReport(), RunReport()
        recorded.live = _is_live(run, path)
        result = replay_records(journal.read(path), recorded.add)
        alternative = what_if(journal.read(path), other, result, imagined.add) if other else None
    with _while_output_is_read():
        if as_json:
            _print_json(result, recorded, alternative)
        else:
            if not follow:
                _print_run(imagined if alternative else recorded, alternative, console)
            _print_checks(result, recorded, console)
    return result.verified


def report(run: str, output: Path) -> None:
    from autopilot.views.html import write_report

    with _journal_of(run) as path:
        if output.exists() and output.samefile(path):
            raise AutopilotError(f"{output} is the journal itself; choose another file")
        recorded = read_report(path, _is_live(run, path))
        name = path.resolve().parent.name if Path(run).exists() else run
    write_report(recorded, output, name)
    print(f"wrote {output}")


def _print_json(result: Replay, run: RunReport, alternative: WhatIf | None) -> None:
    data = {
        "verified": result.verified,
        "steps": run.steps,
        "status": run.end.status if run.end else None,
        "verdict": overview_of(run.verdict()),
        "decisions": alternative.decisions if alternative else result.decisions,
        "superseded": result.superseded,
        "difference": result.difference,
        "problem": result.problem,
        "checks": result.checks,
    }
    if alternative:
        data |= {"recorded": result.decisions, "parting": alternative.parting}
        data["caveat"] = _NO_PREDICTION if alternative.parting else None
    support.print_json(data)


def _print_run(run: RunReport, alternative: WhatIf | None, console: Console) -> None:
    if not alternative:
        print_summary(run, console)
        console.print()
    print_chart(run, console)
    print_timeline(run, console)
    if alternative:
        _print_parting(alternative, console)


def _print_parting(alternative: WhatIf, console: Console) -> None:
    parting = alternative.parting
    if parting is None:
        console.print("\nThese policies would have made the same interventions.")
        return
    console.print(f"\nThe first intervention that differs is at step {parting.step}.", style="bold")
    console.print(wording.clean(f"recorded: {parting.recorded}"))
    console.print(wording.clean(f"these policies: {parting.derived}"))
    console.print(_NO_PREDICTION, style="yellow")


def _print_checks(result: Replay, run: RunReport, console: Console) -> None:
    table = Table.grid(padding=(0, 2))
    for check in result.checks:
        style = {"failed": "red", "skipped": "dim"}.get(check.result)
        table.add_row(check.result, check.name, wording.clean(check.detail), style=style)
    console.print()
    console.print(table)
    console.print()
    if result.verified:
        passed = [check.name for check in result.checks if check.result == "passed"]
        how = "re-derivation" if result.rederived else f"its {' and '.join(passed)} alone"
        how += " of a part" if 0 < result.rederived < len(result.starts) else ""
        so_far = "" if run.end else ", as far as it goes: it has no end record"
        console.print(f"Verified by {how}{so_far}.", style="green")
    elif difference := result.difference:
        first = f"Not verified: the first difference is at step {difference.step}."
        console.print(first, style="red")
        console.print(wording.clean(f"recorded: {difference.recorded}"))
        console.print(wording.clean(f"expected: {difference.derived}"))
    else:
        console.print(wording.clean(f"Not verified: {result.problem}"), style="red")
