"""When a run writes a checkpoint: by steps, by the clock, on request, at SIGTERM and at close."""

import contextlib
import copy
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from autopilot._torch.wrappers import members_of
from autopilot.distributed.layout import RankLayout
from autopilot.distributed.step_metrics import CheckpointRequest
from autopilot.loop.controller import Controller
from autopilot.loop.recorder import Recorder
from autopilot.signals import Sigterm, Terminated, launcher_grace
from autopilot.state.checkpoint_folder import CheckpointDirectory
from autopilot.state.checkpoint_loader import DEEPSPEED, OTHER_OPTIMIZERS, CheckpointLoader
from autopilot.state.checkpoint_writer import CheckpointWriter
from autopilot.state.data_position import DataPosition
from autopilot.state.snapshots import SnapshotManager
from autopilot.state.train_state import Tree
from autopilot.state.weights_files import WeightsFiles

RECURRING_WRITES = "habitual_writes"  # its key in checkpoints and in `Pilot.state_dict()`
_PATIENCE_STEPS = 50  # how long a due checkpoint waits for a suspicion to clear
_HURRIED_SECONDS = 8.0  # how long ranks wait for each other after a SIGTERM
# How long a SIGTERM waits for a clean point, besides two steps. torchrun, Slurm and Kubernetes all
# kill after 30 s by default, and the checkpoint has yet to be written.
_SIGTERM_SECONDS = 10.0
_PEER_ERROR_SECONDS = 2.0  # the same where it waits only for a collective to fail
_BYTES_A_SECOND = 200e6  # what a shared file system can be counted on to take


class SavedProgress(NamedTuple):
    """What a checkpoint holds besides the training objects and the snapshots."""

    step: int
    engine: dict[str, Any]
    position: dict[str, Any]  # `DataPosition.state()`
    validation: dict[str, float]  # metrics that were waiting for the other ranks
    recurring_writes: bool  # the loop writes the weights at nearly every step, as a clamp does


class _CleanPoint(NamedTuple):
    """Where the loop last stood between two updates, for a checkpoint after an error."""

    step: int
    position: dict[str, Any]
    schedule: Tree | None  # kept only at the end of a pass, after which the loop may step it


