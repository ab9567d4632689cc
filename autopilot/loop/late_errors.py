"""Saves the weights of a closed run when the script then fails, as on a typo in its last line."""

import atexit
import contextlib
import os
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from autopilot import journal, trackers
from autopilot.config.model import Config
from autopilot.distributed.layout import RankLayout
from autopilot.distributed.ranks import Ranks
from autopilot.loop import crashes, exit_status
from autopilot.loop.checkpoints import Checkpointer, CheckpointFiles, SavedProgress
from autopilot.loop.recorder import Recorder
from autopilot.records import Status
from autopilot.state import run_folder
from autopilot.state.objects import TrainingObjects
from autopilot.state.snapshots import SnapshotManager

_latest: list["LateErrorWatch"] = []  # the runs that no later one has followed


class LateErrorWatch:
    """What is needed to save a run after its end. It keeps none of the user's objects alive."""

    def __init__(self, objects: TrainingObjects, config: Config, recorder: Recorder) -> None:
        self._progress: SavedProgress | None = None  # at `close`, unless a checkpoint has it
        self._model, self._optimizer = weakref.ref(objects.model), weakref.ref(objects.optimizer)
        parts = {"scheduler": objects.scheduler, "scaler": objects.scaler}
        self._parts = {name: _weak(part) for name, part in parts.items() if part is not None}
        self._state = {name: _weak(item) for name, item in objects.state.items()}
        self._config, self._recorder, self._pid = config, recorder, os.getpid()
        _latest[:] = [*(run for run in _latest if not run._recorder.closed), self]
        _watch_exit()

    def run_closed(
        self, checkpointer: Checkpointer, error: BaseException | None, sound: bool
    ) -> None:
        """Only a run that has finished goes on being watched, and only where rank 0 has it all."""
        files = checkpointer.files
        whole = files.layout.one_rank_has_all and files.snapshots.ranks.rank == 0
        if crashes.is_crash(error):  # no other run is to blame for it
            _latest.clear()
        elif sound and whole and not self._recorder.was_stopped:
            with contextlib.suppress(Exception):  # a user's detector whose state cannot be read
                self._progress = checkpointer.unwritten_progress()
        elif self in _latest:
            _latest.remove(self)

    def save(self, error: BaseException) -> None:
        model, run_dir = self._model(), self._recorder.run_dir
        ended = self._recorder.closed and self._recorder.step and self._pid == os.getpid()
        if model is None or not ended or not (run_dir / journal.FILE_NAME).exists():
            return
        run_folder.claim(run_dir, resume=True)
        recorder = Recorder(run_dir, self._config, rank=0, in_trial=False)
        recorder.reopen()
        optimizer = self._optimizer()
        parts = {name: held() for name, held in self._parts.items()}
        state = {name: held() for name, held in self._state.items()}
        whole = all(one is not None for one in (optimizer, *parts.values(), *state.values()))
        objects = TrainingObjects.of(
            model,
            optimizer or torch.optim.SGD(model.parameters()),  # it only names the weights
            parts.get("scheduler"),
            parts.get("scaler"),
            state if whole else None,
        )
        ranks = Ranks(alone=True)
        snapshots = SnapshotManager(objects, ranks, self._config, run_dir, recorder.warn, _nothing)
        layout, keep = RankLayout(objects, ranks), self._config.checkpoint.keep
        files = CheckpointFiles(snapshots, layout, recorder, keep)

        def write_checkpoint() -> None:
            if whole and self._progress:
                files.write(self._progress, last=True)

        crashes.CrashSaver(files, recorder, torn=False).save(error, {}, write_checkpoint)
        status: Status = "failed" if isinstance(error, Exception) else "interrupted"
        recorder.close(status, crashes.in_words(error), self._config.close_seconds)
        with recorder.guarded("`autopilot sync`"):
            trackers.publish_late_end(self._config.tracker, run_dir, self._config.close_seconds)


def _nothing() -> None:
    pass


def _weak(item: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(item)
    except TypeError:  # a class with slots
        return _nothing


@cache
def _watch_exit() -> None:
    """It is registered before the first run's own exit hook, and so runs after all of those."""
    exit_status.watch_process()
    atexit.register(_at_exit)


def _at_exit() -> None:
    error = exit_status.process_error()
    # An exit with a status is the script's own verdict, given after it has done all that it meant.
    if error is not None and crashes.is_crash(error) and not isinstance(error, SystemExit):
        for run in _latest:
            with contextlib.suppress(Exception):  # the script's traceback stays the last word
                run.save(error)
