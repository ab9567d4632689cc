"""Publishes a live run to the trackers that its config names."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from autopilot import journal
from autopilot.core.config.trackers import MlflowSettings, Trackers, WandbSettings
from autopilot.core.records import Decision, Observation
from autopilot.core.redact import redact
from autopilot.trackers import mlflow_sink, mlflow_store, wandb_sink
from autopilot.trackers.sink import Sink
from autopilot.trackers.sync_state import SyncCursor, SyncState
from autopilot.trackers.upload_worker import UploadWorker, explain

_HANDOVER_SECONDS = 20.0


class Publisher:
    """A run's channels. Nothing here raises, and in a forked child nothing here acts."""

    def __init__(
        self, run_dir: Path, warn: Callable[[str], None], flush: Callable[[], None] | None
    ) -> None:
        self._run_dir = run_dir
        self._warn = warn
        self._flush = flush
        self._ledger = SyncState(run_dir)
        self._channels: list[UploadWorker] = []
        self._left_early: list[UploadWorker] = []
        self._pid = os.getpid()
        self._closed = False

    @property
    def destinations(self) -> list[str]:
        return [channel.sink.destination for channel in self._channels]

    def wake(self) -> None:
        """Says that a decision was just written."""
        if os.getpid() == self._pid:
            for channel in self._channels:
                channel.wake()

    def close(self, deadline_seconds: float) -> None:
        """Sends the rest, attaches the journal and report, and ends the runs that it started."""
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        for channel in self._channels:
            channel.close(deadline_seconds)
        for channel in self._channels:
            if not channel.wait():
                channel.complain()
            elif channel in self._left_early:
                with contextlib.suppress(OSError, journal.JournalError):
                    self._check_nothing_followed(channel)
        self._ledger.lock.release()

    def _check_nothing_followed(self, channel: UploadWorker) -> None:
        place = channel.sink.place
        tail = journal.Tail(self._run_dir / journal.FILE_NAME, place.offset)
        if any(isinstance(record, Observation | Decision) for record in tail.records()):
            channel.complain("the run was finished before training was")
        else:
            place.complete = tail.offset
            self._ledger.save()

    def _hand_over(self, channel: UploadWorker) -> None:
        """Runs on the user's thread, inside their `finish()`."""
        if self._closed or os.getpid() != self._pid or channel in self._left_early:
            return
        self._left_early.append(channel)
        if self._flush:
            self._flush()
        channel.close(_HANDOVER_SECONDS)
        channel.wait()

    def _start(self, settings: Trackers, mlflow_run: Any, wandb_run: Any) -> None:
        mlflow_run = mlflow_run or mlflow_sink.open_run()
        wandb_run = wandb_sink.open_run() if wandb_run is None else wandb_run
        ledger = self._ledger
        with contextlib.suppress(OSError, NotImplementedError):  # it only keeps `sync` away
            ledger.lock.acquire(timeout=0)
        with self._guarded("the earlier tracker runs"):
            ledger.load()
        wandb, mlflow = settings.wandb, settings.mlflow
        if settings.auto:
            if wandb_run is not None or ledger.latest("wandb"):
                wandb = wandb or WandbSettings()
            if mlflow_run or ledger.latest("mlflow") or not wandb:
                mlflow = mlflow or MlflowSettings()
        if mlflow:
            with self._guarded("MLflow"):
                self._add(self._mlflow(mlflow, mlflow_run if mlflow.join else None))
        if wandb:
            with self._guarded("W&B"):
                sink = self._wandb(wandb, wandb_run if wandb.join else None)
                channel = self._add(sink)
                sink.before_finish(lambda: self._hand_over(channel))
        with contextlib.suppress(OSError):
            ledger.save()

    def _mlflow(self, settings: MlflowSettings, run: tuple[str | None, str] | None) -> Sink:
        import mlflow

        known = self._ledger.latest("mlflow")
        if known and not (known.owned or settings.join):
            known = None
        uri = mlflow_store.resolve(settings.uri or (run[0] if run else None))
        if run and mlflow_store.same(mlflow_store.resolve(run[0]), uri):
            place = self._ledger.use(
                SyncCursor(tracker="mlflow", address=redact(uri), run_id=run[1], owned=False)
            )
        elif known and mlflow_store.same(known.address, uri):
            place = known
        elif known and not settings.uri and not mlflow.is_tracking_uri_set():
            place, uri = known, known.address  # resumed from another working directory
        else:
            place = self._ledger.use(SyncCursor(tracker="mlflow", address=redact(uri)))
        return mlflow_sink.MlflowSink(settings, uri, place, self._run_dir.name)

    def _wandb(self, settings: WandbSettings, run: Any) -> wandb_sink.WandbSink:
        known = self._ledger.latest("wandb")
        if run is not None:
            address = wandb_sink.address(run)
            place = SyncCursor(tracker="wandb", address=address, run_id=run.id, owned=False)
        else:
            place = known if known and known.owned else SyncCursor(tracker="wandb")
        return wandb_sink.WandbSink(settings, run, self._ledger.use(place), self._run_dir.name)

    def _add(self, sink: Sink) -> UploadWorker:
        channel = UploadWorker(sink, self._run_dir, self._ledger, self._warn)
        channel.start()
        self._channels.append(channel)
        return channel

    @contextlib.contextmanager
    def _guarded(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(f"cannot set up {what}: {explain(error)}; training goes on")


def start(
    settings: Trackers,
    run_dir: Path,
    warn: Callable[[str], None],
    *,
    flush: Callable[[], None] | None = None,
    mlflow_run: tuple[str | None, str] | None = None,
    wandb_run: Any = None,
) -> Publisher:
    """Starts publishing the journal in `run_dir`, which already holds its `Start` record.

    Imports the trackers' clients but waits for no server. `warn` is called from any thread.
    `flush` empties the journal's buffer, for when the user finishes their W&B run first.
    `mlflow_run` (URI and id) and `wandb_run` name runs to join in place of the open ones.

    Register an exit hook that closes the publisher after this call, so that it runs before W&B's.
    """
    publisher = Publisher(run_dir.absolute(), warn, flush)
    if settings.auto or settings.mlflow or settings.wandb:
        publisher._start(settings, mlflow_run, wandb_run)
    return publisher
