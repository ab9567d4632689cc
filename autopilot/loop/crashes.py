"""What a run saves and records when an error ends it: `last.pt`, a checkpoint, and the place."""

import contextlib
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from autopilot._torch.tensors import size_of, tensors_in
from autopilot.errors import TrainingStopped
from autopilot.loop.checkpoints import CheckpointFiles
from autopilot.loop.exit_status import error_text, places_of
from autopilot.loop.hangs import users_place
from autopilot.loop.recorder import Recorder
from autopilot.redact import redact
from autopilot.state.weights_files import LAST

# For the other ranks to fail too, as they do of a bug that all have. It is longer than the time
# between two polls of rank 0's monitor, which so learns of an error before the launcher kills it.
_TOGETHER_SECONDS = 3.0
_LOST_PEER = re.compile(r"gloo|nccl", re.IGNORECASE)
_MAX_ERROR = 1000  # characters


def is_crash(error: BaseException | None) -> bool:
    """Whether an error has cut training short, unlike a stop, a pruned trial or `exit(0)`."""
    if isinstance(error, SystemExit):
        return bool(error.code)
    meant = isinstance(error, TrainingStopped | GeneratorExit | None)
    return not meant and type(error).__name__ != "TrialPruned"


def lost_a_rank(error: BaseException | None) -> bool:
    """Whether it is a collective's error. gloo raises a plain `RuntimeError` that names it."""
    return isinstance(error, dist.DistError) or (
        type(error) is RuntimeError and _LOST_PEER.search(str(error)) is not None
    )


def in_words(error: BaseException) -> str:
    lead = "another rank is gone, or does not answer: " if lost_a_rank(error) else ""
    notes = redact("".join(f"; {note}" for note in getattr(error, "__notes__", ())))[:_MAX_ERROR]
    return redact(lead + error_text(error))[:_MAX_ERROR] + notes


class CrashSaver:
    """Saves what is left of a run, within the disk budget. No rank needs another to answer."""

    def __init__(self, files: CheckpointFiles, recorder: Recorder, torn: bool) -> None:
        """`torn` says that the error struck inside the optimizer, which may have done a part."""
        self._files, self._recorder, self._torn = files, recorder, torn
        self._snapshots, self._ranks = files.snapshots, files.snapshots.ranks
        self._room = self._snapshots.store.limits[1]
        with contextlib.suppress(OSError):
            if (disk := shutil.disk_usage(recorder.run_dir)).total:
                self._room = min(self._room, disk.free)
        self._path: Path | None = None
        self._snapshot_step: int | None = None

    def save(
        self, error: BaseException, batch: dict[str, Any], write_checkpoint: Callable[[], None]
    ) -> None:
        """Writes the weights, then a checkpoint, and records the crash."""
        ranks = self._ranks
        crash = {"error": in_words(error), "line": users_place(reversed(places_of(error))), **batch}
        if ranks.size > 1:
            crash["rank"] = ranks.rank
        # Of several that fail, the first has the cause, and may be the only one to get this far.
        first = ranks.is_first_to_fail()
        sharded, split = self._files.weights.sharded, self._files.layout.splits_model
        if not sharded and (first or split or ranks.rank == 0):
            with ranks.alone():
                self._save_weights()
        if first:
            ranks.publish_crash(crash | self._saved())
        together = not lost_a_rank(error) and ranks.fail_together(
            self._recorder.step, _TOGETHER_SECONDS
        )
        with contextlib.nullcontext() if together else ranks.alone():
            if sharded:
                self._save_weights()
            # Rank 0 has the journal, which a checkpoint must not be ahead of.
            if together or ranks.rank == 0 or (first and not lost_a_rank(error)):
                with self._recorder.guarded("the last checkpoint"):
                    self._save_checkpoint(write_checkpoint)
        if ranks.size > 1 and not first:
            crash = ranks.peer_crash() or crash
        self._recorder.note_crash(crash | self._saved())

    def save_weights_alone(self) -> None:
        """For a run that hangs, which another thread ends."""
        with self._ranks.alone():
            self._save_weights()
        if self._path is not None:
            self._recorder.note_crash(self._saved())

    def _saved(self) -> dict[str, Any]:
        if self._path is None:
            return {}
        return {"weights_file": str(self._path), "snapshot_step": self._snapshot_step}

    def _save_weights(self) -> None:
        """Writes the present weights if the state is sound, and else the newest snapshot's."""
        ranks, state, store = self._ranks, self._snapshots.train_state, self._snapshots.store
        with self._recorder.guarded("saving the last weights"):
            if not self._fits(size_of(tensors_in(state.state_dict())), "the last weights"):
                return
            if all(ranks.gather(not self._torn and not state.damage())):
                try:
                    self._path = self._files.weights.save(LAST, together=True)
                    return
                except RuntimeError:  # after a CUDA error, only the host's copies can be read
                    if not store.steps:
                        raise
            for step in reversed(ranks.run_on_rank0(lambda: store.steps)):
                if all(ranks.gather(store.is_readable(step) and not state.damage(store.get(step)))):
                    self._path = self._files.weights.save(LAST, True, store.get(step))
                    self._snapshot_step = step
                    return
            self._recorder.warn("neither the state nor a snapshot is sound, so none is saved")

    def _save_checkpoint(self, write: Callable[[], None]) -> None:
        sound = not self._torn and self._snapshot_step is None
        if all(self._ranks.gather(sound)) and self._fits(self._files.size(), "a last checkpoint"):
            write()

    def _fits(self, size: int, what: str) -> bool:
        if not all(self._ranks.gather(size <= self._room)):
            self._recorder.warn(f"the disk, or snapshots.disk_mb, has no room for {what}")
            return False
        self._room -= size
        return True
