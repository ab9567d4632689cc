"""What each process under `autopilot run` has: the command's options, and its notices.

It is imported before the script runs, so it loads nothing of weight.
"""

import atexit
import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from autopilot.attempts import Job

_VARIABLE = "AUTOPILOT_RUN"
_PREFIX_VARIABLE = "AUTOPILOT_RUN_PREFIX"  # sitecustomize.py acts only in this Python environment
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class LaunchSettings(NamedTuple):
    """What the command was given. Paths are absolute, since the script may change directory."""

    config: str | None
    run_dir: str | None
    marker: str  # a file that any process creates once it has found training
    parent_pid: int  # of the script's first process, which tells it from the ones that it starts
    supervised: bool = False  # that parent is the command, which is to restart the script

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(self._asdict()), _PREFIX_VARIABLE: sys.prefix}


class Notices:
    """Prints each line once, on rank 0, and at exit says so if no process found any training."""

    def __init__(self, settings: LaunchSettings) -> None:
        self._marker = Path(settings.marker)
        self._first_pid = os.getpid() if os.getppid() == settings.parent_pid else None
        self._said: set[str] = set()
        self._found = False
        self._run_dir = settings.run_dir
        self._unprotected: dict[str, float] = {}  # each such line, and when it was first said
        self._record: Callable[[str | None, dict[str, float]], None] | None = None
        self.has_run = False  # some training in this process has had a pilot

    def say(self, line: str) -> None:
        from autopilot.redact import redact
        from autopilot.views.stderr_writer import StderrWriter

        self.found_training()
        if line not in self._said and rank() == 0:
            self._said.add(line)
            StderrWriter().say(redact(line), tone="warn")

    def unprotected(self, what: str, cause: Exception | str) -> None:
        from autopilot.integrations.script.unprotected import record_unprotected_run
        from autopilot.redact import redact

        self.say(line := f"{what} runs unprotected: {_in_words(cause)}")
        if rank() == 0:
            self._unprotected.setdefault(redact(line), time.time())
            self._record = record_unprotected_run  # it cannot be imported at exit

    @contextlib.contextmanager
    def guarded(self, what: str) -> Iterator[None]:
        """Turns an error in the block into a line, so that the script goes on."""
        try:
            yield
        except Exception as error:
            self.say(f"{what} failed ({_in_words(error)}); the script goes on")

    def found_training(self) -> None:
        """Tells the script's first process, which may only be the one that starts the ranks."""
        if os.getpid() == self._first_pid:
            self._found = True
            return
        with contextlib.suppress(OSError):
            self._marker.touch()

    def at_exit(self) -> None:
        if self._record is not None and not self.has_run:
            with contextlib.suppress(Exception):  # all that it would hold has been said
                self._record(self._run_dir, self._unprotected)
        if os.getpid() != self._first_pid:
            return
        if not (self._found or self._marker.exists() or hasattr(sys, "last_value")):
            self.say("nothing was protected, since no torch.optim.Optimizer made an update")
        with contextlib.suppress(OSError):
            self._marker.unlink()


@cache
def settings() -> LaunchSettings:
    return LaunchSettings(**json.loads(os.environ[_VARIABLE]))


@cache
def notices() -> Notices:
    return Notices(settings())


def join_job(job: Job) -> None:
    """In the script's first process: ties it to its supervisor, and notes its last error."""
    if os.getppid() == settings().parent_pid:
        atexit.register(_note_error, job, os.getpid())
        if settings().supervised:
            _prctl(_PR_SET_PDEATHSIG, getattr(signal, "SIGKILL", 0))


def adopt_orphans() -> None:
    """Makes this process the parent of whatever a dead child leaves running."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _note_error(job: Job, pid: int) -> None:
    from autopilot.loop.exit_status import error_text, places_of, process_error
    from autopilot.redact import redact, remember_secrets

    if (error := process_error()) is not None and os.getpid() == pid:
        remember_secrets((), os.environ)
        words, line = redact(error_text(error)), places_of(error)[-1:]
        job.add("error", error=words, line=line, meant=not isinstance(error, Exception))


def rank() -> int:
    """This process's rank, and 0 outside a distributed job. It does not import torch."""
    dist = sys.modules.get("torch.distributed")
    return dist.get_rank() if dist and dist.is_available() and dist.is_initialized() else 0


def _in_words(cause: Exception | str) -> str:
    from autopilot.errors import AutopilotError

    named = "" if isinstance(cause, str | AutopilotError) else f"{type(cause).__name__}: "
    return named + str(cause).partition("\n")[0]
