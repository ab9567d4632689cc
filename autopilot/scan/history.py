"""Finds the recorded runs in a file, a folder or a tracker, and hands out each one's rows."""

import math
import os
import re
import sqlite3
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from autopilot import journal
from autopilot.config.trackers import tracker_in
from autopilot.records import Observation
from autopilot.scan import names
from autopilot.scan.columns import ColumnRoles, RowStore, choose_columns, split_wandb_export
from autopilot.scan.console_logs import is_console_log, read_console
from autopilot.scan.csv_files import find_downloads, name_download, read_table
from autopilot.scan.json_files import read_json
from autopilot.scan.source import Cells, Entry, HistoryError, Location, Source, open_bytes
from autopilot.scan.steps import StepResolver
from autopilot.scan.stores import (
    MLFLOW_DATABASE,
    find_mlflow_runs,
    find_mlflow_runs_in_database,
    find_tensorboard_runs,
    is_mlflow_store,
)

_USUAL_FILES = (
    journal.FILE_NAME,
    "trainer_state.json",
    "metrics.csv",
    "summary.csv",
    "results.csv",
)
_TABLE_SUFFIXES = {".csv", ".tsv", ".jsonl", ".ndjson"}
_LOG_SUFFIXES = {".log", ".out"}
_JOURNAL_OPENING = re.compile(rb'\{"type": ?"start", ?"format"')


class History:
    """One recorded run: its format, the columns that were chosen, and its rows."""

    def __init__(
        self, source: str, name: str, store: RowStore, selected: ColumnRoles, notes: list[str]
    ) -> None:
        self._source, self._selected = source, selected
        self.name = name  # empty where the source holds one run
        self.notes = list(notes)  # complete once `rows` has been read through
        self.steps = StepResolver(store, selected, self.notes)
        self.format = selected.format
        self.adversarial = selected.adversarial
        self.reward = next(filter(names.is_reward, selected.metrics.values()), None)
        taken = {role: " + ".join(parts) for role, parts in selected.roles.items()}
        taken["step"] = self.steps.column or ""
        self.columns = {role: taken[role] for role in names.ROLES if taken.get(role)}

    def rows(self) -> Iterator[tuple[int, dict[str, float]]]:
        """Yields each step with its metrics, in increasing order. It can be called again."""
        known = self._selected.metrics
        sums = {role: parts for role, parts in self._selected.roles.items() if len(parts) > 1}
        with _reading(self._source):
            for step, values in self.steps.rows():
                metrics = {known[name]: value for name, value in values.items() if name in known}
                for role, parts in sums.items():
                    if all(part in values for part in parts):
                        metrics[role] = sum(values[part] for part in parts)
                if metrics:
                    yield step, metrics


class Histories:
    """The runs in a file, a folder, `mlflow:RUN_ID` or `wandb:ENTITY/PROJECT/ID`, read one by one.

    `columns` maps a role, or any other metric name, to the column that holds it. A run that cannot
    be read is listed in `unreadable`. If none can be read, iterating raises `HistoryError`.
    """

    def __init__(self, source: str, columns: Mapping[str, str] = {}) -> None:
        self._source, self._columns = str(source), columns
        self.unreadable: dict[str, str] = {}  # the cause, by the run's name

    def __iter__(self) -> Iterator[History]:
        found = False
        for name, store, notes in self._stores():
            with self._skipping(name):
                selected = choose_columns(store, self._columns, notes)
                for history in self._split(name, store, selected, notes):
                    found = True
                    yield history
        if not found:
            name, cause = next(iter(self.unreadable.items()))
            if len(self.unreadable) > 1:
                cause = f"none of its {len(self.unreadable):,} runs can be read; {name}: {cause}"
            raise HistoryError(f"{self._source}: {cause}")

    def _stores(self) -> Iterator[tuple[str, RowStore, list[str]]]:
        """Yields the rows of each file, tracker run, or run of a W&B export."""
        with _reading(self._source):
            locations = _locate(self._source)
        for location in locations:
            name = location.name if len(locations) > 1 else ""
            notes = [f"Read {location.name}."] if location.name and not name else []
            with self._skipping(name):
                for source in location.read(notes):
                    runs = split_wandb_export(RowStore(source), self._columns)
                    for run, store in runs.items():
                        yield _join(name, source.name, run), store, list(notes)

    def _split(
        self, name: str, store: RowStore, selected: ColumnRoles, notes: list[str]
    ) -> Iterator[History]:
        """Yields the runs that share one table: those with a label, and each one's attempts."""
        whole = History(self._source, name, store, selected, notes)
        # Labels on steps that simply go on are the jobs of one resumed run.
        if whole.steps.overlapping and (runs := store.split_by_run()):
            for label, rows in runs.items():
                if any(selected.loss_column in values for _, values in rows.rows()):
                    yield from self._split(_join(name, label), rows, selected, notes)
                else:
                    self.unreadable[_join(name, label)] = f"it has no {selected.loss_column!r}"
        elif attempts := whole.steps.split_at_restarts():
            for number, rows in enumerate(attempts, 1):
                note = f"This attempt begins at {store.unit} {next(rows.rows())[0]:,}."
                label = _join(name, f"attempt {number}")
                yield History(self._source, label, rows, selected, [*notes, note])
        else:
            yield whole

    @contextmanager
    def _skipping(self, name: str) -> Iterator[None]:
        try:
            with _reading(""):
                yield
        except HistoryError as error:
            self.unreadable[name] = str(error)


