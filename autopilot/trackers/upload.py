"""Starts a journal's follower, here or in a helper process, and waits for it at the end.

Importing a tracker such as MLflow and opening its database takes seconds of Python. On a thread,
that would hold the interpreter lock against the first steps. The helper pays it once for every run
of the script. It is told only which journal to follow and when to finish, and it exits when the
training process does.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from autopilot.trackers.base import Link, Sink
from autopilot.trackers.follower import TOO_LATE, Follower, UploadProgress
from autopilot.trackers.sync_state import SyncState

_IDLE_SECONDS = 30.0  # the helper waits this long for another run, as in a sweep

_helpers: list["_Helper"] = []
_helpers_lock = threading.Lock()


class Upload:
    """The upload of one journal to one tracker: stores its follower's progress, and tells of it."""

    def __init__(
        self,
        sink: Sink[Any],
        state: SyncState,
        warn: Callable[[str], None],
        inform: Callable[[str], None],
    ) -> None:
        """`warn`, and `inform` with a link to the run, are called from any thread."""
        self.sink = sink
        self.link: Link | None = None
        self.problem: str | None = None
        self.abandoned = False  # it is no longer waited for, and must not touch the run folder
        self._state, self._warn, self._inform = state, warn, inform
        self._stored = sink.cursor.model_copy()
        self._warnings = 0  # how many of the follower's were passed on
        self._warned_of_problem = False
        self._close_follower: Callable[[float], None]
        self._close_seconds = 0.0
        self._deadline: float | None = None
        self._loaded, self._done = threading.Event(), threading.Event()

    def start(self) -> None:
        if self.sink.needs_helper() and not getattr(sys, "frozen", False):
            with contextlib.suppress(OSError):  # no process can be started
                self._close_follower = _follow_in_helper(self)
                return
        self.sink.load()
        self._loaded.set()
        follower = Follower(self.sink, self.update)
        self._close_follower = follower.close
        follower.start()

    def close(self, seconds: float) -> None:
        """Asks for the last round, which gets so many seconds."""
        self._close_seconds = seconds
        if self._loaded.is_set():
            self._begin_last_round()

    def wait(self) -> bool:
        """Waits for the last round. True if everything arrived."""
        # A short run can end while the helper is still importing, which is slow on a network
        # disk. That gets the same time again, so that it does not use up the time for uploading.
        self._loaded.wait(min(self._close_seconds, threading.TIMEOUT_MAX))
        left = self._begin_last_round() - time.monotonic()
        done = self._done.wait(min(left, threading.TIMEOUT_MAX))
        self.abandoned = True
        if not done:
            self.problem = self.problem or TOO_LATE
        return self.problem is None

    def update(self, progress: UploadProgress) -> None:
        """Takes the follower's latest word."""
        if self.abandoned or self._done.is_set():
            return
        if progress.cursor and progress.cursor != self._stored:
            self._stored = progress.cursor
            for name, value in progress.cursor:  # a helper has moved only its own copy
                setattr(self.sink.cursor, name, value)
            self._state.save()
        if progress.link and not self.link:
            self.link = progress.link
            self._inform(progress.link.sentence())
        for text in progress.warnings[self._warnings :]:
            self._warnings += 1
            self._warn(text)
        self.problem = progress.problem
        if progress.stuck and progress.problem:
            self.warn_once()
        self._loaded.set()
        if progress.done:
            self._done.set()

    def warn_once(self, problem: str | None = None) -> None:
        if not self._warned_of_problem:
            self._warned_of_problem = True
            self._warn(
                f"cannot publish to {self.sink.destination}: {problem or self.problem}. The "
                f"journal has everything, and `autopilot sync {self.sink.run_dir}` uploads what is "
                "missing after the run"
            )

    def _begin_last_round(self) -> float:
        if self._deadline is None:
            self._deadline = time.monotonic() + self._close_seconds
            self._close_follower(self._close_seconds)
        return self._deadline


def environment_for_helper() -> dict[str, str]:
    """This process's variables, and the path by which another Python finds the same packages."""
    path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    return os.environ | {"PYTHONPATH": path}


def _follow_in_helper(upload: Upload) -> Callable[[float], None]:
    """Has a helper follow the upload's journal, and returns the function that closes it there."""
    context = str(Path.cwd()), dict(os.environ)  # from which a tracker takes its settings
    with _helpers_lock:
        usable = (helper for helper in _helpers if helper.context == context)
        helper = next(usable, None) or _Helper(context)
        key = next(helper.keys)
        helper.uploads[key] = upload
    helper.send(key, upload.sink)
    return partial(helper.send, key)


class _Helper:
    """The helper process, as the training process sees it."""

    def __init__(self, context: tuple[str, dict[str, str]]) -> None:
        self.context = context
        self.uploads: dict[int, Upload] = {}
        self.keys = count()
        self.connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as helper; helper.serve()"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment_for_helper(),
                start_new_session=True,  # Ctrl-C must leave it time to publish the run's end
            )
        _helpers.append(self)
        threading.Thread(target=self._listen, name="autopilot-uploads", daemon=True).start()

    def send(self, key: int, message: Sink[Any] | float) -> None:
        """Sends a sink to follow the journal for, or later the seconds for its last round."""
        with _helpers_lock, contextlib.suppress(OSError):  # `_listen` reports a helper that died
            self.connection.send((key, message))

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while self._is_needed(silent=not self.connection.poll(_IDLE_SECONDS)):
                while self.connection.poll():
                    key, progress = self.connection.recv()
                    if upload := self.uploads.get(key):
                        upload.update(progress)
        with _helpers_lock:
            if self in _helpers:
                _helpers.remove(self)
            self.connection.close()
        problem = f"the process that uploads it exited with status {self._process.wait()}"
        for upload in self.uploads.values():
            upload.update(UploadProgress(problem=problem, stuck=True, done=True))

    def _is_needed(self, silent: bool) -> bool:
        """False once it has been silent with nothing to do. From then on it gets no new upload."""
        with _helpers_lock:
            self.uploads = {key: one for key, one in self.uploads.items() if not one.abandoned}
            if silent and not self.uploads:
                _helpers.remove(self)
            return self in _helpers


def _forget_helpers() -> None:
    """Closes a forked child's connections, which would keep the helpers alive after a kill."""
    global _helpers_lock
    _helpers_lock = threading.Lock()
    while _helpers:
        _helpers.pop().connection.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_helpers)


def serve() -> None:
    """The helper's main function."""
    # A scheduler signals every process of a job, and the run's end is still to be published.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    connection, sending = Connection(sys.stdin.fileno()), threading.Lock()
    followers: dict[int, Follower] = {}

    def report(key: int, progress: UploadProgress) -> None:
        with sending:
            connection.send((key, progress))

    with contextlib.suppress(EOFError, OSError):
        while True:
            key, message = connection.recv()
            if isinstance(message, Sink):
                followers[key] = Follower(message, partial(report, key))
                followers[key].start()
            else:
                followers.pop(key).close(message)
    os._exit(0)  # at once: a resumed run may already be publishing to the same tracker run
