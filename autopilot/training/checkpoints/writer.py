"""Writes checkpoints off the training thread."""

import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autopilot.training.checkpoints.contents import Contents
from autopilot.training.checkpoints.directory import BEST, MODEL, TRAINING, CheckpointDirectory
from autopilot.training.distributed.ranks import Ranks
from autopilot.training.objects import TrainingObjects, reshard, size_of
from autopilot.training.serialization import save_file
from autopilot.training.snapshot_store import SnapshotStore
from autopilot.training.train_state import TrainState
from autopilot.training.trees import host_copy, tensors_in

_ALWAYS_COPIED_BYTES = 1 << 28


class CheckpointWriter:
    """One write at a time. A write that fails is reported, and costs nothing but itself."""

    def __init__(
        self,
        objects: TrainingObjects,
        ranks: Ranks,
        learned: TrainState,
        store: SnapshotStore,
        directory: CheckpointDirectory,
        warn: Callable[[str], None],
        saved: Callable[[int, Path], None],
    ) -> None:
        self.contents = Contents(objects, ranks, learned, warn)
        self._objects = objects
        self._ranks = ranks
        self._learned = learned
        self._store = store
        self._directory = directory
        self._warn = warn
        self._saved = saved
        self._thread: threading.Thread | None = None
        if objects.sharded:
            ranks.open_background_group()

    def write(self, manifest: dict[str, Any], loop: dict[str, Any], last: bool) -> None:
        """Every rank calls it at the same clean point. The `last` is on disk when they return."""
        self.wait()
        ranks = self._ranks
        reshard(self._objects.model)
        states = ranks.gather((self._learned.damage(), "best" in self._store))
        if any(damage for damage, _ in states):
            self._warn("a checkpoint was left out because the state is not finite")
            return
        try:
            self._start(manifest, loop, all(best for _, best in states), last)
        except Exception as error:
            self._failed(error)
        if last:  # the first rank to exit has the others killed
            ranks.gather(None)

    def wait(self, seconds: float | None = None) -> None:
        if self._thread is not None:
            self._thread.join(seconds)

    def _start(
        self, manifest: dict[str, Any], loop: dict[str, Any], with_best: bool, last: bool
    ) -> None:
        contents, objects, ranks = self.contents, self._objects, self._ranks
        manifest = manifest | {
            "layout": contents.layout(),
            "sharded": objects.sharded,
            "world_size": ranks.size,
        }
        weights = contents.state_dict({"buffers": self._learned.buffers.settled()})
        files = {TRAINING: contents.training(self._store, loop)}
        if with_best:
            files[BEST] = contents.best(self._store)
        draft = ranks.run_on_rank0(lambda: self._directory.draft(manifest["step"], ranks.is_alone))
        if draft is None:  # another rank that is on its own is writing this step
            return
        await_shards = None
        if objects.sharded:
            from autopilot.training.checkpoints.sharded import start_saving

            await_shards = start_saving(objects, weights, draft, ranks.background_group, not last)
        else:
            files[MODEL] = weights
        if not ranks.leads:
            files = {}
        # Too large to copy within the budget, it is written from where it is.
        if last or size_of(tensors_in(files)) > max(self._store.budget, _ALWAYS_COPIED_BYTES):
            self._finish(draft, files, manifest, await_shards)
            return
        job = (draft, host_copy(files), manifest, await_shards)
        self._thread = threading.Thread(target=self._finish, args=job, name="autopilot-checkpoint")
        self._thread.start()

    def _finish(
        self,
        draft: Path,
        files: dict[str, Any],
        manifest: dict[str, Any],
        await_shards: Callable[[], object] | None,
    ) -> None:
        try:
            if await_shards is not None:
                await_shards()
            for name, tree in files.items():
                save_file(tree, draft / name)
            if files:
                self._saved(manifest["step"], self._directory.commit(draft, manifest))
        except Exception as error:
            if files:
                shutil.rmtree(draft, ignore_errors=True)
            self._failed(error)

    def _failed(self, error: Exception) -> None:
        cause = getattr(error, "strerror", None) or str(error).strip().rpartition("\n")[2]
        self._warn(f"a checkpoint could not be written ({cause}); training goes on without it")
