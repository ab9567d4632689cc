"""`autopilot runs`: finds the run folders under a directory, and prints a row for each."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import get_args

from rich.cells import cell_len
from rich.text import Text

from autopilot.cli import support
from autopilot.errors import AutopilotError
from autopilot.journal import FILE_NAME
from autopilot.journal.io import LOCK_FILE
from autopilot.redact import redact
from autopilot.views import wording
from autopilot.views.overview import Overview, read_overview
from autopilot.views.verdict import Level

_DEFAULT_DIRECTORY = Path("autopilot-runs")
# The trackers keep copies of journals, and the others are large and hold no runs.
_NOT_SEARCHED = {"mlruns", "mlartifacts", "wandb", "site-packages", "node_modules", "__pycache__"}
_PARTS_OF_A_RUN = {"checkpoints", "snapshots", "batches", "hangs", "best"}
_COLOURS = {"bad": "red", "warn": "yellow", "good": "green"}
_GAP = "  "
_LEAST_CAUSE_WIDTH = 18
_LEAST_NAME_WIDTH = 12


def list_runs(directory: Path | None, as_json: bool) -> None:
    root = directory or (_DEFAULT_DIRECTORY if _DEFAULT_DIRECTORY.is_dir() else Path())
    root = Path(os.path.expanduser(root))  # noqa: PTH111 (Path's raises on ~name)
    if not root.is_dir():
        raise AutopilotError(f"{root} {'is not a folder' if root.exists() else 'does not exist'}")
    runs = [(folder, read_overview(folder)) for folder in _run_folders(root, set())]
    runs.sort(key=lambda run: (get_args(Level).index(run[1].level), run[1].status != "live"))
    if as_json:
        rows = [
            {"run_dir": redact(str(folder)), "name": _name(folder, root), **asdict(overview)}
            for folder, overview in runs
        ]
        support.print_json({"runs": rows})
    elif runs:
        _print_table([(_name(folder, root), overview) for folder, overview in runs])
    else:
        print(wording.clean(f"There is no run under {root.absolute()}."))


def _run_folders(folder: Path, seen: set[tuple[int, int]]) -> Iterator[Path]:
    """Each run folder once, by name. One that cannot be opened counts, so that it gets a row."""
    try:
        about = folder.stat()
        if (about.st_dev, about.st_ino) in seen:
            return
        seen.add((about.st_dev, about.st_ino))
        entries = {entry.name: entry.is_dir() for entry in os.scandir(folder)}
    except OSError:
        yield folder
        return
    if is_run := FILE_NAME in entries or LOCK_FILE in entries:
        yield folder
    skipped = _NOT_SEARCHED | _PARTS_OF_A_RUN if is_run else _NOT_SEARCHED
    if folder.name == "artifacts":  # of an MLflow run, in a store of any name
        skipped = skipped | {"autopilot"}
    for name, is_folder in sorted(entries.items()):
        if is_folder and name not in skipped and not name.startswith("."):
            yield from _run_folders(folder / name, seen)


def _name(folder: Path, root: Path) -> str:
    return wording.clean(folder.resolve().name if folder == root else folder.relative_to(root))


def _print_table(runs: list[tuple[str, Overview]]) -> None:
    console = support.console()
    metrics = Counter(name for _, overview in runs for name in overview.validation)
    metric = "val_loss" if "val_loss" in metrics or not metrics else metrics.most_common(1)[0][0]
    rows = [
        ["run", "verdict", "status", "steps", wording.shorten(metric, 14) + " ", "acted", "cause"]
    ]
    rows += [_cells(name, overview, metric) for name, overview in runs]
    rows = [[wording.encodable(cell, console.encoding) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    if console.is_terminal or "COLUMNS" in os.environ:  # a pipe gets whole names, for grep
        room = console.width - sum(widths[1:-1]) - len(_GAP) * (len(widths) - 1)
        for_cause = min(widths[-1], _LEAST_CAUSE_WIDTH)
        widths[0] = min(widths[0], max(room - for_cause, _LEAST_NAME_WIDTH))
        widths[-1] = max(room - widths[0], 8)
    styles = ["bold", *(_COLOURS[overview.level] for _, overview in runs)]
    lines = [_line(row, widths, style) for row, style in zip(rows, styles, strict=True)]
    statuses = Counter(wording.words(overview.status) for _, overview in runs)
    counted = ", ".join(f"{count:,} {status}" for status, count in statuses.items())
    console.print(Text("\n").join(lines), soft_wrap=True)
    console.print(f"\n{wording.plural(len(runs), 'run')}: {counted}.", style="dim")
    legend = "acted: the number of interventions."
    if any(_is_of_earlier_weights(overview, metric) for _, overview in runs):
        legend += " *: of earlier weights than the last."
    console.print(legend, style="dim")


def _is_of_earlier_weights(overview: Overview, metric: str) -> bool:
    return metric in overview.validation and overview.validation_step != overview.weights_step


def _cells(name: str, overview: Overview, metric: str) -> list[str]:
    value = "- "
    if metric in overview.validation:
        earlier = _is_of_earlier_weights(overview, metric)
        value = wording.metric(metric, overview.validation[metric]) + ("*" if earlier else " ")
    counts = f"{overview.steps:,}", f"{overview.interventions:,}"
    status = wording.words(overview.status)
    return [name, overview.level, status, counts[0], value, counts[1], overview.cause]


def _line(row: list[str], widths: list[int], style: str) -> Text:
    name, level, status, *numbers, cause = row
    name = _shorten_name(name, widths[0])
    line = Text(name + " " * (widths[0] - cell_len(name)) + _GAP, "bold" * (style == "bold"))
    line.append(level.ljust(widths[1]) + _GAP + status.ljust(widths[2]), style)
    for number, width in zip(numbers, widths[3:-1], strict=True):
        line.append(_GAP + number.rjust(width))
    line.append(_GAP + wording.shorten(cause, widths[-1]))
    line.truncate(sum(widths) + len(_GAP) * (len(widths) - 1))
    line.rstrip()
    return line


def _shorten_name(name: str, width: int) -> str:
    """Shortens a name in the middle, since the runs of a sweep tend to differ at the end."""
    if cell_len(name) <= width:
        return name
    head, tail = name[: width // 4], name[-width:]
    while tail and cell_len(f"{head}..{tail}") > width:
        tail = tail[1:]
    return f"{head}..{tail}"
