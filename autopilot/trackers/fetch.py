"""Downloads the journal or the metrics of `mlflow:RUN_ID` or `wandb:ENTITY/PROJECT/ID`."""

import contextlib
import math
import re
import sys
import tempfile
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autopilot import journal
from autopilot.core.errors import AutopilotError
from autopilot.core.redact import redact
from autopilot.trackers import mlflow_artifacts, mlflow_store
from autopilot.trackers.mlflow_private import own_settings
from autopilot.trackers.retrying import error_text
from autopilot.trackers.sync_state import prefix
from autopilot.trackers.tracker_summary import FINAL

# A trailing number picks one of several pilots that shared the run.
_REFERENCE = re.compile(r"(mlflow:[\w-]+|wandb:[^/]+/[^/]+/[^/]+)(?:/([1-9]\d*))?")
# System metrics count samples rather than updates, and the final metrics repeat a validation.
_NOT_CURVES = re.compile(rf"system/|autopilot/(\d+/)?{FINAL}")
_SPELLED = ("NaN", "Infinity", "-Infinity")

Rows = defaultdict[int, dict[str, float]]


def fetch_journal(run: str, into: Path) -> Path:
    """Downloads the journal attached to `run` into the folder `into`, and returns its path."""
    tracker, run_id, slot = _parse(run)
    name = prefix(slot) + journal.FILE_NAME
    missing = AutopilotError(
        f"{run} has no {name}: `autopilot sync` on its run folder uploads it, and "
        "`autopilot scan` reads a run that did not use autopilot"
    )
    with _reading(run):
        into.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=into) as folder:
            if tracker == "mlflow":
                with _mlflow(run_id) as (client, _):
                    inside = prefix(slot).rstrip("/")
                    found = mlflow_artifacts.newest(client, run_id, inside, journal.FILE_NAME)
                    if found is None:
                        raise missing
                    path = Path(client.download_artifacts(run_id, found, folder))
            else:
                files = [file for file in _wandb(run_id).files(names=[name]) if file.size]
                if not files:
                    raise missing
                files[0].download(root=folder, replace=True).close()
                path = Path(folder) / name
            return path.replace(into / journal.FILE_NAME)


def fetch_history(run: str) -> Iterator[dict[str, float]]:
    """The metrics of any run as rows in step order, under the tracker's names and `step`.

    Where a metric was logged twice at one step, the later value counts.
    """
    tracker, run_id, slot = _parse(run)
    with _reading(run):
        rows = _mlflow_rows(run_id) if tracker == "mlflow" else _wandb_rows(run_id)
    if slot > 1:
        rows = _of_pilot(rows, slot)
    return ({**rows.pop(step), "step": step} for step in sorted(rows))


def _of_pilot(rows: Rows, slot: int) -> Rows:
    """That pilot's metrics alone, under the names that a first pilot's have."""
    own: Rows = defaultdict(dict)
    for step, row in rows.items():
        for name, value in row.items():
            if name.startswith(prefix(slot)):
                own[step][prefix(1) + name.removeprefix(prefix(slot))] = value
    return own


def _mlflow_rows(run_id: str) -> Rows:
    with _mlflow(run_id) as (client, run):
        histories = [
            sorted(client.get_metric_history(run_id, name), key=lambda point: point.timestamp)
            for name in run.data.metrics
            if not _NOT_CURVES.match(name)
        ]
    stepless = not any(point.step for history in histories for point in history)
    clock = [point.timestamp for point in max(histories, key=len, default=[])]
    rows: Rows = defaultdict(dict)
    for history in histories:
        for index, point in enumerate(history):
            step = point.step
            if stepless:  # logged without `step=`, so the most frequent metric counts them
                in_step = len(history) == len(clock)
                step = index if in_step else max(bisect_right(clock, point.timestamp) - 1, 0)
            clamped = abs(point.value) == sys.float_info.max  # how MLflow stores an infinity
            rows[step][point.key] = point.value * math.inf if clamped else point.value
    return rows


def _wandb_rows(path: str) -> Rows:
    run = _wandb(path)
    about = run.config.get("autopilot")
    axis = "autopilot/step" if isinstance(about, dict) and about.get("owned") else "_step"
    rows: Rows = defaultdict(dict)
    for row in run.scan_history():
        numbers = {
            name: float(value)
            for name, value in row.items()
            if name[:1] != "_" and (type(value) in (int, float) or value in _SPELLED)
        }
        if numbers and row.get(axis) is not None:
            rows[int(row[axis])].update(numbers)
    return rows


def _parse(run: str) -> tuple[str, str, int]:
    match = _REFERENCE.fullmatch(run.strip())
    if match is None:
        raise AutopilotError(f"{redact(run)} is neither mlflow:RUN_ID nor wandb:ENTITY/PROJECT/ID")
    tracker, _, run_id = match[1].partition(":")
    return tracker, run_id, int(match[2] or 1)


@contextlib.contextmanager
def _reading(run: str) -> Iterator[None]:
    try:
        yield
    except AutopilotError:
        raise
    except Exception as error:
        raise AutopilotError(f"cannot read {run}: {error_text(error)}") from None


@contextlib.contextmanager
def _mlflow(run_id: str) -> Iterator[tuple[Any, Any]]:
    uri = mlflow_store.resolve(None)
    hint = "set MLFLOW_TRACKING_URI to the store that holds the run"
    if (file := mlflow_store.sqlite_file(uri)) and not file.exists():
        raise AutopilotError(f"there is no MLflow store at {file}; {hint}")
    with own_settings():
        client = mlflow_store.connect(uri)
        try:
            run = client.get_run(run_id)
        except Exception as error:
            raise AutopilotError(
                f"cannot read run {run_id} from {redact(uri)}: {error_text(error)}; {hint}"
            ) from None
        yield client, run


def _wandb(path: str) -> Any:
    import wandb

    return wandb.Api(timeout=60).run(path)
