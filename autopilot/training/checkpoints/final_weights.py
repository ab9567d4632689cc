"""The weights that a run ends with, and its best weights, as state dicts of the plain model."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autopilot.core.errors import AutopilotError
from autopilot.torch_utils.unwrap import reshard
from autopilot.training.checkpoints import model_state
from autopilot.training.distributed.layout import RankLayout
from autopilot.training.distributed.ranks import Ranks
from autopilot.training.host_copy import host_copy
from autopilot.training.live_run import LiveRun
from autopilot.training.objects import TrainingObjects
from autopilot.training.serialization import save_file
from autopilot.training.train_state import Tree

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
            from autopilot.training.checkpoints.sharded import sharded_like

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
        return model_state.state_dict_with(self._objects, self._live.train_state.buffers, values)

    def _write(self, weights: dict[str, Any], name: str) -> Path:
        self._wait()
        path, draft = self._run_dir / name, self._run_dir / f"partial-{name}"
        try:
            save_file(weights, draft)
            return draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def _write_shards(self, weights: dict[str, Any], name: str, together: bool) -> Path:
        from autopilot.training.checkpoints.sharded import write_shards

        if self._ranks.size > 1 and not together:
            raise AutopilotError("one rank cannot save a sharded model without the others")
        self._wait()
        path = self._run_dir / f"{Path(name).stem}-sharded"
        write_shards(weights, path, self._ranks.background_group)
        return path
