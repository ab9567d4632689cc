"""Starts the real command in a process of its own, or a script in a fork that has torch."""

import ctypes
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from autopilot import journal
from autopilot.integrations.script import hooks
from autopilot.integrations.script.process import LaunchSettings
from autopilot.journal.io import LOCK_FILE
from autopilot.records import Decision, End, Observation, Start
from tests.survival import launch

ROOT = Path(__file__).parents[3]
RUN = ("-m", "autopilot", "run")


def python(*arguments, cwd=None, path=(), stdin=""):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*path, ROOT]))}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment,
        input=stdin,
        capture_output=True,
        text=True,
        timeout=600,
    )


def forked_python(code, *arguments, protected=False):
    """As `python -c CODE`, or if `protected` as `autopilot run`, without the seconds of imports.

    Python itself prints an uncaught error and shuts down, so the exit hooks run as they really do.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        status = launch.run(_interpret, code, arguments, dict(os.environ), folder, protected)
        printed = [(folder / stream).read_text() for stream in "12"]
    return subprocess.CompletedProcess(arguments, status, *printed)


def _interpret(code, arguments, environment, folder, protected):
    for stream in (1, 2):
        os.dup2(os.open(folder / str(stream), os.O_WRONLY | os.O_CREAT), stream)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["-c", *arguments]
    sys.path.insert(0, "")
    multiprocessing.process._parent_process = None  # it is a script, and no worker
    if protected:
        settings = LaunchSettings(None, None, str(folder / "marker"), os.getppid())
        os.environ.update(settings.as_environment())
        hooks.install()
    ctypes.pythonapi.Py_Exit(-ctypes.pythonapi.PyRun_SimpleString(code.encode()))


class Journal:
    """The records of one run folder, by kind."""

    def __init__(self, folder):
        self.folder = folder
        records = list(journal.read(folder))
        self.start = next(r for r in records if isinstance(r, Start))
        self.end = next(r for r in records if isinstance(r, End))
        self.decisions = [r for r in records if isinstance(r, Decision)]
        seen = [r for r in records if isinstance(r, Observation)]
        self.steps = [r.metrics for r in seen if r.kind == "step"]
        self.validations = [(r.step, r.metrics) for r in seen if r.kind == "eval"]


def journals(folder):
    """Every run under a folder, in the order in which they started."""
    found = [Journal(lock.parent) for lock in Path(folder).rglob(LOCK_FILE)]
    return sorted(found, key=lambda run: run.start.time)
