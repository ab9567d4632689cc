"""Finds the histories that a path or tracker reference names, and picks each one's reader."""

import math
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from autopilot import journal
from autopilot.core.records import Observation
from autopilot.history.readers import mlflow_files, tensorboard_downloads, text_files
from autopilot.history.readers.console_logs import is_console_log, read_console
from autopilot.history.readers.csv_tables import read_table
from autopilot.history.readers.json_files import read_json
from autopilot.history.readers.source import Entry, HistoryError, Location, Source

_TRACKERS = {"mlflow": "MLflow run", "wandb": "W&B run"}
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


def locate(source: str) -> list[Location]:
    scheme, colon, _ = source.partition(":")
    if colon and scheme in _TRACKERS:
        return [Location("", lambda _: [Source(_TRACKERS[scheme], _tracked(source), "row")])]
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
        return _events([path])
    if head.startswith(b"SQLite format"):
        return mlflow_files.find_in_database(path)
    return [Location("", partial(_read_file, path))]


def _head(path: Path) -> bytes:
    with text_files.open_bytes(path) as file:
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
    return [tensorboard_downloads.name_series(read_table(path, notes), path, notes)]


def _search(folder: Path) -> list[Location]:
    """Finds the histories in a folder, of the first kind that it holds."""
    for name in _USUAL_FILES:
        if (folder / name).is_file():
            return _files([folder / name])
    if states := _newest_states(list(folder.glob("checkpoint-*/trainer_state.json"))):
        return _files(states)
    if mlflow_files.is_store(folder):
        return mlflow_files.find_in_folder(folder)
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    found = (
        _events([file for file in files if ".tfevents." in file.name])
        or _files(_newest_states([file for file in files if file.name in _USUAL_FILES]))
        or tensorboard_downloads.find_downloads(files)
        or _files(_with_suffix(files, _TABLE_SUFFIXES))
    )
    for store in (folder / mlflow_files.DATABASE, folder / "mlruns"):
        if not found and store.exists():
            found = locate(str(store))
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


def _events(files: list[Path]) -> list[Location]:
    if not files:
        return []
    from autopilot.history.readers.tensorboard_events import find_runs  # protobuf is slow to import

    return find_runs(files)


def _journal(path: Path) -> Iterator[Entry]:
    for number, record in enumerate(journal.read(path), 1):
        if isinstance(record, Observation) and record.kind in ("step", "eval"):
            metrics = {**record.metrics, "step": record.step}
            yield number, {name: float(value) for name, value in metrics.items()}


def _tracked(run: str) -> Iterator[Entry]:
    from autopilot.trackers import fetch_history

    for number, row in enumerate(fetch_history(run), 1):
        yield number, {name: float(value) for name, value in row.items()}
