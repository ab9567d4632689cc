"""Keeps the best weights for a resume from a trainer's checkpoint, which holds only the latest."""

from pathlib import Path

from autopilot.core.run_state import RunState
from autopilot.training.distributed.ranks import Ranks
from autopilot.training.live_run import LiveRun
from autopilot.training.objects import TrainingObjects
from autopilot.training.serialization import load_file, save_file


class BestWeights:
    """The best of the checkpoint's own step needs no file, so an improving run writes none."""

    def __init__(self, objects: TrainingObjects, ranks: Ranks, live: LiveRun, keep: int) -> None:
        self._live, self._keep = live, keep
        self._shard = ranks.rank if objects.sharded else 0
        self._writes = ranks.rank == self._shard

    def save(self, run_dir: Path, standing: RunState, step: int) -> None:
        path = self._path(run_dir, standing)
        needed = "best" in self._live.store and standing.best_step != step
        if not (needed and self._writes) or path.exists():
            return
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(".draft")
        save_file(self._live.store.get("best"), draft)
        draft.replace(path)
        files = sorted(path.parent.glob(f"*-rank-{self._shard}.pt"), key=_age)
        for old in files[: -self._keep]:
            old.unlink()

    def load(self, run_dirs: list[Path], standing: RunState, step: int) -> None:
        if standing.best_step == step:
            self._live.keep_best()
        elif found := [path for d in run_dirs if (path := self._path(d, standing)).exists()]:
            self._live.store.put("best", load_file(found[0]))

    def _path(self, run_dir: Path, standing: RunState) -> Path:
        # With the value in it, since a run that is resumed further back passes a step twice.
        name = f"step-{standing.best_step}-{standing.best_value:.9g}-rank-{self._shard}.pt"
        return run_dir / "best" / name


def _age(path: Path) -> int:
    return path.stat().st_mtime_ns
