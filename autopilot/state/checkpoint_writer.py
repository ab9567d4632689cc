"""Writing checkpoints, off the training thread where a copy of the state fits the memory budget.

What all ranks have in common goes into `model.pt`, `best.pt` and `training.pt`. DTensors go into
`sharded/`. What differs between ranks goes into `rank-N.pt`: pipeline stages and experts have
weights of their own, and ZeRO divides the optimizer's state.
"""

import shutil
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autopilot._torch import private, rng
from autopilot._torch.tensors import is_wrapper_subclass, size_of, tensors_in
from autopilot._torch.wrappers import reshard
from autopilot.distributed.layout import RankLayout
from autopilot.state.checkpoint_folder import (
    BEST,
    MODEL,
    TRAINING,
    CheckpointDirectory,
    rank_file,
)
from autopilot.state.checkpoint_loader import describe_layout
from autopilot.state.host_memory import HostBuffer, bytes_needed, host_copy
from autopilot.state.serialization import Fingerprints, fingerprint, pack, save_file
from autopilot.state.snapshot_plan import expected_sizes
from autopilot.state.snapshot_store import CheckpointedTensors
from autopilot.state.snapshots import SnapshotManager
from autopilot.state.train_state import Tree, follows_data, read_state

_THREAD_NAME = "autopilot-checkpoint"
# Snapshots up to this size are stored too, so that a resumed run rolls back the same way.
_SNAPSHOT_BYTES = 64 << 20
# A sharded model's best weights are gathered into one file up to this size, and else stay sharded.
_GATHERED_BYTES = 256 << 20


@dataclass(slots=True)
class _Contents:
    """One checkpoint as this rank sees it. It refers to the live tensors until it is staged."""

    manifest: dict[str, Any]
    files: Tree  # by file name, for rank 0 to write
    own: Tree = field(default_factory=dict)  # for this rank's own file, if the ranks differ
    shards: Tree | None = None  # the tensors that torch.distributed.checkpoint writes
    checksums: Fingerprints = field(default_factory=dict)  # of the files written so far
    buffer: HostBuffer | None = None  # holds `files` and `shards`, once they are staged


