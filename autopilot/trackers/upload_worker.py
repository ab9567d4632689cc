"""Uploads one journal to one tracker, on a thread of its own."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autopilot import journal
from autopilot.trackers.batch_reader import MAX_METRIC_NAMES, Batch, BatchReader, read_summary
from autopilot.trackers.retrying import Retrier, error_text, once
from autopilot.trackers.sink import REPORT, Link, Sink

POLL_SECONDS = 3.0
TOO_LATE = "it did not finish in time"
_SLOWEST_POLL_SECONDS = 20.0
_CPU_SHARE = 0.003  # rounds are spaced so as to take this much, since they hold the interpreter
_PAUSE_SECONDS = 0.5  # the least time between rounds, however often it is woken
_REFUSED_SECONDS = 60.0  # the wait after a failure that is not transient
_ATTEMPTS_BEFORE_WARNING = 4
_LARGE_BACKLOG_BYTES = 1 << 20


@dataclass(frozen=True)
class Listener:
    """What an uploader calls, from any thread."""

    save: Callable[[], None]  # stores the sink's cursor, which has moved
    warn: Callable[[str], None]
    show_link: Callable[[Link], None]  # the tracker's run has been opened


class Uploader(ABC):
    """The upload of one journal to one tracker, as the training process controls it."""

    def __init__(self, sink: Sink, run_dir: Path, listener: Listener) -> None:
        self.sink = sink
        self.link: Link | None = None
        self.problem: str | None = None  # why the last round left something out
        self._run_dir = run_dir
        self._listener = listener
        self._warned = False

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def wake(self) -> None:
        """Asks for a round soon, because a decision was written."""

    @abstractmethod
    def close(self, seconds: float) -> None:
        """Asks for the last round, which gets so many seconds."""

    @abstractmethod
    def wait(self) -> bool:
        """Waits for the last round. True if everything arrived."""

    def warn_once(self, problem: str | None = None) -> None:
        if not self._warned:
            self._warned = True
            self._listener.warn(
                f"cannot publish to {self.sink.destination}: {problem or self.problem}. The "
                f"journal has everything, and `autopilot sync {self._run_dir}` uploads what is "
                "missing after the run"
            )


class _PastDeadline(Exception):
    """Ends the upload when `close`'s time is up. `autopilot sync` takes over from there."""


class UploadWorker(Uploader):
    """Sends what is new in rounds. It holds one batch at most: the journal is the queue."""

    def __init__(
        self, sink: Sink, run_dir: Path, listener: Listener, process_alive: bool = True
    ) -> None:
        """`process_alive` is false where the training process has ended, as in `autopilot sync`."""
        super().__init__(sink, run_dir, listener)
        self.sent = 0  # points
        self.on_problem: Callable[[], None] = self.warn_once  # for one that lasts, in mid-run
        self.prepare: Callable[[], None] = lambda: None  # runs on the thread, before any round
        self._process_alive = process_alive
        self._journal = run_dir / journal.FILE_NAME
        self._reader: BatchReader | None = None
        self._batch: Batch | None = None
        self._described = -1  # the summary's revision that the tracker shows
        self._attached = (0, 0)  # the summary's revision and the journal's size at its last upload
        self._attach_after = time.monotonic() + 10
        self._deadline = float("inf")
        self._woken, self._closing = threading.Event(), threading.Event()
        self._retry = Retrier(sink.is_transient, self._closing, self._check_deadline, self._failed)
        self._thread = threading.Thread(
            target=self._run, name=f"autopilot-{sink.cursor.tracker}", daemon=True
        )

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def close(self, seconds: float) -> None:
        if not self._closing.is_set():
            self._deadline = time.monotonic() + seconds
            self._closing.set()
            self._woken.set()

    def wait(self) -> bool:
        while self._thread.is_alive() and (left := self._deadline - time.monotonic()) > 0:
            self._thread.join(min(left, 60))
        if self._thread.is_alive():
            self.problem = self.problem or TOO_LATE
        return self.problem is None

    def _run(self) -> None:
        self.prepare()
        while True:
            final = self._closing.is_set()
            self._woken.clear()
            began = time.thread_time() if self._reader else None  # the first round costs extra
            try:
                self._round(final)
            except _PastDeadline:
                self.problem = self.problem or TOO_LATE
                return
            except Exception as error:
                self.problem = error_text(error)
                if final or (self._closing.is_set() and self.sink.is_transient(error)):
                    return
                self.on_problem()
                self._closing.wait(_REFUSED_SECONDS)
                continue
            if final:
                return
            cost = 0.0 if began is None else time.thread_time() - began
            rest = max(POLL_SECONDS, min(cost / _CPU_SHARE, _SLOWEST_POLL_SECONDS))
            if not self._closing.wait(_PAUSE_SECONDS):
                self._woken.wait(rest - _PAUSE_SECONDS)

    def _round(self, final: bool) -> None:
        size, problems = self._journal.stat().st_size, []
        reader = self._reader or self._open()

        def attempt(task: Callable[..., None], *args: Any) -> None:
            """Notes a failure and goes on, so a store that refuses files still gets the rest."""
            try:
                task(*args)
            except _PastDeadline:
                raise
            except Exception as error:
                problems.append(error_text(error))

        if final and size - self.sink.cursor.offset > _LARGE_BACKLOG_BYTES:
            attempt(self._publish_ending_first)
        if not self._send(reader, final):
            return
        summary = reader.summary
        summary.closing, summary.process_alive = final, self._process_alive
        if final:
            attempt(self.sink.attach, self._journal, self._retry)
            if (self._run_dir / REPORT).exists():
                attempt(self.sink.attach, self._run_dir / REPORT, self._retry)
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
        self.problem = problems[0] if problems else None

    def _open(self) -> BatchReader:
        self.sink.open(journal.read_start(self._journal), self._retry)
        self._save()
        if link := self.sink.link():
            self.link = link
            self._listener.show_link(link)
        self._reader = BatchReader(self._journal, self.sink.cursor, self.sink.thin)
        return self._reader

    def _publish_ending_first(self) -> None:
        """Sends the verdict ahead of a backlog of metrics, which the deadline may cut off."""
        summary = read_summary(self._journal)
        summary.closing, summary.process_alive = True, self._process_alive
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
                self._listener.warn(f"{destination} refuses the metrics {', '.join(refused)}")
            if batch.too_many_names:
                self._listener.warn(
                    f"{destination} gets only the first {MAX_METRIC_NAMES:,} of your metrics; the "
                    "journal has them all, and the tracker setting `thin: false` sends them all"
                )
            self._batch, more = None, batch.more
            self.sent += len(batch.points)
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
        self._listener.save()

    def _check_deadline(self) -> None:
        if time.monotonic() > self._deadline:
            raise _PastDeadline

    def _failed(self, error: BaseException | None, attempt: int) -> None:
        self.problem = error_text(error)
        if attempt >= _ATTEMPTS_BEFORE_WARNING and not self._closing.is_set():
            self.on_problem()
