"""Delays Ctrl-C and SIGTERM until an update is whole, or a checkpoint has been written."""

import _signal  # type: ignore[import-not-found]  # `signal` spends microseconds on its enums
import gc
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

_ECHO_SECONDS = 5.0  # Slurm signals every process, and torchrun then signals its workers once more


def launcher_grace() -> float | None:
    """The seconds from torchrun's SIGTERM to its SIGKILL. Other launchers do not tell theirs."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    return float(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 30))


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
        self._before_exit: Callable[[], None] | None = None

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

    def hold(self) -> None:
        """While a run that has failed is saved: a launcher signals the ranks once one has died."""
        if not self._active:
            self.install(before_own_handler=True)
        self._holds = True

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.received = True
        if self._active and self._holds and not self._passed_on and os.getpid() == self._pid:
            if self.received_at is None:
                self.received_at = time.monotonic()
                self._overlook_dying_workers()
            if time.monotonic() < self.received_at + _ECHO_SECONDS:
                return
        self._passed_on = True
        before_exit, self._before_exit = self._before_exit, None
        if before_exit is not None:
            before_exit()
        if callable(self._previous):
            self._previous(signal.SIGTERM, frame)
            if before_exit is not None:
                raise Terminated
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

    def insist(self, before_exit: Callable[[], None] | None) -> None:
        """From another thread, when no clean point has come: the signal takes its usual course.

        The main thread calls `before_exit` first, wherever it is.
        """
        if not self._passed_on:
            self._passed_on, self._before_exit = True, before_exit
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


_main_thread = threading.main_thread().ident


def _on_main_thread() -> bool:
    return threading.get_ident() == _main_thread


def _adopt_forking_thread() -> None:
    global _main_thread
    _main_thread = threading.get_ident()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_adopt_forking_thread)


_signals: list[int] = [_signal.SIGINT]  # that may raise KeyboardInterrupt
_runs: set[weakref.ref[Any]] = set()  # the handler stays while any of them is open
_hold: "InterruptHold | None" = None  # the outermost one


def keep_interrupt_handler(run: object) -> None:
    """Leaves the handler in place between holds, until `release_interrupt_handler`."""
    _runs.add(weakref.ref(run, _runs.discard))
    find_interrupting_signals()


def find_interrupting_signals() -> None:
    """A script can have another signal act as Ctrl-C does, such as a timer's for a time limit."""
    # SIGTERM has a handler of its own, which must not take ours for the script's.
    others = sorted(_signal.valid_signals() - {*_signals, _signal.SIGTERM})
    _signals.extend(n for n in others if _signal.getsignal(n) is _signal.default_int_handler)


def release_interrupt_handler(run: object) -> None:
    """Python's own handler comes back after the last run, unless the script has set another."""
    _runs.discard(weakref.ref(run))
    _restore_if_unused()


def _restore_if_unused() -> None:
    if not _runs and _hold is None and _on_main_thread():
        _replace_handler(_on_interrupt, _signal.default_int_handler)


def _replace_handler(old: Any, new: Any) -> None:
    for number in _signals:
        if _signal.getsignal(number) is old:
            _signal.signal(number, new)


def _on_interrupt(number: int, frame: FrameType | None) -> None:
    """Acts as Python's own handler, except during a hold. A script may keep it and call it."""
    hold = _hold
    if hold is not None and _signal.getsignal(number) is _on_interrupt:
        if hold.covers(frame) and not hold.pending:
            hold.pending = True
            return
        hold.pending = False
        hold.release()
    raise KeyboardInterrupt


class InterruptHold:
    """Holds back the first Ctrl-C while `frame` runs, and raises it at `release`.

    A second Ctrl-C is raised at once. It does nothing off the main thread, inside another hold,
    or where the program has a SIGINT handler of its own. As a `with` block it holds for the block.
    """

    __slots__ = ("_frame", "pending")

    def __init__(self, frame: FrameType | None = None) -> None:
        global _hold
        self._frame: FrameType | None = None
        self.pending = False
        frame = frame or sys._getframe(1)
        if threading.get_ident() == _main_thread and (_hold is None or not _hold.covers(frame)):
            # Once for a run; and again after a notebook has put Python's back, as for each cell.
            if _signal.default_int_handler in map(_signal.getsignal, _signals):
                _replace_handler(_signal.default_int_handler, _on_interrupt)
            self._frame, _hold = frame, self

    def covers(self, frame: FrameType | None) -> bool:
        """False also after an error has ended the held call without a `release`."""
        return self._frame is not None and is_within(frame, self._frame)

    def release(self) -> None:
        global _hold
        if self._frame is None:
            return
        if _hold is self:
            _hold = None
        self._frame = None
        if not _runs:
            _restore_if_unused()
        pending, self.pending = self.pending, False
        if pending and _on_main_thread():
            raise KeyboardInterrupt

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.release()


def thread_frames() -> dict[int, FrameType]:
    """Each thread's innermost frame. Python 3.11 deadlocks if it collects garbage meanwhile."""
    collects = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if collects:
            gc.enable()


def is_within(frame: FrameType | None, outer: FrameType) -> bool:
    """Whether `frame` is `outer`, or was called from it."""
    while frame is not None and frame is not outer:
        frame = frame.f_back
    return frame is not None
