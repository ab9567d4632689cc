"""The files of weights in a run's folder: the best, and those that the run ended with."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autopilot._torch.wrappers import reshard
from autopilot.distributed.layout import RankLayout
from autopilot.distributed.ranks import Ranks
from autopilot.errors import AutopilotError
from autopilot.state import checkpoint
from autopilot.state.host_memory import host_copy
from autopilot.state.live_run import LiveRun
from autopilot.state.objects import TrainingObjects
from autopilot.state.serialization import load_file, save_file
from autopilot.state.train_state import Tree

LAST = "last.pt"


class FinalWeights:
    """Writes such a state dict into the run folder, or hands it to the user.

    `wait` returns once no checkpoint is being written, since that may replace `best.pt`.
    """

    def __init__(
        self,
        objects: TrainingObjects,
        ranks: Ranks,
        layout: RankLayout,
        live: LiveRun,
        run_dir: Path,
        wait: Callable[[], None],
    ) -> None:
        self._objects, self._ranks, self._layout, self._live = objects, ranks, layout, live
        self._run_dir, self._wait = run_dir, wait

    @property
    def sharded(self) -> bool:
        return self._objects.sharded

    def best_state_dict(self, copied: bool = True) -> dict[str, Any] | None:
        """The best weights, or this rank's shards of them. Unless `copied`, they are not a copy."""
        if not self._live.has("best"):
            return None
        weights = self._state_dict(self._live.store.get("best"))
        return host_copy(weights) if copied else weights

    def save_best(self, name: str, together: bool = False) -> Path | None:
        """Returns the file or folder. A sharded model needs every rank to call it `together`."""
        held = self._live.has("best")
        if not (all(self._ranks.gather(held)) if together else held and not self._objects.sharded):
            return None
        best = self._live.store.get("best")
        weights = self._state_dict(best)
        if self._objects.sharded:
            from autopilot.state.sharded import sharded_like

            live = self._state_dict({"buffers": {}})
            weights = {key: sharded_like(live[key], shard) for key, shard in weights.items()}
        path = self._save(weights, name, together)
        self._save_averages(best, name)
        return path

    def save_current(self, name: str, together: bool) -> Path:
        """Returns the file, or for a sharded model the folder, that holds the present weights."""
        now = {"buffers": self._live.train_state.buffers.settled()}
        path = self._save(self._state_dict(now), name, together)
        self._save_averages(now | self._live.averages.view(), name)
        return path

    def _save_averages(self, values: Tree, name: str) -> None:
        """Writes each weight average beside `name`, as `best-average.pt`, `best-average-2.pt`."""
        if self._layout.splits_model or self.sharded or self._ranks.rank:
            return
        for number, average in enumerate(values.get("averages", {}).values(), 1):
            weights = self._state_dict(values | {"buffers": values["buffers"] | average})
            ending = f"-{number}" if number > 1 else ""
            with contextlib.suppress(OSError):  # the file of the trained weights stands
                self._write(weights, f"{Path(name).stem}-average{ending}.pt")

    def _save(self, weights: dict[str, Any], name: str, together: bool) -> Path:
        ranks = self._ranks
        together = together and not ranks.is_alone
        try:
            if self._objects.sharded:
                return self._write_shards(weights, name, together)
            if self._layout.splits_model:
                return self._write(weights, f"{Path(name).stem}-rank-{ranks.rank}.pt")
            return self._run_dir / name if ranks.rank else self._write(weights, name)
        finally:
            if together:  # the first rank to exit has the others killed
                ranks.gather(None)

    def _state_dict(self, values: Tree) -> dict[str, Any]:
        reshard(self._objects.model)
        return checkpoint.state_dict_with(self._objects, self._live.train_state.buffers, values)

    def _write(self, weights: dict[str, Any], name: str) -> Path:
        self._wait()
        path, draft = self._run_dir / name, self._run_dir / f"partial-{name}"
        try:
            save_file(weights, draft)
            return draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def _write_shards(self, weights: dict[str, Any], name: str, together: bool) -> Path:
        from autopilot.state.sharded import write_shards

        if self._ranks.size > 1 and not together:
            raise AutopilotError("one rank cannot save a sharded model without the others")
        self._wait()
        path = self._run_dir / f"{Path(name).stem}-sharded"
        write_shards(weights, path, self._ranks.background_group)
        return path


Best = tuple[int, float]  # the step and value of the best validation


class BestWeights:
    """The files in `best/` of a run folder, from which `restore_best` works after a resume.

    Where the best is at the checkpoint's own step no file is needed, so an improving run has none.
    """

    def __init__(self, layout: RankLayout, ranks: Ranks, live: LiveRun, keep: int) -> None:
        self._live, self._keep = live, keep
        self._shard = ranks.rank if layout.splits_model else 0
        self._writes = ranks.rank == self._shard

    def save(self, run_dir: Path, best: Best | None, step: int) -> None:
        """Call it when the trainer saves a checkpoint at `step`."""
        if best is None or best[0] == step or not (self._live.has("best") and self._writes):
            return
        path = self._path(run_dir, best)
        if path.exists():
            return
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(".draft")
        save_file(self._live.store.get("best"), draft)
        draft.replace(path)
        files = sorted(path.parent.glob(f"*-rank-{self._shard}.pt"), key=_modified)
        for old in files[: -self._keep]:
            old.unlink()

    def load(self, run_dirs: list[Path], best: Best, step: int) -> None:
        """Call it when the trainer has resumed its checkpoint of `step`."""
        if best[0] == step:
            self._live.save("best")
        elif found := [path for d in run_dirs if (path := self._path(d, best)).exists()]:
            self._live.store.put("best", load_file(found[0]))

    def _path(self, run_dir: Path, best: Best) -> Path:
        # The value is in the name, since a run that is resumed further back passes a step twice.
        name = f"step-{best[0]}-{best[1]:.9g}-rank-{self._shard}.pt"
        return run_dir / "best" / name


def _modified(path: Path) -> int:
    return path.stat().st_mtime_ns
