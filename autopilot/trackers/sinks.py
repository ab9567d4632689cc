"""The list of trackers, and the reading back of a run by its reference, as in `mlflow:RUN_ID`."""

import contextlib
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autopilot import journal
from autopilot.errors import AutopilotError
from autopilot.trackers.base import Rows, Sink, error_text
from autopilot.trackers.mlflow import MlflowSink
from autopilot.trackers.sync_state import prefix
from autopilot.trackers.wandb import WandbSink

# The first is the default, for a run that names no tracker and has none open.
SINKS: list[type[Sink[Any]]] = [MlflowSink, WandbSink]


def sink_named(name: str) -> type[Sink[Any]]:
    for kind in SINKS:
        if kind.name == name:
            return kind
    names = " or ".join(kind.name for kind in SINKS)
    raise AutopilotError(f"unknown tracker {name!r}; choose {names}")


def fetch_journal(run: str, into: Path) -> Path:
    """Downloads the journal attached to `run` into the folder `into`, and returns its path."""
    kind, run_id, slot = _parse(run)
    name = prefix(slot) + journal.FILE_NAME
    with _reading(run):
        into.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=into) as folder:
            if path := kind.download(run_id, name, Path(folder)):
                return path.replace(into / journal.FILE_NAME)
    raise AutopilotError(
        f"{run} has no {name}: `autopilot sync` on its run folder uploads it, and "
        "`autopilot scan` reads a run that did not use autopilot"
    )


def fetch_history(run: str) -> Iterator[dict[str, float]]:
    """The metrics of any run as rows in step order, under the tracker's names and `step`.

    Where a metric was logged twice at one step, the later value counts.
    """
    kind, run_id, slot = _parse(run)
    with _reading(run):
        rows = kind.read_metrics(run_id)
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


def _parse(run: str) -> tuple[type[Sink[Any]], str, int]:
    """The tracker, the run in it, and the pilot that a trailing number picks of several."""
    for kind in SINKS:
        parts = "/".join("[^/]+" for _ in kind.run_form.split("/"))
        if match := re.fullmatch(rf"{kind.name}:({parts})(?:/([1-9]\d*))?", run.strip()):
            return kind, match[1], int(match[2] or 1)
    forms = " nor ".join(f"{kind.name}:{kind.run_form}" for kind in SINKS)
    raise AutopilotError(f"{run} is neither {forms}")


@contextlib.contextmanager
def _reading(run: str) -> Iterator[None]:
    try:
        yield
    except AutopilotError:
        raise
    except Exception as error:
        raise AutopilotError(f"cannot read {run}: {error_text(error)}") from None
