"""Tells, from an exit hook, which error has ended the script."""

import builtins
import dis
import sys
import threading
from collections.abc import Callable
from functools import wraps
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

from autopilot.torch_utils.patching import Patch


class ScriptEnd:
    """Watches `sys.exit`, `exit` and `quit`, since Python does not tell exit hooks of the status.

    A bare `raise SystemExit(1)` calls nothing that can be watched, and so counts as a good end.
    """

    def __init__(self) -> None:
        self._status: Any = None  # of the latest call
        self._outermost: FrameType | None = None
        self._worker_error: BaseException | None = None
        Patch(sys, "exit", self._noting).apply()
        Patch(BaseProcess, "_bootstrap", self._noting_worker).apply()
        quitter = type(getattr(builtins, "quit", None))  # the class of `exit` too
        if quitter.__name__ == "Quitter":
            Patch(quitter, "__call__", self._noting_quit).apply()

    def error(self) -> BaseException | None:
        """None where the script has ended well."""
        error = sys.exception() or self._worker_error or getattr(sys, "last_value", None)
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
            self._note(status)
            exit_(status)

        return note_and_exit

    def _noting_quit(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def note_and_quit(quitter: Any, code: Any = None) -> None:
            self._note(code)
            call(quitter, code)

        return note_and_quit

    def _noting_worker(self, bootstrap: Callable[..., Any]) -> Callable[..., Any]:
        """From Python 3.12 on, a worker's exit hooks run only after its error has been dropped."""

        def note_and_bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
            run = process.run

            def run_and_note() -> None:
                try:
                    run()
                except BaseException as error:
                    self._worker_error = error
                    assert error.__traceback__ is not None
                    error.__traceback__ = error.__traceback__.tb_next  # hides this frame
                    raise

            process.run = run_and_note
            return bootstrap(process, *args, **kwargs)

        return note_and_bootstrap

    def _note(self, status: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            frame = sys._getframe()
            while frame.f_back is not None:
                frame = frame.f_back
            self._status, self._outermost = status, frame
