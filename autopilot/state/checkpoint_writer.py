"""Writing checkpoints, off the training thread where a copy of the state fits the memory budget."""

import shutil
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autopilot._torch.wrappers import reshard
from autopilot.distributed.layout import RankLayout
from autopilot.distributed.ranks import Ranks
from autopilot.state import checkpoint
from autopilot.state.averages import WeightAverages
from autopilot.state.checkpoint import CheckpointContents
from autopilot.state.checkpoint_folder import CheckpointDirectory, Fingerprints
from autopilot.state.host_memory import HostBuffer, bytes_needed, host_copy
from autopilot.state.objects import TrainingObjects
from autopilot.state.serialization import save_file
from autopilot.state.snapshots import CheckpointedTensors, SnapshotStore
from autopilot.state.train_state import TrainState, Tree

_THREAD_NAME = "autopilot-checkpoint"


@dataclass(slots=True)
class _Job:
    """What this rank has yet to write of one checkpoint."""

    draft: Path
    manifest: dict[str, Any]
    files: Tree
    shards: Tree | None
    checksums: Fingerprints  # of the files that the ranks have written so far
    buffer: HostBuffer | None = None  # holds `files` and `shards`, if they have been copied


class CheckpointWriter:
    """Writes one checkpoint at a time. A write that fails is reported, and training goes on."""

    def __init__(
        self,
        objects: TrainingObjects,
        ranks: Ranks,
        layout: RankLayout,
        train_state: TrainState,
        averages: WeightAverages,
        store: SnapshotStore,
        directory: CheckpointDirectory,
        warn: Callable[[str], None],
        on_saved: Callable[[int, Path], None],
    ) -> None:
        self.contents = CheckpointContents(objects, ranks, layout, train_state, averages, warn)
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
        states = ranks.gather((self._train_state.damage(), self._store.is_readable("best")))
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
        checksums: Fingerprints = {}
        if contents.own:
            try:
                checksums = checkpoint.write(draft, ranks, contents.own)
            except OSError:
                shutil.rmtree(draft, ignore_errors=True)
                raise
        files = contents.files if ranks.leads else {}
        if not files and contents.shards is None:
            return
        job = _Job(draft, manifest, files, contents.shards, checksums)
        if not last and self._stage(job):
            self._thread = threading.Thread(target=self._finish, args=[job], name=_THREAD_NAME)
            self._thread.start()
        elif (folder := self._finish(job)) and not last:
            self._store.offer_checkpoint(CheckpointedTensors(folder, files))

    def _stage(self, job: _Job) -> bool:
        """Gives the job a copy in place of the live tensors, if the memory budget has room."""
        memory, live = self._store.memory, job.shards
        if (buffer := memory.take(bytes_needed([job.files, live]))) is None:
            return False
        try:
            files, shards = host_copy([job.files, live], buffer)
            if live is not None:
                from autopilot.state.sharded import sharded_like

                shards = {name: sharded_like(live[name], shard) for name, shard in shards.items()}
        except Exception:  # this rank must still write its part, for which the others wait
            memory.give_back(buffer)
            return False
        job.files, job.shards, job.buffer = files, shards, buffer
        return True

    def _finish(self, job: _Job) -> Path | None:
        """Returns the checkpoint's folder, on the rank that has completed it."""
        try:
            if job.shards is not None:
                from autopilot.state import sharded

                rank, group = self._ranks.rank, self._ranks.background_group
                job.checksums |= sharded.save(job.shards, job.draft, rank, group)
            for name, tree in job.files.items():
                save_file(tree, job.draft / name)
            if job.files:
                folder = self._directory.commit(job.draft, job.manifest, job.checksums)
                self._on_saved(job.manifest["step"], folder)
                return folder
        except Exception as error:
            if job.files:
                shutil.rmtree(job.draft, ignore_errors=True)
            self._report_failure(error)
        finally:
            if job.buffer is not None:
                self._store.memory.give_back(job.buffer)
        return None

    def _report_failure(self, error: Exception) -> None:
        cause = getattr(error, "strerror", None) or str(error).strip().rpartition("\n")[2]
        self._warn(f"a checkpoint could not be written ({cause}); training goes on without it")
