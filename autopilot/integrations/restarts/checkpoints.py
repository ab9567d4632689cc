"""A trainer's checkpoints in a job that is restarted: which to go on from, and when to add one."""

import contextlib
import itertools
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from autopilot._torch.wrappers import optimizer_chain
from autopilot.attempts import Job
from autopilot.config.model import Checkpoints
from autopilot.loop.guarded import guards_of

Guard = Callable[[str], contextlib.AbstractContextManager[Any]]  # turns an error into a warning

FOLDER = "restart-checkpoints"
_KEEP = 2  # the newest may be half written
_TIME_SHARE = 0.05  # the most that saving may take

_fits = itertools.count()  # a script makes the same calls in the same order each time


class FitCheckpoints:
    """The checkpoints of one call to `fit` or `train`, through all attempts.

    Only those that this job has written count, since a script's folder may hold another job's.
    """

    def __init__(self, job: Job, settings: Checkpoints, guarded: Guard) -> None:
        self._guarded = guarded
        self._job, self._settings, self._fit = job, settings, next(_fits)
        self._due: float = math.inf
        self._began, self._first_step = 0.0, 0
        self._interval = 1.0  # steps; the first checkpoint shows what one costs
        if _leads_machine():
            restart = os.environ.get("TORCHELASTIC_RESTART_COUNT")
            job.add("fit", fit=self._fit, restart=restart)

    def newest(self, is_whole: Callable[[Path], bool]) -> Path | None:
        """The last checkpoint of this fit that was written to its end, and not replaced since."""
        ours = (event for event in self._job.events("fit") if event["fit"] == self._fit)
        fits = [(event["attempt"], event["restart"]) for event in ours]
        if len(set(fits)) < len(fits):  # several processes train, and cannot be told apart
            return None
        replaced = set()
        for saved in reversed(self._job.events("checkpoint")):
            path = Path(saved["path"])
            if path not in replaced and _written_at(saved["last_file"]) != saved["before"]:
                replaced.add(path)
                if saved["fit"] == self._fit and is_whole(path):
                    return path
        return None

    def begin(self, step: int) -> None:
        """Training starts, or goes on, at `step`."""
        self._began, self._first_step = time.monotonic(), step
        self._postpone(step)

    def is_due(self, step: int) -> bool:
        return step >= self._due

    @contextlib.contextmanager
    def saving(
        self, step: int, path: Path, last_file: Path, agree: Callable[[Any], Any]
    ) -> Iterator[None]:
        """Surrounds each save, the script's too. `agree` gives every rank the value of rank 0."""
        if _leads_machine():  # before the save, which may delete the older ones
            fields = {"path": str(path.absolute()), "last_file": str(last_file.absolute())}
            self._job.add("checkpoint", fit=self._fit, before=_written_at(last_file), **fields)
        agree(None)  # so that each machine has looked at the file before it is written
        began = time.monotonic()
        try:
            yield
        except Exception:  # a full disk may stop one rank alone, and the others go on to agree
            self._plan_next(step, began, agree)
            raise
        self._plan_next(step, began, agree)

    @contextlib.contextmanager
    def adding(self, optimizer: Any, fallback: str, prunes: bool) -> Iterator[Path]:
        """The folder for a checkpoint that the script did not ask for. A failure is only told."""
        guards = guards_of(optimizer_chain(optimizer)[-1])
        folder = (guards[0].recorder.run_dir if guards else Path(fallback)) / FOLDER
        with self._guarded("a checkpoint for restarts"):
            yield folder
            by_age = sorted(folder.glob("*"), key=_written_at) if prunes else []
            for old in by_age[:-_KEEP]:
                shutil.rmtree(old) if old.is_dir() else old.unlink()

    def _plan_next(self, step: int, began: float, agree: Callable[[Any], Any]) -> None:
        self._interval = agree(self._affordable_steps(step, time.monotonic() - began))
        self._postpone(step)

    def _postpone(self, step: int) -> None:
        if every := self._settings.every_steps:
            self._due = (step // every + 1) * every
        elif self._settings.every_minutes:
            self._due = step + self._interval

    def _affordable_steps(self, step: int, cost: float) -> float:
        """By Young's rule, with the time that this attempt has lasted as the time to a failure."""
        lasted = time.monotonic() - self._began
        seconds = max(math.sqrt(2 * cost * lasted), cost / _TIME_SHARE)
        seconds = min(seconds, 60 * (self._settings.every_minutes or math.inf))
        steps = step - self._first_step
        return max(1.0, seconds * steps / max(lasted - cost, 1e-9))


def _written_at(path: str | Path) -> int:
    try:
        return Path(path).stat().st_mtime_ns
    except OSError:
        return 0


def _leads_machine() -> bool:
    return os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0"
