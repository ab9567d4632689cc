"""Delays Ctrl-C until the end of a stretch of code that must not be left half done."""

import _signal  # type: ignore[import-not-found]  # `signal` spends microseconds on its enums
import sys
from types import FrameType, TracebackType

_signals: list[int] = [_signal.SIGINT]  # that may raise KeyboardInterrupt


def find_interrupting_signals() -> None:
    """A script can have another signal act as Ctrl-C does, such as a timer's for a time limit."""
    # SIGTERM has a handler of its own, which must not take a hold for the script's handler.
    others = sorted(_signal.valid_signals() - {*_signals, _signal.SIGTERM})
    _signals.extend(n for n in others if _signal.getsignal(n) is _signal.default_int_handler)


class InterruptHold:
    """Holds back the first Ctrl-C while `frame` runs, and raises it at `release`.

    A second Ctrl-C is raised at once. It does nothing off the main thread, inside another hold,
    or where the program has a SIGINT handler of its own. As a `with` block it holds for the block.
    """

    __slots__ = ("_frame", "_pending")

    def __init__(self, frame: FrameType | None = None) -> None:
        self._frame: FrameType | None = None
        self._pending = False
        for number in _signals:
            if _signal.getsignal(number) is _signal.default_int_handler:
                self._frame = frame or sys._getframe(1)
                try:
                    _signal.signal(number, self)
                except ValueError:  # not the main thread
                    self._frame = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # An error may have ended the stretch without a `release`.
        if self._pending or self._frame is None or not is_within(frame, self._frame):
            self._pending = True
            self.release()
        self._pending = True

    def release(self) -> None:
        for number in _signals:
            if _signal.getsignal(number) is self:
                try:
                    _signal.signal(number, _signal.default_int_handler)
                except ValueError:  # another thread is cleaning up; the next Ctrl-C will do it
                    return
        pending, self._pending, self._frame = self._pending, False, None
        if pending:
            raise KeyboardInterrupt

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.release()


def is_within(frame: FrameType | None, outer: FrameType) -> bool:
    """Whether `frame` is `outer`, or was called from it."""
    while frame is not None and frame is not outer:
        frame = frame.f_back
    return frame is not None
