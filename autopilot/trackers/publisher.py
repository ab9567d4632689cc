"""Publishes a live run to the trackers that its config names."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from autopilot import journal
from autopilot.core.config.trackers import MlflowSettings, Trackers, WandbSettings
from autopilot.core.records import Decision, Observation
from autopilot.core.redact import redact
from autopilot.trackers import mlflow_sink, mlflow_store, wandb_sink
from autopilot.trackers.retrying import error_text
from autopilot.trackers.sink import Link, Sink
from autopilot.trackers.sync_state import SyncCursor, SyncState
from autopilot.trackers.upload_process import ProcessUploader
from autopilot.trackers.upload_worker import Listener, Uploader, UploadWorker

_FLUSH_SECONDS = 20.0


class Publisher:
    """A live run's uploaders. Nothing here raises, and in a forked child nothing here acts."""

    def __init__(
        self,
        run_dir: Path,
        warn: Callable[[str], None],
        flush: Callable[[], None] | None,
        inform: Callable[[str], None] | None,
        mlflow_run: tuple[str | None, str] | None,
        wandb_run: Any,
    ) -> None:
        self._run_dir = run_dir
        self._warn = warn
        self._flush = flush
        self._inform = inform
        self._state = SyncState(run_dir)
        self._listener = Listener(self._state.save, warn, self._show_link)
        self._workers: list[Uploader] = []
        self._finished_by_user: list[Uploader] = []
        self._pid = os.getpid()
        self._closed = False
        self._trainers_mlflow_run, self._trainers_wandb_run = mlflow_run, wandb_run
        self._joined: set[str] = set()  # the trackers in which a run of the user's was found

    @property
    def destinations(self) -> list[str]:
        return [worker.sink.destination for worker in self._workers]

    @property
    def url(self) -> str | None:
        """The run's page on a tracker's server, once it is known. A local store has none."""
        links = (worker.link for worker in self._workers)
        return next((link.url for link in links if link and not link.server_command), None)

    def mlflow_run(self) -> tuple[Any, str] | None:
        """A client of the MLflow store and the run's id there, once that run exists."""
        for worker in self._workers:
            if isinstance(sink := worker.sink, mlflow_sink.MlflowSink) and sink.cursor.run_id:
                return sink.connect(), sink.cursor.run_id
        return None

    def join(self, settings: Trackers, mlflow_run: tuple[str | None, str] | None) -> list[str]:
        """Joins runs that the user has opened since the start, and returns where they are.

        It joins one run of each tracker at most, which gets the journal from its beginning.
        """
        if self._closed or os.getpid() != self._pid:
            return []
        before = len(self._workers)
        if "mlflow" not in self._joined and (settings.mlflow or settings.auto):
            run = self._trainers_mlflow_run or mlflow_sink.open_run() or mlflow_run
            if run:
                with self._joining("mlflow", "MLflow"):
                    mlflow = settings.mlflow or MlflowSettings()
                    store = mlflow_store.resolve(run[0])
                    wanted = mlflow_store.resolve(mlflow.uri or store)
                    if mlflow.join and mlflow_store.same(store, wanted):
                        self._add_mlflow(mlflow, run)
        if "wandb" not in self._joined and (settings.wandb or settings.auto):
            wandb_run = self._trainers_wandb_run or wandb_sink.open_run()
            if wandb_run is not None:
                with self._joining("wandb", "W&B"):
                    if (wandb := settings.wandb or WandbSettings()).join:
                        self._add_wandb(wandb, wandb_run)
        return self.destinations[before:]

    def wake(self) -> None:
        """Says that a decision was just written."""
        if os.getpid() == self._pid:
            for worker in self._workers:
                worker.wake()

    def close(self, deadline_seconds: float) -> None:
        """Sends the rest, attaches the journal and report, and ends the runs that it started."""
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        for worker in self._workers:
            if worker.link:  # again, since the first has long scrolled away
                self._show_link(worker.link)
            worker.close(deadline_seconds)
        for worker in self._workers:
            if not worker.wait():
                worker.warn_once()
            elif worker in self._finished_by_user:
                with contextlib.suppress(OSError, journal.JournalError):
                    self._check_nothing_followed(worker)
        self._state.lock.release()

    def _show_link(self, link: Link) -> None:
        if self._inform:
            self._inform(link.sentence())

    def _check_nothing_followed(self, worker: Uploader) -> None:
        cursor = worker.sink.cursor
        tail = journal.Tail(self._run_dir / journal.FILE_NAME, cursor.offset)
        if any(isinstance(record, Observation | Decision) for record in tail.records()):
            worker.warn_once("the run was finished before training was")
        else:
            cursor.complete = tail.offset
            self._state.save()

    def _flush_before_finish(self, worker: Uploader) -> None:
        """Sends what has happened so far. It runs inside the user's `wandb.finish()`."""
        if self._closed or os.getpid() != self._pid or worker in self._finished_by_user:
            return
        self._finished_by_user.append(worker)
        if self._flush:
            self._flush()
        worker.close(_FLUSH_SECONDS)
        worker.wait()

    def _start(self, settings: Trackers, mlflow_run: Any, wandb_run: Any) -> None:
        mlflow_run = mlflow_run or mlflow_sink.open_run()
        wandb_run = wandb_sink.open_run() if wandb_run is None else wandb_run
        state = self._state
        self._load_state()
        wandb, mlflow = settings.wandb, settings.mlflow
        if settings.auto:
            if wandb_run is not None or state.latest("wandb"):
                wandb = wandb or WandbSettings()
            if mlflow_run or state.latest("mlflow") or not wandb:
                mlflow = mlflow or MlflowSettings()
        users_runs = {"mlflow": mlflow and mlflow_run, "wandb": wandb and wandb_run}
        self._joined = {tracker for tracker, run in users_runs.items() if run}
        if mlflow:
            with self._guarded("MLflow"):
                self._add_mlflow(mlflow, mlflow_run if mlflow.join else None)
        if wandb:
            with self._guarded("W&B"):
                self._add_wandb(wandb, wandb_run if wandb.join else None)
        state.save()

    def _load_state(self) -> None:
        with contextlib.suppress(OSError, NotImplementedError):  # it only keeps `sync` away
            self._state.lock.acquire(timeout=0)
        with self._guarded("the earlier tracker runs"):
            self._state.load()

    @contextlib.contextmanager
    def _joining(self, tracker: str, title: str) -> Iterator[None]:
        self._joined.add(tracker)
        if not (self._workers or self._state.lock.is_locked):
            self._load_state()
        if self._flush:
            self._flush()
        with self._guarded(title):
            yield
        self._state.save()

    def _add_wandb(self, settings: WandbSettings, run: Any) -> None:
        sink = self._wandb(settings, run)
        sink.start_if_in_sweep(self._run_dir)
        worker = self._add(UploadWorker, sink)
        sink.before_finish(lambda: self._flush_before_finish(worker))

    def _add_mlflow(self, settings: MlflowSettings, run: tuple[str | None, str] | None) -> None:
        known = self._state.latest("mlflow")
        if known and not (known.owned or settings.join):
            known = None
        uri = mlflow_store.resolve(settings.uri or (run[0] if run else None))
        if run and mlflow_store.same(mlflow_store.resolve(run[0]), uri):
            cursor = self._state.use(
                SyncCursor(tracker="mlflow", address=redact(uri), run_id=run[1], owned=False)
            )
        elif known and mlflow_store.same(known.address, uri):
            cursor = known
        elif known and not settings.uri and not mlflow_store.is_uri_set():
            cursor, uri = known, known.address  # resumed from another working directory
        else:
            cursor = self._state.use(SyncCursor(tracker="mlflow", address=redact(uri)))
        sink = mlflow_sink.MlflowSink(settings, uri, cursor, self._run_dir.name)
        # A Databricks notebook's credentials exist only in this process.
        stays_here = uri.startswith("databricks") or getattr(sys, "frozen", False)
        if settings.steer:  # a thread here reads the tag, and a fork would inherit its import locks
            stays_here = True
            import_module("mlflow")
        if not (stays_here or mlflow_store.is_started(uri)):
            with contextlib.suppress(OSError):
                self._add(ProcessUploader, sink)
                return
        mlflow_store.load(uri)  # not on the thread, where a fork would inherit its import locks
        self._add(UploadWorker, sink)

    def _wandb(self, settings: WandbSettings, run: Any) -> wandb_sink.WandbSink:
        known = self._state.latest("wandb")
        if run is not None:
            address = wandb_sink.address(run)
            cursor = SyncCursor(tracker="wandb", address=address, run_id=run.id, owned=False)
        else:
            cursor = known if known and known.owned else SyncCursor(tracker="wandb")
        return wandb_sink.WandbSink(settings, run, self._state.use(cursor), self._run_dir.name)

    def _add(self, kind: type[Uploader], sink: Sink) -> Uploader:
        worker = kind(sink, self._run_dir, self._listener)
        worker.start()
        self._workers.append(worker)
        return worker

    @contextlib.contextmanager
    def _guarded(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(f"cannot set up {what}: {error_text(error)}; training goes on")


def start(
    settings: Trackers,
    run_dir: Path,
    warn: Callable[[str], None],
    *,
    flush: Callable[[], None] | None = None,
    inform: Callable[[str], None] | None = None,
    mlflow_run: tuple[str | None, str] | None = None,
    wandb_run: Any = None,
) -> Publisher:
    """Starts publishing the journal in `run_dir`, which already holds its `Start` record.

    It waits for no server. `warn`, and `inform` with a link to the run, are called from any thread.
    `flush` empties the journal's buffer, for when the user finishes their W&B run first.
    `mlflow_run` (URI and id) and `wandb_run` name runs to join in place of the open ones.

    Register an exit hook that closes the publisher after this call, so that it runs before W&B's.
    """
    publisher = Publisher(run_dir.absolute(), warn, flush, inform, mlflow_run, wandb_run)
    if settings.auto or settings.mlflow or settings.wandb:
        publisher._start(settings, mlflow_run, wandb_run)
    return publisher
