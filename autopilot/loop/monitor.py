"""The background thread of a session: flushes the journal, polls, and closes what is left open."""

import atexit
import contextlib
import multiprocessing.util
import os
import threading
import weakref
from collections.abc import Callable
from typing import Protocol

from autopilot.loop import exits
from autopilot.loop.recorder import Recorder

_JOIN_SECONDS = 5.0

_running: set["MonitorThread"] = set()
_inherited: list["Monitored"] = []  # never freed in a child, lest it remove the parent's files


class Monitored(Protocol):
    """What the thread needs of a session."""

    def poll(self) -> None:
        """Runs the checks that cannot wait for the training thread."""

    def close(self, error: BaseException | None = None) -> None: ...

    def leave_to_parent(self) -> None:
        """Stops guarding and recording, in a forked child."""


class MonitorThread:
    """Polls a session every `period` seconds, and closes it at exit.

    It holds the session weakly, so that a model that is dropped without `close` is still freed.
    `on_dropped` then runs in the place of `close`, and so must not refer to the session.
    """

    def __init__(
        self,
        session: Monitored,
        recorder: Recorder,
        period: float,
        on_dropped: Callable[[BaseException | None], None],
    ) -> None:
        self._session = weakref.ref(session)
        self._recorder, self._period = recorder, period
        self._on_dropped, self._closing = on_dropped, threading.Lock()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="autopilot-monitor", daemon=True)
        self._thread.start()
        _running.add(self)
        exits.watch_process()
        exits.watch_threads()
        atexit.register(self._at_exit)
        if multiprocessing.parent_process() is not None:  # a forked worker runs no exit hooks
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)

    def stop(self) -> None:
        self._unregister()
        if threading.current_thread() is not self._thread:
            self._thread.join(_JOIN_SECONDS)

    def _run(self) -> None:
        while not self._stopped.wait(self._period):
            with self._recorder.guarded("the watchdog"):
                self._poll()

    def _poll(self) -> None:
        self._recorder.flush()
        if session := self._session():
            session.poll()
        else:
            self._close_if_dropped(None)

    def _close_if_dropped(self, error: BaseException | None) -> None:
        with self._closing:  # an exit waits here for the thread that has begun to close it
            if self in _running and self._session() is None:
                self._on_dropped(error)
                self._unregister()

    def _unregister(self) -> None:
        self._stopped.set()
        _running.discard(self)
        atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        if self not in _running:
            return
        error = exits.process_error()
        if session := self._session():
            with contextlib.suppress(SystemExit):
                session.close(error)
        else:
            self._close_if_dropped(error)


def close_dropped_runs(error: BaseException | None) -> None:
    """Ends at once the runs whose models are gone, which their threads would notice later."""
    for monitor in list(_running):
        monitor._close_if_dropped(error)


def _leave_runs_to_parent() -> None:
    while _running:
        if session := _running.pop()._session():
            _inherited.append(session)
            session.leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_runs_to_parent)
