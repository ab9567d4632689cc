"""Follows a growing journal on a thread, and sends what is new to one tracker.

The journal is the queue: the follower holds one batch at most, so an outage costs no memory, and
it sees for itself when a decision has been written.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import tenacity

from autopilot import journal
from autopilot.trackers.base import REPORT, Link, Sink, T, error_text, once
from autopilot.trackers.points import MAX_METRIC_NAMES, Batch, BatchReader, read_summary
from autopilot.trackers.sync_state import SyncCursor

TOO_LATE = "it did not finish in time"

_POLL_SECONDS = 3.0
_SLOWEST_POLL_SECONDS = 20.0
_CPU_SHARE = 0.003  # rounds are spaced so as to take this much, since they hold the interpreter
_PAUSE_SECONDS = 0.5  # the least time between rounds, and between looks for a decision
_REFUSED_SECONDS = 60.0  # the wait after a failure that is not transient
_ATTEMPTS_BEFORE_WARNING = 4
_LARGE_BACKLOG_BYTES = 1 << 20
_BACKOFF_SECONDS = 0.25
_ATTEMPTS_AT_CLOSE = 5


@dataclass
class UploadProgress:
    """All that a follower has to say. It hands the whole of it over after each change."""

    cursor: SyncCursor | None = None  # as it is to be stored, once the run is open
    link: Link | None = None
    sent: int = 0  # points
    warnings: list[str] = field(default_factory=list)
    problem: str | None = None  # why the last round left something out
    stuck: bool = False  # a problem has lasted, so that the user should hear of it in mid-run
    done: bool = False


class _PastDeadline(BaseException):
    """Ends the upload when `close`'s time is up, past every handler of a failed request."""


