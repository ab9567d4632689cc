"""Publishes a run to its trackers: while it is live, and afterwards with `autopilot sync`."""

import contextlib
import math
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import Timeout
from pydantic import ValidationError

from autopilot import journal
from autopilot.config.trackers import Trackers
from autopilot.errors import AutopilotError
from autopilot.journal.io import is_live
from autopilot.records import Decision, Observation
from autopilot.trackers.base import PRIVATE, REPORT, Sink, error_text
from autopilot.trackers.follower import Follower, UploadProgress
from autopilot.trackers.sinks import SINKS, sink_named
from autopilot.trackers.sync_state import SyncState
from autopilot.trackers.upload import Upload, environment_for_helper

_FLUSH_SECONDS = 20.0


class Publisher:
    """A live run's uploads. Nothing here raises, and in a forked child nothing here acts."""

    def __init__(
        self,
        settings: Trackers,
        run_dir: Path,
        warn: Callable[[str], None],
        *,
        flush: Callable[[], None] = lambda: None,
        inform: Callable[[str], None] = lambda text: None,
        **runs: Any,
    ) -> None:
        """Starts publishing the journal in `run_dir`, which already holds its `Start` record.

        It waits for no server. `warn`, and `inform` with a link to the run, are called from any
        thread. `flush` empties the journal's buffer, for when the user finishes their run first.
        `runs`, such as `mlflow_run`, are a trainer's runs, to log to in place of the open ones.

        Register an exit hook that closes the publisher after this call, so that it runs before
        the trackers' own.
        """
        self._run_dir = run_dir.absolute()
        self._warn, self._flush, self._inform = warn, flush, inform
        self._trainers_runs = runs
        self._state = SyncState(self._run_dir)
        self._uploads: list[Upload] = []
        self._finished_by_user: list[Upload] = []
        self._found: set[str] = set()  # the trackers in which a run of the user's was found
        self._pid = os.getpid()
        self._closed = False
        if settings.auto or any(getattr(settings, kind.name) for kind in SINKS):
            self._start(settings)

    @property
    def destinations(self) -> list[str]:
        return [upload.sink.destination for upload in self._uploads]

    @property
    def url(self) -> str | None:
        """The run's page on a tracker's server, once it is known. A local store has none."""
        links = (upload.link for upload in self._uploads)
        return next((link.url for link in links if link and not link.server_command), None)

    def tell_links(self) -> None:
        for link in filter(None, (upload.link for upload in self._uploads)):
            others = f" ; all runs in trouble: {link.troubled}" if link.troubled else ""
            self._inform(link.sentence() + others)

    def connection(self, tracker: str) -> tuple[Any, str] | None:
        """A client of that tracker and the run's id there, once that run exists."""
        sinks = (upload.sink for upload in self._uploads if upload.sink.name == tracker)
        return next(filter(None, (sink.connection() for sink in sinks)), None)

    def use_open_runs(self, settings: Trackers, **logged_to: Any) -> list[str]:
        """Logs to runs that the user has opened since the start, and returns where they are.

        It takes one run of each tracker at most, which gets the journal from its beginning.
        `logged_to`, such as `mlflow_run`, are runs that the script logs to without opening them.
        """
        if self._is_over:
            return []
        before = len(self._uploads)
        for kind in SINKS:
            if kind.name in self._found or not (settings.auto or getattr(settings, kind.name)):
                continue
            if (run := self._users_run(kind) or logged_to.get(f"{kind.name}_run")) is None:
                continue
            self._found.add(kind.name)
            if not (self._uploads or self._state.lock.is_locked):
                self._load_state()
            self._flush()
            with self._guarded(kind.title):
                if kind.can_share(own := _settings_of(kind, settings), run):
                    self._add(kind.for_training(own, run, self._state, self._run_dir))
            self._state.save()
        return self.destinations[before:]

    def close(self, deadline_seconds: float) -> None:
        """Sends the rest, attaches the journal and report, and ends the runs that it started."""
        if self._is_over:
            return
        self._closed = True
        for upload in self._uploads:
            upload.close(deadline_seconds)
        for upload in self._uploads:
            if not upload.wait():
                upload.warn_once()
            elif upload in self._finished_by_user:
                with contextlib.suppress(OSError, journal.JournalError):
                    self._check_nothing_followed(upload)
        self._state.lock.release()

    @property
    def _is_over(self) -> bool:
        return self._closed or os.getpid() != self._pid

    def _start(self, settings: Trackers) -> None:
        runs = {kind: self._users_run(kind) for kind in SINKS}
        self._load_state()
        chosen = [
            kind
            for kind in SINKS
            if getattr(settings, kind.name)
            or (settings.auto and (runs[kind] or self._state.latest(kind.name)))
        ]
        for kind in chosen or SINKS[:1]:
            if run := runs[kind]:
                self._found.add(kind.name)
            with self._guarded(kind.title):
                own = _settings_of(kind, settings)
                shared = run if run and kind.can_share(own, run) else None
                self._add(kind.for_training(own, shared, self._state, self._run_dir))
        self._state.save()

    def _users_run(self, kind: type[Sink[Any]]) -> Any:
        return self._trainers_runs.get(f"{kind.name}_run") or kind.users_run()

    def _load_state(self) -> None:
        with contextlib.suppress(OSError, NotImplementedError):  # it only keeps `sync` away
            self._state.lock.acquire(timeout=0)
        with self._guarded("the earlier tracker runs"):
            self._state.load()

    def _add(self, sink: Sink[Any]) -> None:
        upload = Upload(sink, self._state, self._warn, self._inform)
        upload.start()
        self._uploads.append(upload)
        sink.before_finish(lambda: self._flush_before_finish(upload))

    def _flush_before_finish(self, upload: Upload) -> None:
        """Sends what has happened so far. It runs inside the user's call that ends their run."""
        if self._is_over or upload in self._finished_by_user:
            return
        self._finished_by_user.append(upload)
        self._flush()
        upload.close(_FLUSH_SECONDS)
        upload.wait()

    def _check_nothing_followed(self, upload: Upload) -> None:
        cursor = upload.sink.cursor
        tail = journal.Tail(self._run_dir / journal.FILE_NAME, cursor.offset)
        if any(isinstance(record, Observation | Decision) for record in tail.records()):
            upload.warn_once("the run was finished before training was")
        else:
            cursor.complete = tail.offset
            self._state.save()

    @contextlib.contextmanager
    def _guarded(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(f"cannot set up {what}: {error_text(error)}; training goes on")


def sync(run_dir: Path, uri: str | None = None, tracker: str | None = None) -> list[str]:
    """Brings the trackers of a run that is no longer live up to date. Returns what to tell of it.

    `uri` is the run's own store with its credentials, or another store. `tracker` picks one, also
    for a run that did not use it. A run without any goes to the default tracker.
    """
    asked = sink_named(tracker) if tracker else SINKS[0] if uri else None
    if asked and uri and not asked.takes_uri:
        raise AutopilotError(f"a URI does not apply to {asked.title}")
    file = journal.find(run_dir).absolute()
    if file.name != journal.FILE_NAME:
        raise AutopilotError(f"{file} is not in a run folder: name it {journal.FILE_NAME}")
    if file.with_name(PRIVATE).exists():
        raise AutopilotError(f"{file.parent} holds the un-noised values of a private run")
    settings, state = _recorded_settings(file), SyncState(file.parent)
    try:
        state.lock.acquire(timeout=0)
    except Timeout:
        raise AutopilotError(f"{file.parent} is live and publishes itself") from None
    except OSError as error:
        raise AutopilotError(f"cannot write in {file.parent}: {error.strerror}") from None
    try:
        state.load()
        renew_report(file)
        used = [kind for kind in SINKS if state.latest(kind.name)] or SINKS[:1]
        lines, failures = [], []
        for kind in [asked] if asked else used:
            try:
                sink = kind.for_sync(_settings_of(kind, settings), uri, state, file.parent)
                lines += _catch_up(sink, state)
            except Exception as error:
                failures.append(error_text(error))
        if failures:
            raise AutopilotError("\n".join([*failures, *lines]))
        return lines
    finally:
        state.lock.release()


def publish_late_end(settings: Trackers, run_dir: Path, seconds: float) -> None:
    """Tells the trackers of a run that had ended that its script then failed.

    Python is exiting by then, when a client can no longer start, so another process runs `sync`.
    A run of the user's that `sync` cannot add to is told from here, if it is still open.
    """
    if (run_dir / PRIVATE).exists():
        return
    state, environment = SyncState(run_dir), environment_for_helper()
    if settings.mlflow and settings.mlflow.uri:  # it may hold credentials, which are not stored
        environment["MLFLOW_TRACKING_URI"] = settings.mlflow.uri
    for kind in SINKS:
        state.load()  # anew, since `sync` rewrites it
        if (cursor := state.latest(kind.name)) is None:
            continue
        if cursor.owned or kind.reopens_users_run:
            command = ["-P", "-m", "autopilot", "sync", str(run_dir), "--tracker", kind.name]
            subprocess.run(
                [sys.executable, *command],
                env=environment,
                timeout=seconds,
                check=True,
                stdout=subprocess.DEVNULL,  # with pipes, a timeout of over 24 days overflows
                stderr=subprocess.DEVNULL,
            )
        elif run := kind.users_run():
            sink = kind.for_training(_settings_of(kind, settings), run, state, run_dir)
            if sink.cursor is cursor:  # and not a run that the script has opened since
                _catch_up(sink, state)


def renew_report(file: Path) -> None:
    """A killed run has left no report, or that of an earlier attempt."""
    from autopilot.views.html import write_report
    from autopilot.views.report import read_report

    page = file.with_name(REPORT)
    with contextlib.suppress(OSError, AutopilotError):  # the trackers still get what can be read
        stale = not page.exists() or page.stat().st_mtime < file.stat().st_mtime
        if stale and journal.read_start(file).config.get("report"):
            write_report(read_report(file, is_live(file.parent)), page)


def _catch_up(sink: Sink[Any], state: SyncState) -> list[str]:
    """Runs one closing round without a deadline."""
    progress, result = UploadProgress(), "is up to date"
    if sink.cursor.complete != (sink.run_dir / journal.FILE_NAME).stat().st_size:

        def store(latest: UploadProgress) -> None:
            if latest.cursor:  # else the tracker has never answered, and is not remembered
                state.save()

        follower = Follower(sink, store, process_alive=False)
        follower.close(math.inf)
        progress = follower.run()
        if progress.problem:
            raise AutopilotError(f"cannot publish to {sink.destination}: {progress.problem}")
        result = f"received {progress.sent:,} points and the journal"
    lines = [*progress.warnings, f"{sink.destination} {result}: {sink.reference}"]
    return [*lines, *filter(None, [progress.link and progress.link.sentence(), sink.left_to_do()])]


def _settings_of(kind: type[Sink[Any]], settings: Trackers) -> Any:
    return getattr(settings, kind.name) or kind.settings_class()


def _recorded_settings(file: Path) -> Trackers:
    start = journal.read_start(file)
    try:
        return Trackers.model_validate(start.config.get("tracker"))
    except ValidationError:  # from another release; only names and tags depend on it
        return Trackers()