class CheckpointFiles:
    """The checkpoints of one run, and its files of `weights`. Each method is a collective."""

    def __init__(
        self, snapshots: SnapshotManager, layout: RankLayout, recorder: Recorder, keep: int
    ) -> None:
        self.snapshots, self.layout, self._recorder = snapshots, layout, recorder
        self.awaits_optimizers = False  # the resumed checkpoint has more than the run has yet
        self.awaits_deepspeed = False  # the newest checkpoint is of an engine that is yet to come
        self._directory = CheckpointDirectory(recorder.run_dir, keep)
        self._writer = CheckpointWriter(
            snapshots,
            layout,
            self._directory,
            lambda step, path: recorder.note("checkpoint", f"saved {path.name}", step),
        )
        self.wait, self.size = self._writer.wait, self._writer.expected_bytes
        self.weights = WeightsFiles(snapshots, layout, recorder.run_dir, keep, self.wait)

    def load_newest(self) -> SavedProgress | None:
        """Loads the newest good checkpoint into the training objects, if there is one."""
        self._warn_if_missing()
        found = self._directory.newest_good(self.snapshots.ranks, self._recorder.warn)
        path = state = None
        if found is not None:
            path, manifest = found
            if DEEPSPEED in manifest["layout"] and self.snapshots.objects.deepspeed is None:
                self.awaits_deepspeed = True
                return None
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
        # Before any rank writes.
        self.snapshots.ranks.run_on_rank0(lambda: self._directory.tidy(path))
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
        self._ranks, self._run = controller.ranks, controller.run
        self._recorder = controller.recorder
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
        self._last_step: int | None = None  # at which the run has saved itself in order to end
        self._will_resume = will_resume
        # Reading the generators at each update is not free, so only such a run does.
        self.marks_updates = self._in_use and self._settings.on_error
        self._clean: _CleanPoint | None = None
        self._schedule_lag = self._lag()
        self.count_from(self.resumed_step)
        if resumed:
            self.position.resume(resumed.position)
            controller.meter.validation.add(resumed.validation)

    @property
    def is_resumable(self) -> bool:
        return self._in_use or self.files.newest_name() is not None

    @property
    def wrote_last(self) -> bool:
        """Whether it has saved in order to end. A script may catch that error, and train on."""
        return self._last_step == self._controller.steps

    @property
    def _is_terminating(self) -> bool:
        """Whether a SIGTERM is being held for a checkpoint."""
        return self.sigterm.received_at is not None and self._settings.on_sigterm

    def watch_sigterm(self, before_own_handler: bool) -> None:
        """Installs the handler, and warns if the launcher would not wait for the checkpoint."""
        if not self._settings.on_sigterm:
            # A launcher ends the ranks as soon as one dies, often before they have noticed.
            # On a GPU they never would: NCCL waits for a dead rank until the process is aborted.
            if self._ranks.size > 1 and self._controller.objects.device.type == "cpu":
                self.sigterm.install(before_own_handler=False)
            return
        self.sigterm.install(before_own_handler)
        if (grace := launcher_grace()) is not None:
            seconds = self.files.size() / _BYTES_A_SECOND
            if seconds + self.sigterm_patience() > grace:
                self._recorder.warn(
                    f"a checkpoint may take {seconds:.0f} s, and torchrun kills the ranks "
                    f"{grace:.0f} s after a SIGTERM; raise TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
                )

    def sigterm_patience(self) -> float:
        """The seconds for which a SIGTERM is held: at most half of the launcher's grace."""
        least = _SIGTERM_SECONDS if self._settings.on_sigterm else _PEER_ERROR_SECONDS
        step_time = self._controller.engine.latest_metrics.get("step_time", 0.0)
        return min(least + 2 * step_time, (launcher_grace() or math.inf) / 2)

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
        if self._is_terminating:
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

    def mark_clean_point(self, ends_pass: bool = False) -> None:
        """Notes the place to which a resume goes back if an error comes before the next update.

        From the end of a pass it so runs what follows the pass again, such as a validation.
        """
        step, state = self._controller.steps, self.files.snapshots.train_state
        self._clean = None
        if not ends_pass:
            self._clean = _CleanPoint(step, self.position.state(step), None)
        elif self.position.can_go_back:
            with contextlib.suppress(Exception):  # a scheduler that cannot be copied
                schedule = copy.deepcopy(state.schedule())
                self._clean = _CleanPoint(step, self.position.state(step), schedule)

    def write_after_error(self) -> None:
        """Writes the state of the last update, as a clean point would have had it."""
        step = self._controller.steps
        # One rank lacks the others' generators and loaders, so a resume from it is not exact.
        inexact = (self._ranks.size > 1 and self._ranks.is_alone) or self.position.is_ahead(step)
        has_better = inexact and self._will_resume and self.files.newest_name() is not None
        wanted = self._is_terminating or (self._settings.on_error and not has_better)
        if not wanted or self.wrote_last or self._written_step == step:
            return
        clean = self._clean if self._clean and self._clean.step == step else None
        with self._schedule_as_of(clean):
            self._write_last(without_stop=True, position=clean and clean.position)

    @contextlib.contextmanager
    def _schedule_as_of(self, clean: _CleanPoint | None) -> Iterator[None]:
        """Takes the scheduler back to a clean point, or makes the step that the error cut off."""
        state, scheduler = self.files.snapshots.train_state, self._controller.objects.scheduler
        earlier = clean and clean.schedule
        follows_updates = self._controller.steps > self.resumed_step + 1
        behind = follows_updates and self._lag() == self._schedule_lag + 1
        if not (earlier or behind):
            yield
            return
        present = copy.deepcopy(state.schedule())
        try:
            if earlier:
                state.load_schedule(earlier)
            else:
                scheduler.step()
            yield
        finally:
            state.load_schedule(present)

    def _lag(self) -> float:
        """The updates less the scheduler's steps, which is constant if it steps with each."""
        scheduler = self._controller.objects.scheduler
        if not isinstance(scheduler, LRScheduler) or isinstance(scheduler, ReduceLROnPlateau):
            return math.nan
        return self._controller.steps - getattr(scheduler, "last_epoch", math.nan)

    def after_loader_error(self) -> None:
        """Saves and exits if a SIGTERM is the cause: one to the whole job ends the workers too."""
        if self._is_terminating:
            with contextlib.nullcontext() if self._all_ranks_arrive() else self._ranks.alone():
                self._write_and_exit(Terminated())

    def write_before_failing(self, together: bool) -> str:
        """For a batch that cannot be trained on. Returns where a restart would begin, in words."""
        self._last_step = self._controller.steps
        if self._settings.on_sigterm or self._in_use:
            with contextlib.nullcontext() if together else self._ranks.alone():
                self._write_last(without_stop=True)  # it may fit a smaller batch or larger device
        newest = self.files.newest_name()
        return f" With resume=True the run goes on from {newest}." if newest else ""

    def finish(self, decide_validation: Callable[[], None]) -> None:
        """At close: decides on a validation that is still waiting, and writes a last checkpoint."""
        if self.wrote_last:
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
        self._last_step = self._controller.steps
        self._write_last()
        raise exit_

    def _write_last(self, without_stop: bool = False, position: Tree | None = None) -> None:
        self.files.wait()
        step = self._controller.steps
        # One rank may hold only a part, and must not replace a checkpoint written by all.
        partial = not self.files.layout.one_rank_has_all
        pointless = self._ranks.is_alone and (partial or self._written_step == step)
        if step and not pointless:
            self._write(True, without_stop, position)

    def _write(
        self, last: bool = False, without_stop: bool = False, position: Tree | None = None
    ) -> None:
        controller, step = self._controller, self._controller.steps
        self._in_use = True
        self.count_from(step)
        if controller.engine.gave_up and not without_stop:
            return  # a resume should try again, not stop at once
        self._written_step = step
        self._recorder.flush()
        with self._recorder.guarded("a checkpoint"):
            self.files.write(self._progress(without_stop, position), last)

    def unwritten_progress(self) -> SavedProgress | None:
        """At close: what a checkpoint after a later error would need, if none has it yet."""
        unwritten = self._settings.on_error and self._written_step != self._controller.steps
        return self._progress() if unwritten else None

    def _progress(self, without_stop: bool = False, position: Tree | None = None) -> SavedProgress:
        controller, step = self._controller, self._controller.steps
        waiting = controller.meter.validation.take()
        controller.meter.validation.add(waiting)
        engine = controller.engine_state(without_stop)
        recurring = controller.changes.writes.are_recurring(step)
        position = position or self.position.state(step)
        return SavedProgress(step, engine, position, waiting, recurring)
