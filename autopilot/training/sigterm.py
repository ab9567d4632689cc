"""A SIGTERM handler that delays the exit until a checkpoint has been written."""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any

_ECHO_SECONDS = 5.0  # Slurm signals every process, and torchrun then signals its workers once more


class Terminated(SystemExit):
    """The exit after a SIGTERM, with the status that a shell gives such a process."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


class Sigterm:
    """Notes the time of a SIGTERM, for the training thread to act on between two updates."""

    def __init__(self) -> None:
        self.received = False
        self.received_at: float | None = None  # set only for a signal that is being held
        self._holds = False
        self._pid = os.getpid()
        self._previous: Any = None
        self._on_child: Any = None
        self._active = False
        self._passed_on = False

    def install(self, before_own_handler: bool) -> None:
        """Becomes the handler, unless the signal is ignored or this is not the main thread.

        Where the program has a handler of its own, the signal is only noted and handed on at once,
        unless a checkpoint is to come `before_own_handler`.
        """
        own = self._previous = signal.getsignal(signal.SIGTERM)
        while isinstance(own, Sigterm):
            own = own._previous
        self._holds = before_own_handler or not callable(own)
        self._active = _on_main_thread() and self._previous not in (signal.SIG_IGN, None)
        if self._active:
            signal.signal(signal.SIGTERM, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.received = True
        if self._active and self._holds and not self._passed_on and os.getpid() == self._pid:
            if self.received_at is None:
                self.received_at = time.monotonic()
                self._overlook_dying_workers()
            if time.monotonic() < self.received_at + _ECHO_SECONDS:
                return
        self._passed_on = True
        if callable(self._previous):
            self._previous(signal.SIGTERM, frame)
        else:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)

    def remove(self) -> None:
        self._active = False
        # Any thread can unlink removed handlers, though only the main one can replace the top one.
        above = signal.getsignal(signal.SIGTERM)
        while isinstance(above, Sigterm):
            while isinstance(above._previous, Sigterm) and not above._previous._active:
                above._previous = above._previous._previous
            above = above._previous
        if not _on_main_thread():
            return
        if self._on_child is not None:
            signal.signal(signal.SIGCHLD, self._on_child)
        # Handlers of other pilots may lie above or below; a removed one only passes it on.
        handler = signal.getsignal(signal.SIGTERM)
        while isinstance(handler, Sigterm) and not handler._active:
            handler = handler._previous
            signal.signal(signal.SIGTERM, handler)

    def insist(self) -> None:
        """From another thread, when no clean point has come: the signal takes its usual course."""
        if not self._passed_on:
            self._passed_on = True
            os.kill(self._pid, signal.SIGTERM)

    def pass_on(self) -> bool:
        """Runs the handler that a held signal was meant for. True where there was none."""
        if self.received_at is None or self._passed_on:
            return False
        self._passed_on = True
        if callable(self._previous):
            self._previous(signal.SIGTERM, None)
        return not callable(self._previous)

    def _overlook_dying_workers(self) -> None:
        """The signal reaches loader workers too, and torch's SIGCHLD handler would then raise."""
        handler = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") else None
        if getattr(handler, "__module__", "").startswith("torch"):
            self._on_child = signal.signal(signal.SIGCHLD, lambda *_: None)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
