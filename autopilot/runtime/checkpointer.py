"""When to write a checkpoint, and how to go on from one."""

import contextlib
import math
import time
from typing import Any, NoReturn

from autopilot.core.config.model import Config
from autopilot.core.errors import TrainingStopped
from autopilot.runtime.controller import StepController
from autopilot.runtime.recorder import Recorder
from autopilot.training.checkpoints.directory import CheckpointDirectory
from autopilot.training.checkpoints.writer import CheckpointWriter
from autopilot.training.data_position import DataPosition
from autopilot.training.distributed.ranks import Ranks
from autopilot.training.live_run import LiveRun
from autopilot.training.objects import TrainingObjects
from autopilot.training.sigterm import Sigterm, Terminated

_PATIENCE_STEPS = 50  # how long a due checkpoint waits for a suspicion to clear
_HURRIED_SECONDS = 8.0  # how long ranks wait for each other after a SIGTERM


class Checkpointer:
    def __init__(
        self,
        objects: TrainingObjects,
        ranks: Ranks,
        config: Config,
        recorder: Recorder,
        live: LiveRun,
    ) -> None:
        self.position = DataPosition(objects, recorder.warn)
        self.sigterm = Sigterm(enabled=False)
        self._objects, self._ranks, self._live, self._recorder = objects, ranks, live, recorder
        self._settings = config.checkpoint
        self._close_seconds = config.close_seconds
        self._directory = CheckpointDirectory(recorder.run_dir, config.checkpoint.keep)
        self._writer = CheckpointWriter(
            objects,
            ranks,
            live.learned,
            live.store,
            self._directory,
            recorder.warn,
            lambda step, path: recorder.note("checkpoint", f"saved {path.name}", step),
        )
        self._in_use = bool(config.checkpoint.every_steps)
        self._written = 0  # the step of the latest checkpoint
        self._over = False  # the last checkpoint has been seen to
        self._validation: dict[str, float] = {}  # was waiting for the other ranks
        self._due_step = self._due_time = math.inf
        self._reschedule(0)

    def resume(self) -> dict[str, Any] | None:
        """Loads the newest good checkpoint into the live objects, and returns its manifest."""
        self._in_use = self._settings.every_steps is not None or self._settings.on_sigterm
        found = self._ranks.run_on_rank0(lambda: self._directory.newest_good(self._recorder.warn))
        path = manifest = None
        if found is not None:
            path, manifest = found
            self._writer.contents.check_layout(path, manifest["layout"])
            loop = self._writer.contents.load(path, manifest, self._live.store)
            self.position.resume(loop["position"])
            self._validation = loop["validation"]
            self._live.snapshot_interval.due_at = manifest["snapshot_due_at"]
            self._written = manifest["step"]
            self._reschedule(manifest["step"])
        self._ranks.run_on_rank0(lambda: self._directory.tidy(path))  # before any rank writes
        return manifest

    def attach(self, controller: StepController) -> None:
        self.sigterm = Sigterm(self._settings.on_sigterm)
        self._ranks.prepare_for_restart()
        controller.rank_sync.wishes = self._wishes
        controller.meter.validation.add(self._validation)

    def clean_point(self, controller: StepController) -> None:
        """Writes a checkpoint if one is due, and exits after a SIGTERM or a `restart`."""
        # Clocks and signals differ between ranks, so several go by what the last step agreed.
        wishes = self._wishes() if self._ranks.size == 1 else controller.rank_sync.agreed
        if wishes.get("_terminate"):
            self._leave(controller, Terminated())
        urge = wishes.pop("_checkpoint", 0)
        if urge:
            self._due_step = min(self._due_step, controller.steps)
        if controller.steps < self._due_step:
            return
        if urge > 1 and self._live.exit_code is not None:
            self._leave(controller, SystemExit(self._live.exit_code))
        overdue = controller.steps >= self._due_step + _PATIENCE_STEPS
        if urge > 1 or overdue or not controller.engine.panel.suspicious():
            self._write(controller)

    def fetch_failed(self, controller: StepController) -> None:
        """A SIGTERM to the whole job ends the loader's workers, and the loader then raises."""
        if self.sigterm.received_at is not None:
            with contextlib.nullcontext() if self._barrier(controller) else self._ranks.alone():
                self._leave(controller, Terminated())

    def write_before_failing(self, controller: StepController, together: bool) -> str:
        """For a batch that cannot be trained on. Returns where a restart would begin, in words."""
        self._over = True
        if self._settings.on_sigterm or self._in_use:
            with contextlib.nullcontext() if together else self._ranks.alone():
                self._write_now(controller, again=True)
        listed = self._directory.listed()
        return f" With resume=True the run goes on from {listed[-1]}." if listed else ""

    def finish(
        self, controller: StepController, error: BaseException | None, consistent: bool
    ) -> None:
        """At close: judges a validation that is still waiting, and writes the last checkpoint."""
        if self._over or not consistent or not isinstance(error, TrainingStopped | None):
            return
        ranks = self._ranks
        together = self._barrier(controller)
        if not together and (ranks.rank or self._objects.sharded):
            if self._in_use:
                self._recorder.warn(
                    "the ranks did not close together, so there is no last checkpoint: close the "
                    "pilot on all of them, before destroy_process_group"
                )
            return
        with contextlib.nullcontext() if together else ranks.alone():
            with contextlib.suppress(SystemExit):  # a `restart`, with nothing left to restart
                controller.validate_together({})
            if any(ranks.gather(self._in_use or any(self._wishes().values()))):
                self._write_now(controller)

    def wait(self, seconds: float | None = None) -> None:
        self._writer.wait(seconds)

    def _wishes(self) -> dict[str, float]:
        late = time.monotonic() >= self._due_time
        return {
            "_checkpoint": 2.0 if self._live.checkpoint_wanted else float(late),
            "_terminate": float(self.sigterm.received_at is not None),
        }

    def _barrier(self, controller: StepController) -> bool:
        hurried = self.sigterm.received_at is not None
        return self._ranks.barrier(
            controller.steps, _HURRIED_SECONDS if hurried else self._close_seconds
        )

    def _leave(self, controller: StepController, exit_: SystemExit) -> NoReturn:
        self._over = True
        self._write_now(controller)
        raise exit_

    def _write_now(self, controller: StepController, again: bool = False) -> None:
        self.wait()
        solo = self._ranks.is_alone
        # One rank holds only its own shards, and its checkpoint is no match for one by all.
        if controller.steps and not (
            solo and (self._objects.sharded or self._written == controller.steps)
        ):
            self._write(controller, last=True, again=again)

    def _write(self, controller: StepController, last: bool = False, again: bool = False) -> None:
        step, state = controller.steps, controller.engine.state_dict()
        self._live.checkpoint_wanted = False
        self._in_use = True
        self._reschedule(step)
        if again:  # with a smaller batch, or on a larger device
            state["standing"].update(stop_reason=None, gave_up=False)
        if state["standing"]["gave_up"]:  # a resume should try again, not stop at once
            return
        self._written = step
        self._recorder.flush()
        manifest = {
            "step": step,
            "engine": state,
            "snapshot_due_at": self._live.snapshot_interval.due_at,
        }
        waiting = controller.meter.validation.take()
        controller.meter.validation.add(waiting)
        with self._recorder.guarded("a checkpoint"):
            loop = {"position": self.position.state(step), "validation": waiting}
            self._writer.write(manifest, loop, last)

    def _reschedule(self, step: int) -> None:
        steps, minutes = self._settings.every_steps, self._settings.every_minutes
        self._due_step = (step // steps + 1) * steps if steps else math.inf
        self._due_time = time.monotonic() + 60 * minutes if minutes else math.inf
