"""Finds out which error ended the process or a thread. Python tells its exit hooks of neither."""

import atexit
import contextlib
import gc
import re
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from functools import cache
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from autopilot._torch.patching import Patch, around

_NO_STATUS = "a run whose process fails may be recorded as finished"
# A frame of the traceback that torch puts into the text of an error from another process.
_QUOTED_FRAME = re.compile(r'^  File "(.+)", line (\d+), in (.+)\n(?:    .*\n)*', re.MULTILINE)

_process_error: BaseException | None = None
# In words, because an error's traceback would keep the model alive.
_thread_errors: weakref.WeakKeyDictionary[threading.Thread, str] = weakref.WeakKeyDictionary()


def process_error() -> BaseException | None:
    """What is ending the process, for an exit hook: None or `SystemExit(0)` if all went well."""
    # In a shell, the last error is only the last one shown, and ended nothing.
    shown = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    error = sys.exception() or _process_error or shown
    if isinstance(error, SystemExit) and error.code:  # as torch's spawn passes an error on
        return error.__context__ or error
    return error


def error_text(error: BaseException) -> str:
    """Its type and message. Of a loader worker's error, they are the original's."""
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    return _QUOTED_FRAME.split(text)[-1].strip() or text


def places_of(error: BaseException) -> list[tuple[str, int, str]]:
    """The file, line and function of each frame, innermost last, and then of a worker's frames."""
    here = traceback.walk_tb(error.__traceback__)
    places = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in here]
    return places + [(file, int(n), name) for file, n, name in _QUOTED_FRAME.findall(str(error))]


def thread_error(thread: threading.Thread) -> str | None:
    """The error that a thread died of. The process then exits as if all were well."""
    return _thread_errors.get(thread)


def watch_threads() -> None:
    """Adds itself to `threading.excepthook`, unless it is the hook already."""
    report = threading.excepthook
    if getattr(report, "__module__", None) == __name__:
        return

    def note_and_report(death: threading.ExceptHookArgs) -> None:
        if death.thread is not None and death.exc_type is not SystemExit:
            _thread_errors[death.thread] = f"{death.exc_type.__name__}: {death.exc_value}"
        report(death)

    threading.excepthook = note_and_report


@cache
def watch_process() -> None:
    """Notes the `SystemExit` that nothing caught, when the interpreter reads its `code`.

    `raise SystemExit(1)` calls no function that could be wrapped, and a parent process would learn
    the status only after the summary, the report and the trackers had been closed.
    """
    atexit.register(_keep_interrupt_status)  # first, so that it runs after autopilot's other hooks
    (attributes,) = gc.get_referents(vars(SystemExit))  # a built-in class refuses `setattr`
    code = attributes["code"]

    def read_code(exit_: SystemExit) -> Any:
        global _process_error
        if sys._getframe().f_back is None:  # no Python code is asking
            _process_error = exit_
        return code.__get__(exit_)

    attributes["code"] = property(read_code, code.__set__, code.__delete__)
    (vars(sys).get("_clear_internal_caches") or sys._clear_type_cache)()
    if sys.version_info < (3, 12):  # its `sys.exit` builds no exception unless one is caught
        Patch(sys, "exit", lambda _: _raise_exit, _NO_STATUS, protects=False).apply()
    else:  # a worker's exit hooks run only after its error has been dropped
        Patch(BaseProcess, "_bootstrap", _noting_worker_error, _NO_STATUS, protects=False).apply()


def _keep_interrupt_status() -> None:
    """After a Ctrl-C, Python dies by SIGINT only if the last source that it ran ended in one.

    An exit hook runs source whenever it imports a module that has a dataclass or a named tuple.
    """
    if type(getattr(sys, "last_value", None)) is KeyboardInterrupt and not hasattr(sys, "ps1"):
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _raise_exit(status: Any = None, /) -> NoReturn:
    raise SystemExit(status)


def _noting_worker_error(bootstrap: Callable[..., Any]) -> Callable[..., Any]:
    def note_and_bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
        def run_and_note(run: Callable[[], None]) -> None:
            global _process_error
            try:
                run()
            except BaseException as error:
                _process_error = error
                assert error.__traceback__ is not None
                error.__traceback__ = error.__traceback__.tb_next  # hides this frame
                raise

        Patch(process, "run", around(run_and_note)).apply()
        return bootstrap(process, *args, **kwargs)

    return note_and_bootstrap
