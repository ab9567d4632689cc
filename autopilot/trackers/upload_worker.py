"""Carries one journal to one tracker, on a thread of its own."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tenacity

from autopilot import journal
from autopilot.core.records import Start
from autopilot.core.redact import redact
from autopilot.trackers.feed import Batch, Feed
from autopilot.trackers.sink import REPORT, Sink, T
from autopilot.trackers.sync_state import SyncState

POLL_SECONDS = 3.0
_SLOWEST_POLL_SECONDS = 20.0
_CPU_SHARE = 0.003  # rounds are spaced so as to take this much, since they hold the interpreter
_PAUSE_SECONDS = 0.5  # the least time between rounds, however often it is woken
_BACKOFF_SECONDS = 0.25
_REFUSED_SECONDS = 60.0  # the wait after a failure that is not transient
_ATTEMPTS_BEFORE_WARNING = 4
_ATTEMPTS_AT_CLOSE = 5
_FORK_WAIT_SECONDS = 15.0

_preparing: dict[threading.Event, float] = {}


def _wait_for_imports() -> None:
    """A child forked in the middle of another thread's import inherits its lock for ever."""
    for prepared, until in list(_preparing.items()):
        prepared.wait(max(0.0, until - time.monotonic()))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_imports, after_in_child=_preparing.clear)


class _Abandoned(Exception):
    """The deadline has passed; `autopilot sync` takes over from here."""