class Follower:
    """Sends what is new in rounds, until `close` asks for the last one."""

    def __init__(
        self, sink: Sink[Any], report: Callable[[UploadProgress], None], process_alive: bool = True
    ) -> None:
        """`process_alive` is false where the training process has ended, as in `autopilot sync`."""
        self.sink = sink
        self._report = report
        self._progress = UploadProgress()
        self._process_alive = process_alive
        self._journal = sink.run_dir / journal.FILE_NAME
        self._reader: BatchReader | None = None
        self._batch: Batch | None = None
        self._described = -1  # the summary's revision that the tracker shows
        self._attached = (0, 0)  # the summary's revision and the journal's size at its last upload
        self._attach_after = time.monotonic() + 10
        self._deadline = float("inf")
        self._closing = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self.run, name=f"autopilot-{self.sink.name}", daemon=True).start()

    def close(self, seconds: float) -> None:
        """Asks for the last round, which gets so many seconds."""
        if not self._closing.is_set():
            self._deadline = time.monotonic() + seconds
            self._closing.set()

    def run(self) -> UploadProgress:
        """Follows the journal on the caller's thread. The first report says that it has loaded."""
        with contextlib.suppress(Exception):  # the first round meets it again, and reports it
            self.sink.load()
        try:
            self._report(self._progress)
            self._follow()
        except _PastDeadline:
            self._progress.problem = self._progress.problem or TOO_LATE
        finally:
            self._progress.done = True
            self._report(self._progress)
        return self._progress

    def _follow(self) -> None:
        while True:
            final = self._closing.is_set()
            began = time.thread_time() if self._reader else None  # the first round costs extra
            try:
                self._round(final)
                if final:
                    return
                cost = 0.0 if began is None else time.thread_time() - began
                self._rest(max(_POLL_SECONDS, min(cost / _CPU_SHARE, _SLOWEST_POLL_SECONDS)))
            except Exception as error:
                self._progress.problem = error_text(error)
                if final or (self._closing.is_set() and self.sink.is_transient(error)):
                    return
                self._progress.stuck = True
                self._report(self._progress)
                self._closing.wait(_REFUSED_SECONDS)

    def _rest(self, seconds: float) -> None:
        """Waits so long, or until the journal holds a new decision or the run closes."""
        assert self._reader is not None
        ahead, until = journal.Tail(self._journal, self._reader.offset), time.monotonic() + seconds
        while not self._closing.wait(_PAUSE_SECONDS):
            if time.monotonic() >= until or ahead.skip_to_decision():
                return

    def _round(self, final: bool) -> None:
        size, problems = self._journal.stat().st_size, []
        reader = self._reader or self._open()

        def attempt(task: Callable[..., None], *args: Any) -> None:
            """Notes a failure and goes on, so a store that refuses files still gets the rest."""
            try:
                task(*args)
            except Exception as error:
                problems.append(error_text(error))

        if final and size - self.sink.cursor.offset > _LARGE_BACKLOG_BYTES:
            attempt(self._publish_ending_first)
        if not self._send(reader, final):
            return
        summary = reader.summary
        summary.closing, summary.live = final, self._process_alive
        if final:
            attempt(self.sink.attach, self._journal, self._retry)
            if (self.sink.run_dir / REPORT).exists():
                attempt(self.sink.attach, self.sink.run_dir / REPORT, self._retry)
        if final or summary.revision != self._described:
            attempt(self.sink.describe, summary, self._retry if final else once)
            self._described = -1 if problems else summary.revision
        if final:
            self.sink.finish(summary, self._retry)
            if not problems:
                self.sink.cursor.complete = size
                self._save()
        else:
            attempt(self._attach_so_far, summary.revision)
        self._progress.problem = problems[0] if problems else None
        self._report(self._progress)

    def _open(self) -> BatchReader:
        self.sink.open(journal.read_start(self._journal), self._retry)
        self._progress.link = self.sink.link()
        self._save()
        cursor, thin = self.sink.cursor, self.sink.settings.thin
        self._reader = BatchReader(self._journal, cursor.offset, cursor.newest, thin)
        return self._reader

    def _publish_ending_first(self) -> None:
        """Sends the verdict ahead of a backlog of metrics, which the deadline may cut off."""
        summary = read_summary(self._journal)
        summary.closing, summary.live = True, self._process_alive
        self.sink.describe(summary, self._retry)
        self.sink.set_end_status(summary, self._retry)

    def _send(self, reader: BatchReader, final: bool) -> bool:
        """Sends the new metrics. Returns False if it broke off to let the last round begin."""
        cursor, more, destination = self.sink.cursor, True, self.sink.destination
        while more:
            if not final and self._closing.is_set():
                return False
            batch = self._batch = self._batch or reader.read(final)
            if refused := self.sink.log(batch, self._retry):  # each name is refused only once
                self._warn(f"{destination} refuses the metrics {', '.join(refused)}")
            if batch.too_many_names:
                self._warn(
                    f"{destination} gets only the first {MAX_METRIC_NAMES:,} of your metrics; the "
                    "journal has them all, and the tracker setting `thin: false` sends them all"
                )
            self._batch, more = None, batch.more
            self._progress.sent += len(batch.points)
            if (batch.offset, batch.newest) != (cursor.offset, cursor.newest):
                cursor.offset, cursor.newest = batch.offset, batch.newest
                self._save()
            if more:  # a backlog must not starve training of the interpreter
                self._closing.wait(_PAUSE_SECONDS)
        return True

    def _attach_so_far(self, revision: int) -> None:
        """Uploads the journal now and then, so that a killed run can be replayed from there."""
        began, size = time.monotonic(), self._journal.stat().st_size
        stale = revision != self._attached[0] or size > 2 * self._attached[1]
        if not stale or began < self._attach_after:
            return
        try:
            self.sink.attach(self._journal, once)
            self._attached = (revision, size)
        finally:
            self._attach_after = began + max(30, 200 * (time.monotonic() - began))

    def _save(self) -> None:
        self._check_deadline()
        self._progress.cursor = self.sink.cursor.model_copy()
        self._report(self._progress)

    def _warn(self, text: str) -> None:
        self._progress.warnings.append(text)
        self._report(self._progress)

    def _check_deadline(self) -> None:
        if time.monotonic() > self._deadline:
            raise _PastDeadline

    def _retry(self, request: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Repeats a request without limit while the run goes on, and a few times at its close."""
        closing, attempts_at_close = self._closing, 0

        def stop(_: tenacity.RetryCallState) -> bool:
            nonlocal attempts_at_close
            attempts_at_close += closing.is_set()
            return attempts_at_close >= _ATTEMPTS_AT_CLOSE

        def failed(state: tenacity.RetryCallState) -> None:
            assert state.outcome is not None
            self._progress.problem = error_text(state.outcome.exception())
            if state.attempt_number >= _ATTEMPTS_BEFORE_WARNING and not closing.is_set():
                self._progress.stuck = True
            self._report(self._progress)

        def sleep(seconds: float) -> None:
            if closing.is_set():
                time.sleep(_BACKOFF_SECONDS * 2 ** (attempts_at_close - 1))
            else:
                closing.wait(seconds)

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