class CheckpointWriter:
    """Writes one checkpoint at a time. A write that fails is reported, and training goes on."""

    def __init__(
        self,
        snapshots: SnapshotManager,
        layout: RankLayout,
        directory: CheckpointDirectory,
        on_saved: Callable[[int, Path], None],
    ) -> None:
        self._objects, self._ranks, self._layout = snapshots.objects, snapshots.ranks, layout
        self._train_state, self._averages = snapshots.train_state, snapshots.averages
        self._store, self._warn = snapshots.store, snapshots.warn
        self._directory, self._on_saved = directory, on_saved
        self.resumed_bucket_order: list[int] = []  # stands until DDP has learned one from a pass
        self._thread: threading.Thread | None = None
        if self._objects.sharded:
            self._ranks.open_background_group()

    def write(self, manifest: dict[str, Any], loop: dict[str, Any], last: bool) -> None:
        """Every rank calls it between the same two updates. The `last` is on disk on return.

        `loop` has this rank's place in the data, and its validation metrics that are waiting.
        """
        self.wait()
        ranks = self._ranks
        reshard(self._objects.model)
        states = ranks.gather((self._train_state.damage(), self._store.is_readable("best")))
        if any(damage for damage, _ in states):
            self._warn("a checkpoint was left out because the state is not finite")
            return
        try:
            self._start(self._collect(manifest, loop, all(best for _, best in states)), last)
        except Exception as error:
            self._report_failure(error)
        if last:  # the first rank to exit has the others killed
            ranks.gather(None)

    def wait(self, seconds: float | None = None) -> None:
        """Waits for the write in the background, if there is one."""
        if self._thread is not None:
            self._thread.join(seconds)

    # What goes into a checkpoint.

    def expected_bytes(self) -> int:
        """About how much this rank writes for one."""
        sizes = expected_sizes(self._objects, self._train_state.view())
        state, weights = sum(sizes.values()), size_of(tensors_in(self._train_state.state_dict()))
        snapshots = state * len(self._store.steps)
        copies = 3 if "best" in self._store else 1  # `best.pt` is also beside the checkpoints
        stored_snapshots = snapshots if snapshots <= _SNAPSHOT_BYTES else 0
        return copies * weights + state - sizes["weights"] + stored_snapshots

    def _collect(self, manifest: dict[str, Any], loop: Tree, with_best: bool) -> _Contents:
        objects, ranks = self._objects, self._ranks
        own_weights = self._layout.weights_differ() or self._has_quantized_shards()
        own_optimizer = own_weights or self._layout.optimizers_differ()
        sharded = objects.sharded and not own_weights
        layout = describe_layout(objects)
        if own_weights:
            layout = layout | {"ranks": ranks.gather(layout)}
        training = self._training(loop, own_optimizer)
        contents = _Contents(manifest, {TRAINING: training})
        self._add_objects_and_averages(contents, own_weights)
        weights, best = self._train_state.state_dict(), self._store.get("best") if with_best else {}
        if sharded:
            self._add_shards(contents, weights, best)
        else:
            holder = contents.own if own_optimizer else training
            holder["optimizer"] = objects.backend.state_dict()
            if own_weights:
                contents.own |= {"weights": weights} | ({"best": best} if best else {})
            else:
                contents.files[MODEL] = weights
                contents.files |= {BEST: self._train_state.state_dict(best)} if best else {}
        contents.manifest = manifest | {
            "layout": layout,
            "sharded": sharded,
            "world_size": ranks.size,
            "rank_files": sorted(contents.own),
        }
        return contents

    def _training(self, loop: Tree, own_optimizer: bool) -> Tree:
        """Everything but the weights and the optimizer, with each rank's generators and data."""
        objects, ranks, store = self._objects, self._ranks, self._store
        learned_order = private.bucket_order(objects.ddp) if objects.ddp else []
        common: Tree = {
            "scheduler": objects.scheduler.state_dict() if objects.scheduler else None,
            "scaler": objects.scaler.state_dict() if objects.scaler else None,
            "objects": {},
            "snapshots": {},
            "bucket_order": learned_order or self.resumed_bucket_order,
        }
        with rng.preserved(objects.devices):  # torchdata's loader can draw a seed when it is asked
            own = {**loop, "objects": self._state_objects(of_data=True)}
        replicated = objects.ddp and objects.ddp.broadcast_buffers and not own_optimizer
        if ranks.size == 1 or ranks.is_alone or replicated:
            common["snapshots"] = store.small(_SNAPSHOT_BYTES)
        else:
            own["buffers"] = self._train_state.buffers.settled()
            snapshots = store.small(_SNAPSHOT_BYTES // ranks.size)
            if len(set(ranks.gather(frozenset(snapshots)))) == 1:
                own["snapshots"] = snapshots
        return common | {"ranks": ranks.gather_to_rank0(host_copy(own) if ranks.size > 1 else own)}

    def _add_objects_and_averages(self, contents: _Contents, own_weights: bool) -> None:
        states = self._state_objects(of_data=False)
        averages = self._averages.resumed | self._averages.view().get("averages", {})
        parts = {"objects": states, "averages": averages}
        if self._objects.sharded or own_weights:
            contents.own |= {
                k: part for k, part in parts.items() if any(self._ranks.gather(bool(part)))
            }
            return
        contents.files[TRAINING] |= parts
        if differing := self._layout.differing(states):
            contents.own["objects"] = {n: one for n, one in states.items() if n in differing}

    def _add_shards(self, contents: _Contents, weights: Tree, best: Tree) -> None:
        from autopilot.state import sharded

        best = self._train_state.state_dict(best) if best else {}
        whole_bytes = sum(t.numel() * t.element_size() for t in tensors_in(weights))
        if best and whole_bytes <= _GATHERED_BYTES:
            # Every rank takes part in each gather, and only rank 0 keeps the result.
            whole = ((name, sharded.full_tensor(weights[name], t)) for name, t in best.items())
            contents.files[BEST] = {name: t for name, t in whole if self._ranks.rank == 0}
            best = {}
        contents.shards = sharded.tensors_to_save(self._objects, weights, best)
        contents.files[TRAINING]["optimizer"] = sharded.plain_optimizer_state(self._objects)

    def _state_objects(self, of_data: bool) -> dict[str, Any]:
        states = {}
        for name, item in self._objects.state.items():
            if follows_data(item) == of_data:
                try:
                    state = read_state(item)
                    pack(state)
                    states[name] = state
                except Exception as error:  # one rank that raised would leave the others waiting
                    self._warn(f"state['{name}'] is left out of checkpoints: {error}")
        return states

    def _has_quantized_shards(self) -> bool:
        """Whether the optimizer has quantized shards, which DCP would load back as floats."""
        if not self._objects.sharded:
            return False
        state = tensors_in(list(self._objects.backend.optimizer_state.values()))
        return any(self._ranks.gather(any(map(is_wrapper_subclass, state))))

    # How it gets onto the disk.

    def _start(self, contents: _Contents, last: bool) -> None:
        ranks, step = self._ranks, contents.manifest["step"]
        draft = ranks.run_on_rank0(lambda: self._directory.draft(step, ranks.is_alone))
        if draft is None:  # another rank that is on its own is writing this step
            return
        if contents.own:
            contents.checksums, contents.own = self._write_rank_files(contents.own, draft), {}
        if not ranks.leads:
            contents.files = {}
        if not contents.files and contents.shards is None:
            return
        if not last and self._stage(contents):
            self._thread = threading.Thread(
                target=self._finish, args=[contents, draft], name=_THREAD_NAME
            )
            self._thread.start()
        elif (folder := self._finish(contents, draft)) and not last:
            self._store.offer_checkpoint(CheckpointedTensors(folder, contents.files))

    def _write_rank_files(self, own: Tree, draft: Path) -> Fingerprints:
        """Every rank writes its file, and gets the checksums of all. If one fails, all raise."""
        name, problem, mine = rank_file(self._ranks.rank), None, {}
        try:
            save_file(own, draft / name)
            mine = fingerprint(draft / name)
        except Exception as error:
            problem = f"rank {self._ranks.rank}: {getattr(error, 'strerror', None) or error}"
        written = self._ranks.gather((name, mine, problem))
        if problems := [problem for _, _, problem in written if problem]:
            shutil.rmtree(draft, ignore_errors=True)
            raise OSError(problems[0])
        return {name: checksum for name, checksum, _ in written}

    def _stage(self, contents: _Contents) -> bool:
        """Puts a copy in place of the live tensors, if the memory budget has room."""
        memory, live = self._store.memory, contents.shards
        if (buffer := memory.take(bytes_needed([contents.files, live]))) is None:
            return False
        try:
            files, shards = host_copy([contents.files, live], buffer)
            if live is not None:
                from autopilot.state.sharded import sharded_like

                shards = {name: sharded_like(live[name], shard) for name, shard in shards.items()}
        except Exception:  # this rank must still write its part, for which the others wait
            memory.give_back(buffer)
            return False
        contents.files, contents.shards, contents.buffer = files, shards, buffer
        return True

    def _finish(self, contents: _Contents, draft: Path) -> Path | None:
        """Returns the checkpoint's folder, on the rank that has completed it."""
        try:
            if contents.shards is not None:
                from autopilot.state import sharded

                rank, group = self._ranks.rank, self._ranks.background_group
                contents.checksums |= sharded.save(contents.shards, draft, rank, group)
            for name, tree in contents.files.items():
                save_file(tree, draft / name)
            if contents.files:
                folder = self._directory.commit(draft, contents.manifest, contents.checksums)
                self._on_saved(contents.manifest["step"], folder)
                return folder
        except Exception as error:
            if contents.files:
                shutil.rmtree(draft, ignore_errors=True)
            self._report_failure(error)
        finally:
            if contents.buffer is not None:
                self._store.memory.give_back(contents.buffer)
        return None

    def _report_failure(self, error: Exception) -> None:
        cause = getattr(error, "strerror", None) or str(error).strip().rpartition("\n")[2]
        self._warn(f"a checkpoint could not be written ({cause}); training goes on without it")
