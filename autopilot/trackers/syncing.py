"""Uploads what the trackers missed of a run that is no longer live."""

import math
import os
from pathlib import Path

from filelock import Timeout
from pydantic import ValidationError

from autopilot import journal
from autopilot.core.config.trackers import MlflowSettings, Trackers, WandbSettings
from autopilot.core.errors import AutopilotError
from autopilot.core.redact import redact
from autopilot.trackers import mlflow_store
from autopilot.trackers.mlflow_sink import MlflowSink
from autopilot.trackers.retrying import error_text
from autopilot.trackers.sink import Sink
from autopilot.trackers.sync_state import SyncCursor, SyncState
from autopilot.trackers.upload_worker import Listener, UploadWorker
from autopilot.trackers.wandb_sink import WandbSink


def sync(run_dir: Path, uri: str | None = None, tracker: str | None = None) -> list[str]:
    """Brings the run's trackers up to date, and returns what to tell the user.

    `uri` is an MLflow URI: the run's own with its credentials, or another store. `tracker` picks
    `mlflow` or `wandb`, also for a run that did not use it. A run without any goes to MLflow.
    """
    if tracker not in (None, "mlflow", "wandb"):
        raise AutopilotError(f"unknown tracker {tracker!r}; choose mlflow or wandb")
    if uri and tracker == "wandb":
        raise AutopilotError("a URI applies to MLflow only")
    file = journal.find(run_dir).absolute()
    if file.name != journal.FILE_NAME:
        raise AutopilotError(f"{file} is not in a run folder: name it {journal.FILE_NAME}")
    settings, state = _settings(file), SyncState(file.parent)
    try:
        state.lock.acquire(timeout=0)
    except Timeout:
        raise AutopilotError(f"{file.parent} is live and publishes itself") from None
    except OSError as error:
        raise AutopilotError(f"cannot write in {file.parent}: {error.strerror}") from None
    try:
        state.load()
        used = sorted({cursor.tracker for cursor in state.cursors}) or ["mlflow"]
        lines, failures = [], []
        for name in [tracker] if tracker else ["mlflow"] if uri else used:
            try:
                if name == "mlflow":
                    sink = _mlflow(settings.mlflow or MlflowSettings(), uri, state, file)
                else:
                    sink = _wandb(settings.wandb or WandbSettings(), state, file)
                lines += _publish(sink, state, file)
            except Exception as error:
                failures.append(error_text(error))
        if failures:
            raise AutopilotError("\n".join([*failures, *lines]))
        return lines
    finally:
        state.lock.release()


def _settings(file: Path) -> Trackers:
    start = journal.read_start(file)
    try:
        return Trackers.model_validate(start.config.get("tracker"))
    except ValidationError:  # from another release; only names and tags depend on it
        return Trackers()


def _mlflow(settings: MlflowSettings, uri: str | None, state: SyncState, file: Path) -> Sink:
    known, environment = state.latest("mlflow"), os.environ.get("MLFLOW_TRACKING_URI")
    if uri is None and known:
        undecided = known.run_id is None and settings.uri is None
        fits = environment and (undecided or mlflow_store.same(environment, known.address))
        uri = environment if fits else known.address
    uri = mlflow_store.resolve(uri)
    if known is None or not mlflow_store.same(known.address, uri):
        known = state.use(SyncCursor(tracker="mlflow", address=redact(uri)))
    return MlflowSink(settings, uri, known, file.parent.name)


def _wandb(settings: WandbSettings, state: SyncState, file: Path) -> Sink:
    cursor = state.latest("wandb")
    if cursor is None or not (cursor.owned or cursor.complete == file.stat().st_size):
        # Reopening the user's run would mean ending it too.
        cursor = state.use(SyncCursor(tracker="wandb"))
    return WandbSink(settings.model_copy(update={"alerts": False}), None, cursor, file.parent.name)


def _publish(sink: Sink, state: SyncState, file: Path) -> list[str]:
    cursor, lines = sink.cursor, list[str]()
    if cursor.complete == file.stat().st_size:
        result = "is up to date"
    else:
        listener = Listener(state.save, lines.append, show_link=lambda _: None)
        worker = UploadWorker(sink, file.parent, listener, process_alive=False)
        worker.close(math.inf)
        worker.start()
        if not worker.wait():
            raise AutopilotError(f"cannot publish to {sink.destination}: {worker.problem}")
        result = f"received {worker.sent:,} points and the journal"
        if worker.link:  # before the result, whose last word programs take as the run's reference
            lines.append(worker.link.sentence())
    project = f"{cursor.address}/" if cursor.tracker == "wandb" else ""
    lines.append(f"{sink.destination} {result}: {cursor.tracker}:{project}{cursor.run_id}")
    if sink.destination.endswith("offline)"):
        lines.append("An offline run reaches W&B through `wandb sync`.")
    return lines
