"""Starts the real command in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

from autopilot import journal
from autopilot.journal.io import LOCK_FILE
from autopilot.records import Decision, End, Observation, Start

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