class UploadWorker:
    """Holds one batch at most: through an outage, the journal is the queue."""

    def __init__(
        self, sink: Sink, run_dir: Path, ledger: SyncState, warn: Callable[[str], None]
    ) -> None:
        self.sink = sink
        self.problem: str | None = None  # why the last round left something out
        self.sent = 0  # points
        self._run_dir = run_dir
        self._journal = run_dir / journal.FILE_NAME
        self._ledger = ledger
        self._warn = warn
        self._warned = False
        self._feed: Feed | None = None
        self._batch: Batch | None = None
        self._described = -1
        self._attached = (0, 0)  # the story's revision and the journal's size
        self._attach_after = time.monotonic() + 10
        self._deadline = float("inf")
        self._woken, self._closing = threading.Event(), threading.Event()
        self._prepared = threading.Event()
        self._thread = threading.Thread(
            target=self._run, name=f"autopilot-{sink.place.tracker}", daemon=True
        )

    def start(self) -> None:
        _preparing[self._prepared] = time.monotonic() + _FORK_WAIT_SECONDS
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def close(self, seconds: float) -> None:
        """Asks for the last round; `wait` awaits it."""
        if not self._closing.is_set():
            self._deadline = time.monotonic() + seconds
            self._closing.set()
            self._woken.set()

    def wait(self) -> bool:
        """True if everything arrived."""
        while self._thread.is_alive() and (left := self._deadline - time.monotonic()) > 0:
            self._thread.join(min(left, 60))
        if self._thread.is_alive():
            self.problem = self.problem or "it did not finish in time"
        return self.problem is None

    def complain(self, problem: str | None = None) -> None:
        """Warns, once in a run."""
        if not self._warned:
            self._warned = True
            self._warn(
                f"cannot publish to {self.sink.destination}: {problem or self.problem}. The "
                f"journal has everything, and `autopilot sync {self._run_dir}` uploads what is "
                "missing after the run"
            )

    def _run(self) -> None:
        with contextlib.suppress(Exception):  # `open` meets the same failure and reports it
            self.sink.prepare()
        self._prepared.set()
        _preparing.pop(self._prepared, None)
        while True:
            final = self._closing.is_set()
            self._woken.clear()
            began = time.thread_time() if self._feed else None  # the first round has one-off costs
            try:
                self._round(final)
            except _Abandoned:
                self.problem = self.problem or "it did not finish in time"
                return
            except Exception as error:
                self.problem = explain(error)
                if final or (self._closing.is_set() and self.sink.is_transient(error)):
                    return
                self.complain()
                self._closing.wait(_REFUSED_SECONDS)
                continue
            if final:
                return
            cost = 0.0 if began is None else time.thread_time() - began
            rest = max(POLL_SECONDS, min(cost / _CPU_SHARE, _SLOWEST_POLL_SECONDS))
            if not self._closing.wait(_PAUSE_SECONDS):
                self._woken.wait(rest - _PAUSE_SECONDS)

    def _round(self, final: bool) -> None:
        size = self._journal.stat().st_size
        feed = self._feed or self._open()
        self._send(feed, final)
        story, problems = feed.story, []
        story.live = not final

        def attempt(task: Callable[..., None], *args: Any) -> None:
            """A store that refuses files, say, still gets the metrics and the final status."""
            try:
                task(*args)
            except _Abandoned:
                raise
            except Exception as error:
                problems.append(explain(error))

        if final:
            attempt(self.sink.attach, self._journal, self._retry)
            if (self._run_dir / REPORT).exists():
                attempt(self.sink.attach, self._run_dir / REPORT, self._retry)
        if final or story.revision != self._described:
            attempt(self.sink.describe, story, self._retry if final else _once)
            self._described = -1 if problems else story.revision
        if final:
            self.sink.finish(story, self._retry)
            if not problems:
                self.sink.place.complete = size
                self._save()
        else:
            attempt(self._attach_so_far, story.revision)
        self.problem = problems[0] if problems else None

    def _open(self) -> Feed:
        place = self.sink.place
        start = next(journal.read(self._journal))
        assert isinstance(start, Start)
        self.sink.open(start, self._retry)
        self._save()
        self._feed = Feed(self._journal, place, self.sink.thin)
        return self._feed

    def _send(self, feed: Feed, final: bool) -> None:
        place, more = self.sink.place, True
        while more:
            batch = self._batch = self._batch or feed.read(final)
            if refused := self.sink.log(batch, self._retry):  # each name is refused only once
                self._warn(f"{self.sink.destination} refuses the metrics {', '.join(refused)}")
            self._batch, more = None, batch.more
            self.sent += len(batch.points)
            if (batch.offset, batch.newest) != (place.offset, place.newest):
                place.offset, place.newest = batch.offset, batch.newest
                self._save()
            if more:  # a backlog must not starve training of the interpreter
                self._closing.wait(_PAUSE_SECONDS)

    def _attach_so_far(self, revision: int) -> None:
        """So that a run that is killed can still be replayed from the tracker."""
        began, size = time.monotonic(), self._journal.stat().st_size
        stale = revision != self._attached[0] or size > 2 * self._attached[1]
        if not stale or began < self._attach_after:
            return
        try:
            self.sink.attach(self._journal, _once)
            self._attached = (revision, size)
        finally:
            self._attach_after = began + max(30, 200 * (time.monotonic() - began))

    def _save(self) -> None:
        self._check_deadline()
        with contextlib.suppress(OSError):  # the journal's writer reports a full disk
            self._ledger.save()

    def _check_deadline(self) -> None:
        if time.monotonic() > self._deadline:
            raise _Abandoned

    def _retry(self, request: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        attempts_at_close = 0

        def stop(_: tenacity.RetryCallState) -> bool:
            nonlocal attempts_at_close
            attempts_at_close += self._closing.is_set()
            return attempts_at_close >= _ATTEMPTS_AT_CLOSE

        def failed(state: tenacity.RetryCallState) -> None:
            assert state.outcome is not None
            self.problem = explain(state.outcome.exception())
            if state.attempt_number >= _ATTEMPTS_BEFORE_WARNING and not self._closing.is_set():
                self.complain()

        def sleep(seconds: float) -> None:
            if self._closing.is_set():
                time.sleep(_BACKOFF_SECONDS * 2 ** (attempts_at_close - 1))
            else:
                self._closing.wait(seconds)

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self.sink.is_transient),
            # No jitter: tenacity draws it from the global generator.
            wait=tenacity.wait_exponential(_BACKOFF_SECONDS, max=15),
            stop=stop,
            sleep=sleep,
            before=lambda _: self._check_deadline(),
            before_sleep=failed,
            reraise=True,
        )
        return retrying(request, *args, **kwargs)


def _once(request: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    return request(*args, **kwargs)


def explain(error: BaseException | None) -> str:
    """One short line without credentials. A network error is named by its root cause."""
    cause = error
    while cause is not None:
        if isinstance(cause, ConnectionError | TimeoutError):
            return redact(cause.strerror or str(cause)) or type(cause).__name__
        cause = cause.__cause__ or cause.__context__
    text = " ".join(redact(str(error)).split()).rstrip(".")
    return text[:300] or type(error).__name__
