"""When a run writes a checkpoint: by steps, by the clock, on request, at SIGTERM and at close."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from autopilot._torch.wrappers import members_of
from autopilot.distributed.layout import RankLayout
from autopilot.distributed.step_metrics import CheckpointRequest
from autopilot.loop.controller import Controller
from autopilot.loop.recorder import Recorder
from autopilot.signals import Sigterm, Terminated
from autopilot.state.checkpoint_folder import CheckpointDirectory
from autopilot.state.checkpoint_loader import OTHER_OPTIMIZERS, CheckpointLoader
from autopilot.state.checkpoint_writer import CheckpointWriter
from autopilot.state.data_position import DataPosition
from autopilot.state.snapshots import SnapshotManager
from autopilot.state.weights_files import WeightsFiles

RECURRING_WRITES = "habitual_writes"  # its key in checkpoints and in `Pilot.state_dict()`
_PATIENCE_STEPS = 50  # how long a due checkpoint waits for a suspicion to clear
_HURRIED_SECONDS = 8.0  # how long ranks wait for each other after a SIGTERM


class SavedProgress(NamedTuple):
    """What a checkpoint holds besides the training objects and the snapshots."""

    step: int
    engine: dict[str, Any]
    position: dict[str, Any]  # `DataPosition.state()`
    validation: dict[str, float]  # metrics that were waiting for the other ranks
    recurring_writes: bool  # the loop writes the weights at nearly every step, as a clamp does


class CheckpointFiles:
    """The checkpoints of one run, and its files of `weights`. Each method is a collective."""

    def __init__(
        self, snapshots: SnapshotManager, layout: RankLayout, recorder: Recorder, keep: int
    ) -> None:
        self.snapshots, self.layout, self._recorder = snapshots, layout, recorder
        self.awaits_optimizers = False  # the resumed checkpoint has more than the run has yet
        self._directory = CheckpointDirectory(recorder.run_dir, keep)
        self._writer = CheckpointWriter(
            snapshots,
            layout,
            self._directory,
            lambda step, path: recorder.note("checkpoint", f"saved {path.name}", step),
        )
        self.wait = self._writer.wait
        self.weights = WeightsFiles(snapshots, layout, recorder.run_dir, keep, self.wait)

    def load_newest(self) -> SavedProgress | None:
        """Loads the newest good checkpoint into the training objects, if there is one."""
        self._warn_if_missing()
        found = self._directory.newest_good(self.snapshots.ranks, self._recorder.warn)
        path = state = None
        if found is not None:
            path, manifest = found
            loaded = CheckpointLoader(self.snapshots, self.layout).load(path, manifest)
            self._writer.resumed_bucket_order = loaded.bucket_order
            stored = 1 + len(manifest["layout"].get(OTHER_OPTIMIZERS, ()))
            self.awaits_optimizers = stored > len(members_of(self.snapshots.objects.optimizer))
            self.snapshots.schedule.due_at = manifest["snapshot_due_at"]
            state = SavedProgress(
                manifest["step"],
                manifest["engine"],
                loaded.position,
                loaded.validation,
                bool(manifest.get(RECURRING_WRITES)),
            )
        self.snapshots.ranks.run_on_rank0(
            lambda: self._directory.tidy(path)
        )  # before any rank writes
        return state

    def write(self, state: SavedProgress, last: bool) -> None:
        """Writes in the background, but the `last` of a run is on disk when this returns."""
        self.awaits_optimizers = False
        self.snapshots.schedule.note_checkpoint(state.step)
        manifest = {
            "step": state.step,
            "engine": state.engine,
            RECURRING_WRITES: state.recurring_writes,
            "snapshot_due_at": self.snapshots.schedule.due_at,
        }
        loop = {"position": state.position, "validation": state.validation}
        self._writer.write(manifest, loop, last)

    def newest_name(self) -> str | None:
        listed = self._directory.listed()
        return str(listed[-1]) if listed else None

    def _warn_if_missing(self) -> None:
        """A run folder may have been copied without its checkpoints, or cleaned of the newest."""
        recorded, newest = self._recorder.checkpoint_step, self._directory.newest_step()
        if recorded > newest:
            self._recorder.warn(
                f"the journal records a checkpoint of step {recorded}, which is missing from "
                f"{self._recorder.run_dir / 'checkpoints'}, so the run goes on from step {newest}"
            )


class Checkpointer:
    """Writes a checkpoint when one is due, with all ranks together where they can.

    Clocks and signals differ between ranks, so several ranks go by the request that they agreed on
    with the last update.
    """

    def __init__(
        self,
        controller: Controller,
        files: CheckpointFiles,
        resumed: SavedProgress | None,
        will_resume: bool,
    ) -> None:
        """`will_resume` says that the script resumes from these checkpoints."""
        self._controller, self.files = controller, files
        self._ranks, self._run, self._recorder = (
            controller.ranks,
            controller.run,
            controller.recorder,
        )
        config = controller.engine.config
        self._settings, self._close_seconds = config.checkpoint, config.close_seconds
        self.sigterm = Sigterm()
        self.position = DataPosition(controller.objects, self._recorder.warn)
        self.agreed_request = CheckpointRequest.NONE
        self.resumed_step = self._written_step = resumed.step if resumed else 0
        # Whether the user relies on these checkpoints, and so wants a last one at close.
        self._in_use = bool(
            self._settings.every_steps or (will_resume and self._settings.on_sigterm)
        )
        self._wrote_last = False
        self.count_from(self.resumed_step)
        if resumed:
            self.position.resume(resumed.position)
            controller.meter.validation.add(resumed.validation)

    @property
    def is_resumable(self) -> bool:
        return self._in_use or self.files.newest_name() is not None

    def count_from(self, step: int) -> None:
        """Sets when the next checkpoint is due, after one at `step`."""
        steps, minutes = self._settings.every_steps, self._settings.every_minutes
        self._due_step: float = (step // steps + 1) * steps if steps else math.inf
        self._due_time = time.monotonic() + 60 * minutes if minutes else math.inf
        self._run.checkpoint_wanted = False

    def may_be_due(self, step: int) -> bool:
        """False on nearly every step, when `between_updates` need not be called."""
        asked = self.agreed_request or self._run.checkpoint_wanted or self.sigterm.received_at
        return bool(asked) or step >= self._due_step or time.monotonic() >= self._due_time

    def own_request(self) -> CheckpointRequest:
        if self.sigterm.received_at is not None:
            return CheckpointRequest.TERMINATE
        if self._run.checkpoint_wanted:
            return CheckpointRequest.NOW
        late = time.monotonic() >= self._due_time
        return CheckpointRequest.DUE if late else CheckpointRequest.NONE

    def between_updates(self) -> None:
        """Writes a checkpoint if one is due, and exits after a SIGTERM or a `restart`."""
        step = self._controller.steps
        request = self.own_request() if self._ranks.size == 1 else self.agreed_request
        self.agreed_request = CheckpointRequest.NONE
        if request:
            self._due_step = min(self._due_step, step)
        if step < self._due_step:
            return
        if request is CheckpointRequest.TERMINATE:
            self._write_and_exit(Terminated())
        asked = request is CheckpointRequest.NOW
        if asked and self._run.exit_code is not None:
            self._write_and_exit(SystemExit(self._run.exit_code))
        overdue = step >= self._due_step + _PATIENCE_STEPS
        if asked or overdue or not self._controller.engine.suspicious:
            self._write()

    def after_loader_error(self) -> None:
        """A SIGTERM to the whole job ends the loader's workers, and the loader then raises."""
        if self.sigterm.received_at is not None:
            with contextlib.nullcontext() if self._all_ranks_arrive() else self._ranks.alone():
                self._write_and_exit(Terminated())

    def write_before_failing(self, together: bool) -> str:
        """For a batch that cannot be trained on. Returns where a restart would begin, in words."""
        self._wrote_last = True
        if self._settings.on_sigterm or self._in_use:
            with contextlib.nullcontext() if together else self._ranks.alone():
                self._write_last(without_stop=True)  # it may fit a smaller batch or larger device
        newest = self.files.newest_name()
        return f" With resume=True the run goes on from {newest}." if newest else ""

    def finish(self, decide_validation: Callable[[], None]) -> None:
        """At close: decides on a validation that is still waiting, and writes a last checkpoint."""
        if self._wrote_last:
            return
        ranks = self._ranks
        together = self._all_ranks_arrive()
        if not together and (ranks.rank or not self.files.layout.one_rank_has_all):
            if self._in_use:
                self._recorder.warn(
                    "the ranks did not close together, so there is no last checkpoint: close the "
                    "pilot on all of them, before destroy_process_group"
                )
            return
        with contextlib.nullcontext() if together else ranks.alone():
            with contextlib.suppress(SystemExit):  # a `restart`, with nothing left to restart
                decide_validation()
            if any(ranks.gather(self._in_use or bool(self.own_request()))):
                self._write_last()

    def _all_ranks_arrive(self) -> bool:
        hurried = self.sigterm.received_at is not None
        seconds = _HURRIED_SECONDS if hurried else self._close_seconds
        return self._ranks.barrier(self._controller.steps, seconds)

    def _write_and_exit(self, exit_: SystemExit) -> NoReturn:
        self._wrote_last = True
        self._write_last()
        raise exit_

    def _write_last(self, without_stop: bool = False) -> None:
        self.files.wait()
        step = self._controller.steps
        # One rank may hold only a part, and must not replace a checkpoint written by all.
        partial = not self.files.layout.one_rank_has_all
        pointless = self._ranks.is_alone and (partial or self._written_step == step)
        if step and not pointless:
            self._write(last=True, without_stop=without_stop)

    def _write(self, last: bool = False, without_stop: bool = False) -> None:
        controller, step = self._controller, self._controller.steps
        self._in_use = True
        self.count_from(step)
        if controller.engine.gave_up and not without_stop:
            return  # a resume should try again, not stop at once
        self._written_step = step
        self._recorder.flush()
        waiting = controller.meter.validation.take()
        controller.meter.validation.add(waiting)
        with self._recorder.guarded("a checkpoint"):
            engine = controller.engine_state(without_stop)
            position = self.position.state(step)
            recurring = controller.changes.writes.are_recurring(step)
            self.files.write(SavedProgress(step, engine, position, waiting, recurring), last)
