"""Reads and writes the checkpoints in a run's folder."""

from typing import Any, NamedTuple

from autopilot._torch.wrappers import members_of
from autopilot.distributed.layout import RankLayout
from autopilot.distributed.ranks import Ranks
from autopilot.loop.recorder import Recorder
from autopilot.state.checkpoint import OTHER_OPTIMIZERS
from autopilot.state.checkpoint_folder import CheckpointDirectory
from autopilot.state.checkpoint_writer import CheckpointWriter
from autopilot.state.live_run import LiveRun
from autopilot.state.objects import TrainingObjects


class SavedProgress(NamedTuple):
    """What a checkpoint holds besides the training objects and the snapshots."""

    step: int
    engine: dict[str, Any]
    position: dict[str, Any]  # `DataPosition.state()`
    validation: dict[str, float]  # metrics that were waiting for the other ranks
    habitual_writes: bool  # the loop writes the weights at nearly every step, as a clamp does


class CheckpointFiles:
    """The checkpoints of one run. Every rank calls each method at the same point."""

    def __init__(
        self,
        objects: TrainingObjects,
        ranks: Ranks,
        layout: RankLayout,
        live: LiveRun,
        recorder: Recorder,
        keep: int,
    ) -> None:
        self._ranks, self._live, self._recorder = ranks, live, recorder
        self.awaits_optimizers = False  # the resumed checkpoint has more than the run has yet
        self._objects = objects
        self._directory = CheckpointDirectory(recorder.run_dir, keep)
        self._writer = CheckpointWriter(
            objects,
            ranks,
            layout,
            live.train_state,
            live.averages,
            live.store,
            self._directory,
            recorder.warn,
            lambda step, path: recorder.note("checkpoint", f"saved {path.name}", step),
        )

    def load_newest(self) -> SavedProgress | None:
        """Loads the newest good checkpoint into the training objects, if there is one."""
        self._warn_if_missing()
        found = self._directory.newest_good(self._ranks, self._recorder.warn)
        path = state = None
        if found is not None:
            path, manifest = found
            contents = self._writer.contents
            contents.check_layout(path, manifest["layout"])
            loop = contents.load(path, manifest, self._live.store)
            stored = 1 + len(manifest["layout"].get(OTHER_OPTIMIZERS, ()))
            self.awaits_optimizers = stored > len(members_of(self._objects.optimizer))
            self._live.schedule_snapshot(manifest["snapshot_due_at"])
            state = SavedProgress(
                manifest["step"],
                manifest["engine"],
                loop["position"],
                loop["validation"],
                bool(manifest.get("habitual_writes")),
            )
        self._ranks.run_on_rank0(lambda: self._directory.tidy(path))  # before any rank writes
        return state

    def write(self, state: SavedProgress, last: bool) -> None:
        """Writes in the background, but the `last` of a run is on disk when this returns."""
        self.awaits_optimizers = False
        self._live.snapshot_with_checkpoint(state.step)
        manifest = {
            "step": state.step,
            "engine": state.engine,
            "habitual_writes": state.habitual_writes,
            "snapshot_due_at": self._live.next_snapshot_step,
        }
        loop = {"position": state.position, "validation": state.validation}
        self._writer.write(manifest, loop, last)

    def newest_name(self) -> str | None:
        listed = self._directory.listed()
        return str(listed[-1]) if listed else None

    def wait(self, seconds: float | None = None) -> None:
        """Waits for a write that is under way."""
        self._writer.wait(seconds)

    def _warn_if_missing(self) -> None:
        """A run folder may have been copied without its checkpoints, or cleaned of the newest."""
        recorded, newest = self._recorder.checkpoint_step, self._directory.newest_step()
        if recorded > newest:
            self._recorder.warn(
                f"the journal records a checkpoint of step {recorded}, which is missing from "
                f"{self._recorder.run_dir / 'checkpoints'}, so the run goes on from step {newest}"
            )
