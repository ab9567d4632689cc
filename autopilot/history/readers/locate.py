"""Finds the history that a path or tracker reference names, and picks its reader."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from autopilot import journal
from autopilot.core.records import Observation
from autopilot.history.readers import text_files
from autopilot.history.readers.csv_tables import read_table
from autopilot.history.readers.json_files import read_json
from autopilot.history.readers.source import Entry, HistoryError, Source, quote_all

_TRACKERS = {"mlflow": "MLflow run", "wandb": "W&B run"}
_USUAL_FILES = (
    journal.FILE_NAME,
    "trainer_state.json",
    "metrics.csv",
    "summary.csv",
    "results.csv",
)
_SUFFIXES = {".csv", ".tsv", ".jsonl", ".ndjson"}
_JOURNAL_OPENING = re.compile(rb'\{"type": ?"start", ?"format"')


def locate(source: str, notes: list[str]) -> Source:
    scheme, colon, _ = source.partition(":")
    if colon and scheme in _TRACKERS:
        return Source(_TRACKERS[scheme], _tracked(source), "row")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises on ~name.csv)
    if not source or not path.exists():
        raise HistoryError(
            "no such file or folder; give one, or mlflow:RUN_ID or wandb:ENTITY/PROJECT/ID"
        )
    if path.is_dir():
        files = _search(path)
        if "tfevents" in files[0].name:
            return _events(files, notes)
        path = files[0]
        notes.append(f"Read {path}.")
    if not path.is_file():
        raise HistoryError("this is a pipe or a device; save the history to a file first")
    with text_files.open_bytes(path) as file:
        head = file.read(64)
    if not head:
        raise HistoryError("the file is empty")
    if b"brain.Event:" in head or ".tfevents." in path.name:
        return _events([path], notes)
    if path.name == journal.FILE_NAME or _JOURNAL_OPENING.match(head):
        return Source("autopilot run", _journal(path), "record")
    return read_json(path, notes) or read_table(path, notes)


def _search(folder: Path) -> list[Path]:
    """Returns the history file in a folder, or else its TensorBoard event files."""
    for name in _USUAL_FILES:
        if (folder / name).is_file():
            return [folder / name]
    states = folder.glob("checkpoint-*/trainer_state.json")
    by_step = {int(n): file for file in states if (n := file.parent.name[11:]).isdecimal()}
    if by_step:
        return [by_step[max(by_step)]]
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    if events := [file for file in files if ".tfevents." in file.name]:
        return events
    found = [file for file in files if file.name in _USUAL_FILES] or [
        file for file in files if _SUFFIXES & {suffix.lower() for suffix in file.suffixes}
    ]
    if len(found) > 1:
        raise HistoryError(f"it holds several histories; give one: {quote_all(map(str, found), 8)}")
    if not found:
        raise HistoryError(
            f"this folder holds no {', '.join(_USUAL_FILES)}, TensorBoard events, CSV or JSON "
            "Lines; give the history's own file"
        )
    return found


def _events(files: list[Path], notes: list[str]) -> Source:
    from autopilot.history.readers.tensorboard_events import (
        read_events,  # protobuf is slow to import
    )

    return read_events(files, notes)


def _journal(path: Path) -> Iterator[Entry]:
    for number, record in enumerate(journal.read(path), 1):
        if isinstance(record, Observation) and record.kind in ("step", "eval"):
            metrics = {**record.metrics, "step": record.step}
            yield number, {name: float(value) for name, value in metrics.items()}


def _tracked(run: str) -> Iterator[Entry]:
    from autopilot.trackers import fetch_history

    for number, row in enumerate(fetch_history(run), 1):
        yield number, {name: float(value) for name, value in row.items()}
