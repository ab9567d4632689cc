"""Tells, from an exit hook, which error has ended the script."""

import dis
import sys
import threading
from collections.abc import Callable
from functools import wraps
from types import FrameType
from typing import Any

from autopilot.torch_utils.patching import Patch


class ScriptEnd:
    """Watches `sys.exit`, since Python does not tell exit hooks of the status."""

    def __init__(self) -> None:
        self._status: Any = None  # of the latest call
        self._outermost: FrameType | None = None
        Patch(sys, "exit", self._noting).apply()

    def error(self) -> BaseException | None:
        """None where the script has ended well."""
        error = sys.exception() or getattr(sys, "last_value", None)
        if isinstance(error, SystemExit) and error.code:  # as torch's spawn passes an error on
            return error.__context__ or error
        if error is None and self._status and not self._has_returned():
            return SystemExit(self._status)
        return error

    def _has_returned(self) -> bool:
        """Whether the script ran to its end, and so has caught the exit."""
        assert self._outermost is not None
        last = self._outermost.f_code.co_code[self._outermost.f_lasti]
        return dis.opname[last].startswith("RETURN")

    def _noting(self, exit_: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(exit_)
        def note_and_exit(status: Any = None, /) -> None:
            if threading.current_thread() is threading.main_thread():
                frame = sys._getframe()
                while frame.f_back is not None:
                    frame = frame.f_back
                self._status, self._outermost = status, frame
            exit_(status)

        return note_and_exit
