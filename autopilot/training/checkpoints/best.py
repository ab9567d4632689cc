"""Keeps the best weights for a resume from a trainer's checkpoint, which holds only the latest."""

from pathlib import Path

from autopilot.training.distributed.ranks import Ranks
from autopilot.training.live_run import LiveRun
from autopilot.training.objects import TrainingObjects
from autopilot.training.serialization import load_file, save_file

Best = tuple[int, float]  # the step and value of the best validation


class BestWeights:
    """The best of the checkpoint's own step needs no file, so an improving run writes none."""

    def __init__(self, objects: TrainingObjects, ranks: Ranks, live: LiveRun, keep: int) -> None:
        self._live, self._keep = live, keep
        self._shard = ranks.rank if objects.sharded else 0
        self._writes = ranks.rank == self._shard

    def save(self, run_dir: Path, best: Best | None, step: int) -> None:
        if best is None or best[0] == step or not (self._live.has("best") and self._writes):
            return
        path = self._path(run_dir, best)
        if path.exists():
            return
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(".draft")
        save_file(self._live.store.get("best"), draft)
        draft.replace(path)
        files = sorted(path.parent.glob(f"*-rank-{self._shard}.pt"), key=_age)
        for old in files[: -self._keep]:
            old.unlink()

    def load(self, run_dirs: list[Path], best: Best, step: int) -> None:
        if best[0] == step:
            self._live.save("best")
        elif found := [path for d in run_dirs if (path := self._path(d, best)).exists()]:
            self._live.store.put("best", load_file(found[0]))

    def _path(self, run_dir: Path, best: Best) -> Path:
        # With the value in it, since a run that is resumed further back passes a step twice.
        name = f"step-{best[0]}-{best[1]:.9g}-rank-{self._shard}.pt"
        return run_dir / "best" / name


def _age(path: Path) -> int:
    return path.stat().st_mtime_ns
