"""Reads the CSV files that TensorBoard's page offers for download, one series in each.

Their columns are always `Wall time,Step,Value`. Only the file's name says what the value is.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

from autopilot.history.readers import names
from autopilot.history.readers.csv_tables import read_table
from autopilot.history.readers.row_store import METRIC_COLUMNS
from autopilot.history.readers.scalars import Scalar, merge_scalars
from autopilot.history.readers.source import HistoryError, Location, Source

FORMAT = "TensorBoard download"
# A browser adds " (1)" to the name of a second download.
_FILE_NAME = re.compile(r"run[-_](?P<run>.*?)[-,]tag[-_](?P<tag>.+?)( ?\(\d+\))?\.csv(\.gz)?", re.I)


def name_series(table: Source, path: Path, notes: list[str]) -> Source:
    """Gives the `Value` column of a download its tag's name. Other tables are left as they are."""
    entries = iter(table.entries)
    first = list(islice(entries, 100))
    table = replace(table, entries=chain(first, entries))
    columns = {name.lower().replace("_", " "): name for _, cells in first for name in cells}
    if not columns.keys() >= {"wall time", "step", "value"} or columns.keys() & METRIC_COLUMNS:
        return table
    if parsed := _parse(path):
        name = parsed[1]
    elif "loss" in names.words(path.stem):
        name = path.stem
    else:
        name = "loss"
        notes.append(
            "The file's name does not say what 'Value' is. It is taken as the training loss "
            "unless --column val_loss=Value is given."
        )
    return replace(table, format=FORMAT, chronological=True, aliases={columns["value"]: name})


def find_downloads(files: list[Path]) -> list[Location]:
    """Groups the downloads among `files` by run, so that a run's series are read together."""
    runs: dict[str, dict[Path, str]] = defaultdict(dict)
    for file in files:
        if parsed := _parse(file):
            run, metric = parsed
            runs[str(file.parent / run)][file] = metric
    return [Location(run, partial(_read_run, series)) for run, series in runs.items()]


def _parse(path: Path) -> tuple[str, str] | None:
    """Returns the run and the metric: `run-a_val-tag-loss.csv` gives `a` and `val/loss`."""
    if not (match := _FILE_NAME.fullmatch(path.name)):
        return None
    run, _, last = match["run"].rpartition("_")  # the page writes a folder's slash as "_"
    if last.lower() in names.PHASES:
        return run, f"{last}/{match['tag']}"
    return match["run"], match["tag"]


def _read_run(series: dict[Path, str], notes: list[str]) -> list[Source]:
    streams = [_scalars(path, name, notes) for path, name in series.items()]
    return [Source(FORMAT, merge_scalars(streams), "value", chronological=True)]


def _scalars(path: Path, name: str, notes: list[str]) -> Iterator[Scalar]:
    for line, cells in read_table(path, notes).entries:
        row = {column.lower().replace("_", " "): value for column, value in cells.items()}
        match row.get("wall time"), row.get("step"), row.get("value"):
            case float(time), float(step), float(value):
                yield Scalar(time, step, name, value)
            case float(), float(), None:
                pass  # an empty cell was not logged
            case _:
                raise HistoryError(f"{path.name}, line {line}: expected a time, a step and a value")
