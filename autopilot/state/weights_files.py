"""The files of weights in a run's folder, such as `best.pt` and `last.pt`."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autopilot._torch.wrappers import reshard
from autopilot.backends import deepspeed_engines
from autopilot.distributed.layout import RankLayout
from autopilot.errors import AutopilotError
from autopilot.state.checkpoint_folder import BEST
from autopilot.state.serialization import load_file, place_for_weights, save_file
from autopilot.state.snapshots import SnapshotManager
from autopilot.state.train_state import Tree

LAST = "last.pt"
LAST_PROTECTED = "last-protected.pt"

BestValidation = tuple[int, float]  # its step and value


class WeightsFiles:
    """Writes the present weights, or a snapshot's, in the form that suits the ranks' layout.

    `last.pt` stands for `last-rank-N.pt` where each rank has weights of its own, and for the
    folder `last-sharded` where they are sharded. Weight averages go into `last-average.pt`,
    `last-average-2.pt` and so on.
    """

    def __init__(
        self,
        snapshots: SnapshotManager,
        layout: RankLayout,
        run_dir: Path,
        keep: int,
        wait_for_checkpoint: Callable[[], None],
    ) -> None:
        """`keep` is how many of a trainer's checkpoints can find their best weights again."""
        self._snapshots, self._store, self._layout = snapshots, snapshots.store, layout
        self._objects, self._ranks = snapshots.objects, snapshots.ranks
        self._run_dir, self._keep = run_dir, keep
        self._wait_for_checkpoint = wait_for_checkpoint  # it may be replacing `best.pt`

    @property
    def sharded(self) -> bool:
        return self._objects.sharded or bool(self._objects.backend.shards and self._ranks.size > 1)

    def save(self, name: str, together: bool, snapshot: Tree | None = None) -> Path:
        """Writes the weights of `snapshot`, or else the present ones. Returns the file or folder.

        `together` says that every rank is calling it, as a sharded model needs.
        """
        ranks, state = self._ranks, self._snapshots.train_state
        values = snapshot or {"buffers": state.buffers.settled()} | self._snapshots.averages.view()
        together, stem = together and not ranks.is_alone, Path(name).stem
        try:
            weights = self._state_dict(values)
            name = place_for_weights(self._run_dir / name, weights.keys).name
            if self.sharded and self._objects.backend.shards and together:
                return self._write_gathered(weights, name)
            if self._objects.sharded:
                return self._write_shards(weights, f"{stem}-sharded", together)
            if self._layout.splits_model:
                return self._write(weights, f"{stem}-rank-{ranks.rank}.pt")
            if ranks.rank == 0:
                self._write(weights, name)
                self._write_averages(values, stem)
            elif ranks.is_alone:  # rank 0 may be dead, or be writing the same file
                self._write(weights, f"{stem}-rank-{ranks.rank}.pt").replace(self._run_dir / name)
            return self._run_dir / name
        finally:
            if together:  # the first rank to exit has the others killed
                ranks.gather(None)

    def save_best(self, together: bool) -> Path | None:
        """Writes `best.pt`. Returns None where there are no best weights that can be written."""
        held = "best" in self._store
        can_save = all(self._ranks.gather(held)) if together else held and not self.sharded
        return self.save(BEST, together, self._store.get("best")) if can_save else None

    def best_state_dict(self) -> dict[str, Any] | None:
        """The best weights, or this rank's shards of them. They are not a copy."""
        return self._state_dict(self._store.get("best")) if "best" in self._store else None

    def save_best_for_resume(self, best: BestValidation | None, step: int) -> None:
        """Beside a trainer's checkpoint of `step`, so that `restore_best` works after a resume.

        Where the best is of that very step no file is needed, so an improving run has none.
        """
        if best is None or best[0] == step or "best" not in self._store:
            return
        path = self._path_for_resume(self._run_dir, best)
        if self._ranks.rank != self._part or path.exists():
            return
        path.parent.mkdir(exist_ok=True)
        save_file(self._store.get("best"), path)
        files = path.parent.glob(f"step-*-rank-{self._part}.pt")
        for old in sorted(files, key=lambda file: file.stat().st_mtime_ns)[: -self._keep]:
            old.unlink()

    def load_best_at_resume(self, best: BestValidation, step: int, earlier_run_dir: Path) -> None:
        """Makes them the snapshot "best" again, once the trainer has loaded its `step`."""
        paths = (self._path_for_resume(one, best) for one in (self._run_dir, earlier_run_dir))
        if best[0] == step:
            self._snapshots.save("best")
        elif found := next(filter(Path.exists, paths), None):
            self._store.put("best", load_file(found))

    @property
    def _part(self) -> int:
        """The first rank that has the same weights as this one."""
        return self._ranks.rank if self._layout.splits_model else 0

    def _path_for_resume(self, run_dir: Path, best: BestValidation) -> Path:
        # The value is in the name, since a run that is resumed further back passes a step twice.
        return run_dir / "best" / f"step-{best[0]}-{best[1]:.9g}-rank-{self._part}.pt"

    def _state_dict(self, values: Tree | None) -> dict[str, Any]:
        reshard(self._objects.model)
        return self._snapshots.train_state.state_dict(values)

    def _write(self, weights: dict[str, Any], name: str) -> Path:
        self._wait_for_checkpoint()
        save_file(weights, self._run_dir / name)
        return self._run_dir / name

    def _write_averages(self, values: Tree, stem: str) -> None:
        for number, average in enumerate(values.get("averages", {}).values(), 1):
            name = f"{stem}-average-{number}.pt" if number > 1 else f"{stem}-average.pt"
            with contextlib.suppress(OSError):  # the file of the trained weights stands
                # What is given as a buffer takes the place of any tensor of that name.
                buffers = values["buffers"] | average
                self._write(self._state_dict(values | {"buffers": buffers}), name)

    def _write_gathered(self, weights: dict[str, Any], name: str) -> Path:
        """ZeRO-3's shards are flat, and of no use until they are put together."""
        engine, gather = self._objects.deepspeed, self._ranks.gather_to_rank0
        whole = deepspeed_engines.whole_weights(engine, weights, gather)
        return self._write(whole, name) if self._ranks.rank == 0 else self._run_dir / name

    def _write_shards(self, weights: dict[str, Any], name: str, together: bool) -> Path:
        from autopilot.state.sharded import sharded_like, write_shards

        if self._ranks.size > 1 and not together:
            raise AutopilotError("one rank cannot save a sharded model without the others")
        self._wait_for_checkpoint()
        live = self._state_dict(None)
        shards = {key: sharded_like(live[key], t) for key, t in weights.items()}
        write_shards(shards, self._run_dir / name, self._ranks.background_group)
        return self._run_dir / name
