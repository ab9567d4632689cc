"""Tells, from an exit hook, which error has ended the script."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from autopilot.torch_utils.patching import Patch


class ScriptEnd:
    """Watches `sys.exit`, since Python does not tell exit hooks of the status."""

    def __init__(self) -> None:
        self._exit: SystemExit | None = None
        Patch(sys, "exit", self._noting).apply()

    def error(self) -> BaseException | None:
        """None where the script has ended well."""
        error = sys.exception() or getattr(sys, "last_value", None) or self._uncaught_exit()
        if isinstance(error, SystemExit) and error.code:  # as torch's spawn passes an error on
            return error.__context__ or error
        return error

    def _uncaught_exit(self) -> SystemExit | None:
        """One that nothing caught has reached the outermost frame, which then went no further."""
        last = self._exit.__traceback__ if self._exit else None
        if last is None or last.tb_frame.f_back is not None:
            return None
        return self._exit if last.tb_lasti == last.tb_frame.f_lasti else None

    def _noting(self, exit_: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(exit_)
        def exit_and_note(*status: Any) -> None:
            try:
                exit_(*status)
            except SystemExit as leaving:
                self._exit = leaving if leaving.code else None
                raise

        return exit_and_note
