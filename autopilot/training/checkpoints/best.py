"""Keeping the best weights beside a trainer's checkpoints, which hold only the latest."""

from pathlib import Path

from autopilot.training.distributed.layout import RankLayout
from autopilot.training.distributed.ranks import Ranks
from autopilot.training.live_run import LiveRun
from autopilot.training.serialization import load_file, save_file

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
