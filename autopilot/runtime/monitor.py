"""The background thread of a session: flushes the journal, polls, and closes what is left open."""

import atexit
import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Protocol

from autopilot.runtime.recorder import Recorder

_JOIN_SECONDS = 5.0


class Monitored(Protocol):
    """What the thread needs of a session."""

    def poll(self) -> None:
        """Runs the checks that cannot wait for the training thread."""

    def close(self, error: BaseException | None = None) -> None: ...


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
        on_dropped: Callable[[], None],
        close_seconds: float,
    ) -> None:
        self._session = weakref.ref(session)
        self._recorder, self._period = recorder, period
        self._on_dropped, self._close_seconds = on_dropped, close_seconds
        self._pid = os.getpid()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="autopilot-monitor", daemon=True)
        self._thread.start()
        atexit.register(self._at_exit)

    def stop(self) -> None:
        self._stopped.set()
        atexit.unregister(self._at_exit)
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
            self._close_dropped()

    def _close_dropped(self) -> None:
        self._stopped.set()
        self._on_dropped()
        atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        if session := self._session():
            # In a shell, the last error is only the last one shown, and ended nothing.
            with contextlib.suppress(SystemExit):
                session.close(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
        elif self._stopped.is_set():
            self._thread.join(self._close_seconds)
        else:
            self._close_dropped()
