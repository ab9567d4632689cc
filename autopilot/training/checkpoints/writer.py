"""Writing checkpoints, off the training thread where a copy of the state fits in host memory."""

import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autopilot.torch_utils.tree import size_of, tensors_in
from autopilot.torch_utils.unwrap import reshard
from autopilot.training.checkpoints import rank_files
from autopilot.training.checkpoints.contents import CheckpointContents
from autopilot.training.checkpoints.directory import CheckpointDirectory
from autopilot.training.distributed.layout import RankLayout
from autopilot.training.distributed.ranks import Ranks
from autopilot.training.host_copy import host_copy
from autopilot.training.objects import TrainingObjects
from autopilot.training.serialization import save_file
from autopilot.training.snapshot_store import SnapshotStore
from autopilot.training.train_state import TrainState

_ALWAYS_COPIED_BYTES = 1 << 28


class CheckpointWriter:
    """Writes one checkpoint at a time. A write that fails is reported, and training goes on."""

    def __init__(
        self,
        objects: TrainingObjects,
        ranks: Ranks,
        layout: RankLayout,
        train_state: TrainState,
        store: SnapshotStore,
        directory: CheckpointDirectory,
        warn: Callable[[str], None],
        on_saved: Callable[[int, Path], None],
    ) -> None:
        self.contents = CheckpointContents(objects, ranks, layout, train_state, warn)
        self._objects = objects
        self._ranks = ranks
        self._train_state = train_state
        self._store = store
        self._directory = directory
        self._warn = warn
        self._on_saved = on_saved
        self._thread: threading.Thread | None = None
        if objects.sharded:
            ranks.open_background_group()

    def write(self, manifest: dict[str, Any], loop: dict[str, Any], last: bool) -> None:
        """Every rank calls it between the same two updates. The `last` is on disk on return."""
        self.wait()
        ranks = self._ranks
        reshard(self._objects.model)
        states = ranks.gather((self._train_state.damage(), "best" in self._store))
        if any(damage for damage, _ in states):
            self._warn("a checkpoint was left out because the state is not finite")
            return
        try:
            self._start(manifest, loop, all(best for _, best in states), last)
        except Exception as error:
            self._report_failure(error)
        if last:  # the first rank to exit has the others killed
            ranks.gather(None)

    def wait(self, seconds: float | None = None) -> None:
        """Waits for the write in the background, if there is one."""
        if self._thread is not None:
            self._thread.join(seconds)

    def _start(
        self, manifest: dict[str, Any], loop: dict[str, Any], with_best: bool, last: bool
    ) -> None:
        ranks = self._ranks
        contents = self.contents.collect(self._store, loop, with_best)
        manifest = manifest | contents.manifest
        draft = ranks.run_on_rank0(lambda: self._directory.draft(manifest["step"], ranks.is_alone))
        if draft is None:  # another rank that is on its own is writing this step
            return
        if contents.own:
            try:
                rank_files.write(draft, ranks, contents.own)
            except OSError:
                shutil.rmtree(draft, ignore_errors=True)
                raise
        await_shards = None
        if contents.shards is not None:
            from autopilot.training.checkpoints.sharded import start_saving

            group = ranks.background_group
            await_shards = start_saving(self._objects, contents.shards, draft, group, not last)
        files = contents.files if ranks.leads else {}
        # A state that is too large to copy within the budget is written from where it is.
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
                self._on_saved(manifest["step"], self._directory.commit(draft, manifest))
        except Exception as error:
            if files:
                shutil.rmtree(draft, ignore_errors=True)
            self._report_failure(error)

    def _report_failure(self, error: Exception) -> None:
        cause = getattr(error, "strerror", None) or str(error).strip().rpartition("\n")[2]
        self._warn(f"a checkpoint could not be written ({cause}); training goes on without it")