def _join(*parts: str) -> str:
    return ", ".join(filter(None, parts))


@contextmanager
def _reading(source: str) -> Iterator[None]:
    """Turns whatever can go wrong with a file into a `HistoryError` that names `source`."""
    try:
        yield
    except HistoryError as error:
        cause = str(error)
    except (EOFError, zlib.error) as error:
        cause = f"the gzip file is damaged or cut short ({error})"
    except RecursionError:
        cause = "it is nested too deeply to be a history"
    except (OSError, sqlite3.DatabaseError) as error:
        cause = f"cannot be read ({error})"
    else:
        return
    raise HistoryError(f"{source}: {cause}" if source else cause)


def _locate(source: str) -> list[Location]:
    """Finds the histories that a path or a tracker's reference names, each with its reader."""
    if tracker := tracker_in(source):
        return [Location("", lambda _: [_read_tracker_run(tracker, source)])]
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises on ~name.csv)
    if not source or not path.exists():
        raise HistoryError(
            "no such file or folder; give one, or mlflow:RUN_ID or wandb:ENTITY/PROJECT/ID"
        )
    if path.is_dir():
        return _search(path)
    if not path.is_file():
        raise HistoryError("this is a pipe or a device; save the history to a file first")
    head = _head(path)
    if b"brain.Event:" in head or ".tfevents." in path.name:
        return find_tensorboard_runs([path])
    if head.startswith(b"SQLite format"):
        return find_mlflow_runs_in_database(path)
    return [Location("", partial(_read_file, path))]


def _head(path: Path) -> bytes:
    with open_bytes(path) as file:
        if head := file.read(64):
            return head
    raise HistoryError("the file is empty")


def _read_file(path: Path, notes: list[str]) -> list[Source]:
    if _JOURNAL_OPENING.match(_head(path)) or path.name == journal.FILE_NAME:
        return [Source("autopilot run", _journal(path), "record")]
    if is_console_log(path):
        return [read_console(path)]
    if documents := read_json(path, notes):
        return documents
    return [name_download(read_table(path, notes), path, notes)]


def _search(folder: Path) -> list[Location]:
    """Finds the histories in a folder, of the first kind that it holds."""
    for name in _USUAL_FILES:
        if (folder / name).is_file():
            return _files([folder / name])
    if states := _newest_states(list(folder.glob("checkpoint-*/trainer_state.json"))):
        return _files(states)
    if is_mlflow_store(folder):
        return find_mlflow_runs(folder)
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    found = (
        find_tensorboard_runs([file for file in files if ".tfevents." in file.name])
        or _files(_newest_states([file for file in files if file.name in _USUAL_FILES]))
        or find_downloads(files)
        or _files(_with_suffix(files, _TABLE_SUFFIXES))
    )
    for store in (folder / MLFLOW_DATABASE, folder / "mlruns"):
        if not found and store.exists():
            found = _locate(str(store))
    if found := found or _files(_with_suffix(files, _LOG_SUFFIXES)):
        return found
    raise HistoryError(
        f"this folder holds no {', '.join(_USUAL_FILES)}, TensorBoard events, MLflow runs, CSV, "
        "JSON Lines or .log files; give the history's own file"
    )


def _newest_states(files: list[Path]) -> list[Path]:
    """Keeps one state for each Trainer run: its final one, or else its newest checkpoint's."""
    newest: dict[Path, tuple[float, Path]] = {}
    for file in files:
        step = file.parent.name.removeprefix("checkpoint-")
        if step != file.parent.name and step.isdecimal():
            run, candidate = file.parent.parent / file.name, (float(step), file)
        else:
            run, candidate = file, (math.inf, file)
        newest[run] = max(newest.get(run, candidate), candidate)
    return [file for _, file in newest.values()]


def _with_suffix(files: list[Path], suffixes: set[str]) -> list[Path]:
    return [file for file in files if suffixes & {suffix.lower() for suffix in file.suffixes}]


def _files(files: list[Path]) -> list[Location]:
    return [Location(str(file), partial(_read_file, file)) for file in files]


def _journal(path: Path) -> Iterator[Entry]:
    for number, record in enumerate(journal.read(path), 1):
        if isinstance(record, Observation) and record.kind in ("step", "eval"):
            metrics = {**record.metrics, "step": record.step}
            yield number, {name: float(value) for name, value in metrics.items()}


def _read_tracker_run(tracker: str, run: str) -> Source:
    from autopilot import trackers

    rows: Iterator[Cells] = (
        {name: float(value) for name, value in row.items()} for row in trackers.fetch_history(run)
    )
    return Source(f"{trackers.sink_named(tracker).title} run", enumerate(rows, 1), "row")
