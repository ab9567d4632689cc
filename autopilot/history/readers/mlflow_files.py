"""Reads every run of a local MLflow store: an `mlruns` folder, or an SQLite `mlflow.db`.

MLflow itself is not used. It takes seconds to import, and opening a store can write to it.
"""

import math
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from autopilot.history.readers import text_files
from autopilot.history.readers.scalars import Scalar, merge_scalars
from autopilot.history.readers.source import HistoryError, Location, NoteCounter, Source

FORMAT = "MLflow run"
DATABASE = "mlflow.db"
_SYSTEM = "system/"  # the steps of these metrics count samples, not updates


def is_store(folder: Path) -> bool:
    """Whether this is an `mlruns` folder, or the folder of one experiment or run in it."""
    return (
        folder.resolve().name == "mlruns"
        or any(folder.glob("[0-9]*/meta.yaml"))
        or bool(_run_folders(folder, depth=2))
    )


def find_in_folder(folder: Path) -> list[Location]:
    runs = [run for run in _run_folders(folder, depth=3) if not _is_deleted(run)]
    if runs:
        return [Location(_folder_label(run), partial(_read_folder, run)) for run in runs]
    # With a database, which is MLflow's default, `mlruns` holds nothing but artifacts.
    if (database := folder.resolve().parent / DATABASE).is_file():
        return find_in_database(database)
    raise HistoryError(
        "this MLflow folder holds no run with metrics. If they are in a database or on a server, "
        f"give its {DATABASE}, or set MLFLOW_TRACKING_URI and give mlflow:RUN_ID"
    )


def find_in_database(path: Path) -> list[Location]:
    query = "SELECT run_uuid, name FROM runs WHERE lifecycle_stage = 'active' ORDER BY start_time"
    try:
        runs = list(_select(path, query))
    except sqlite3.DatabaseError as error:
        raise HistoryError(f"this SQLite database is not an MLflow store ({error})") from None
    if not runs:
        raise HistoryError("this MLflow store holds no run")
    return [
        Location(_label(str(name or ""), str(run)), partial(_read_database, path, str(run)))
        for run, name in runs
    ]


def _run_folders(folder: Path, depth: int) -> list[Path]:
    patterns = ["*/" * level + "metrics" for level in range(depth)]
    found = [metrics.parent for pattern in patterns for metrics in folder.glob(pattern)]
    return sorted(run for run in found if "run_uuid" in (meta := _meta(run)) or "run_id" in meta)


def _meta(run: Path) -> str:
    file = run / "meta.yaml"
    return file.read_text("utf-8", "replace") if file.is_file() else ""


def _is_deleted(run: Path) -> bool:
    return ".trash" in run.parts[-3:] or "lifecycle_stage: deleted" in _meta(run)


def _folder_label(run: Path) -> str:
    tag = run / "tags" / "mlflow.runName"
    name = tag.read_text("utf-8", "replace").strip() if tag.is_file() else ""
    return _label(name, run.resolve().name)


def _label(name: str, run_id: str) -> str:
    return f"{name} ({run_id[:8]})" if name else run_id  # names need not be unique


def _read_folder(run: Path, notes: list[str]) -> list[Source]:
    scalars: list[Scalar] = []
    for file in sorted((run / "metrics").rglob("*")):
        name = file.relative_to(run / "metrics").as_posix()
        if not file.is_file() or name.startswith(_SYSTEM) or file.name.startswith("."):
            continue
        broken = NoteCounter(f"Left out lines of the metric {name!r} that are damaged or cut short")
        for number, line in enumerate(text_files.lines(file), 1):
            try:
                time, value, step = map(float, line.split()[:3])
                scalars.append(Scalar(time, step, name, value))
            except ValueError:
                broken.add(number)
        broken.report(notes)
    return [_source(scalars)]


def _read_database(path: Path, run: str, notes: list[str]) -> list[Source]:
    query = "SELECT timestamp, step, key, value, is_nan FROM metrics WHERE run_uuid = ?"
    scalars = []
    for time, step, name, value, is_nan in _select(path, query, run):
        if abs(value) == sys.float_info.max:  # how a database stores an infinity
            value *= math.inf
        if not name.startswith(_SYSTEM):
            scalars.append(Scalar(time, step, name, math.nan if is_nan else float(value)))
    return [_source(scalars)]


def _source(scalars: list[Scalar]) -> Source:
    scalars.sort(key=lambda scalar: (scalar.time, scalar.step))
    return Source(FORMAT, merge_scalars([scalars]), "value", chronological=True)


def _select(path: Path, query: str, *values: str) -> Iterator[sqlite3.Row]:
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
        yield from database.execute(query, values)
