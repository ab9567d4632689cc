"""Holds SIGTERM back until a checkpoint has been written."""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any


class Sigterm:
    def __init__(self, enabled: bool) -> None:
        self.received_at: float | None = None
        self._pid = os.getpid()
        self._previous: Any = signal.getsignal(signal.SIGTERM)
        main = threading.current_thread() is threading.main_thread()
        self._active = enabled and main and self._previous not in (signal.SIG_IGN, None)
        self._passed_on = False
        if self._active:
            signal.signal(signal.SIGTERM, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._active and self.received_at is None and os.getpid() == self._pid:
            self.received_at = time.monotonic()
        elif not (self._active and self._echo()):
            self._passed_on = True
            self._deliver(frame)

    def _echo(self) -> bool:
        """Slurm signals every process, and torchrun then signals its workers once more."""
        return os.getpid() == self._pid and time.monotonic() - (self.received_at or 0.0) < 5

    def remove(self) -> None:
        self._active = False
        if threading.current_thread() is threading.main_thread():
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

    def run_previous_handler(self) -> None:
        if self.received_at is not None and not self._passed_on and callable(self._previous):
            self._passed_on = True
            self._previous(signal.SIGTERM, None)

    def _deliver(self, frame: FrameType | None) -> None:
        if callable(self._previous):
            self._previous(signal.SIGTERM, frame)
        else:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)
