"""One guarded run: opening it, connecting its parts, and closing it."""

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from autopilot import journal
from autopilot._torch import patching
from autopilot.attempts import Job
from autopilot.backends import deepspeed_engines
from autopilot.backends.deepspeed_checkpoints import take_loaded_state
from autopilot.config.loading import for_restarts, narrowed
from autopilot.config.model import Config
from autopilot.distributed.layout import RankLayout
from autopilot.distributed.ranks import Ranks
from autopilot.errors import AutopilotError
from autopilot.loop import run_kinds
from autopilot.loop.batches import JoinFollower
from autopilot.loop.checkpoints import Checkpointer, CheckpointFiles
from autopilot.loop.controller import Controller
from autopilot.loop.final_weights import Ending
from autopilot.loop.guarded import guards_of
from autopilot.loop.late_errors import LateErrorWatch
from autopilot.loop.monitor import Monitor
from autopilot.loop.operator_commands import CommandSources, Steering
from autopilot.loop.pilot_step import ManagedStep
from autopilot.loop.recorder import Recorder
from autopilot.loop.resume import Resumer, RunOptions
from autopilot.loop.shutdown import shut_down
from autopilot.loop.update import UpdatePath
from autopilot.loop.weight_changes import WeightChanges
from autopilot.signals import (
    InterruptHold,
    Terminated,
    keep_interrupt_handler,
    release_interrupt_handler,
)
from autopilot.state import run_folder
from autopilot.state.objects import TrainingObjects
from autopilot.state.snapshots import SnapshotManager
from autopilot.trackers import sync_state
from autopilot.views.overview import OVERVIEW_FILE


class Results(NamedTuple):
    """What a closed run keeps in place of the model and the optimizer."""

    steps: int
    epoch: int
    should_stop: bool
    gave_up: bool
    state: dict[str, Any] | None  # None where it could not be read
    best_weights: dict[str, Any] | None


class Run:
    """The parts of a run, from its start record to its end. The user holds it through a `Pilot`."""

    def __init__(self, objects: TrainingObjects, config: Config, options: RunOptions) -> None:
        for guard in guards_of(objects.optimizer):
            if guard.make_way is not None:
                guard.make_way()
        if guards_of(objects.optimizer):
            raise AutopilotError("this optimizer is already wrapped; close its pilot first")
        self.closed = False
        self.on_close: list[Callable[[], None]] = []  # for autopilot's own integrations
        self.pilot: object = None  # kept alive while open, since `autopilot run` holds it weakly
        self.results: Results | None = None
        self.successor: Run | None = None  # of the same model, which took this optimizer over
        self.in_forked_child = False
        ranks = Ranks()
        if options.locate is not None:
            options.run_dir, options.saved = ranks.run_on_rank0(options.locate)
            options.resume = options.saved is not None
        claim = partial(run_folder.claim, name=type(objects.model).__name__)
        run_dir = ranks.run_on_rank0(lambda: claim(options.run_dir, options.resume))
        opened = False
        keep_interrupt_handler(self)
        try:
            with InterruptHold():
                self._open(objects, config, options, ranks, run_dir)
                opened = True
        except BaseException as error:
            if opened:  # a Ctrl-C was held back, and the caller gets no pilot to close
                self.close(error)
            release_interrupt_handler(self)
            if not options.resume and ranks.rank == 0:
                _forget_unstarted_run(run_dir)
            run_folder.release(run_dir)
            raise

    def _open(
        self,
        objects: TrainingObjects,
        config: Config,
        options: RunOptions,
        ranks: Ranks,
        run_dir: Path,
    ) -> None:
        """Resumes, writes the start record, hooks the optimizer and starts the monitor thread."""
        in_trial = run_kinds.in_trial()
        if objects.deepspeed is not None:
            loaded = take_loaded_state(objects.deepspeed)
            options.saved = options.saved or loaded
        kind = run_kinds.kind_of_run(objects, ranks, in_trial)
        config = narrowed(config, kind)
        if job := Job.current():
            config = for_restarts(config)
        self.monitored = sorted({"val_loss", config.monitor[0]} - {"loss"})
        self._oom_advice, self._resumes = options.oom_advice, options.resume
        self.recorder = recorder = Recorder(run_dir, config, ranks.rank, in_trial)
        recorder.resumes_own_checkpoint = options.resumes_own_checkpoint
        if kind == "private":
            recorder.keep_private()
        layout = RankLayout(objects, ranks)
        changes = WeightChanges(objects, recorder.warn)
        snapshots = SnapshotManager(objects, ranks, config, run_dir, recorder.warn, changes.forget)
        files = CheckpointFiles(snapshots, layout, recorder, config.checkpoint.keep)
        self.resumer = resumer = Resumer(config, options, files, changes.writes, recorder)
        if job and job.attempt:
            resumer.start.setup["restarts"] = job.attempt

        sources = CommandSources(config, recorder, ranks.rank)  # so that a sender waits for us
        with recorder.guarded("the display"):
            recorder.protection = snapshots.describe_protection()
        # No tracker's run is begun before it is known whether this one is private.
        undecided = resumer.awaits_state or (kind != "private" and run_kinds.may_become_private())
        undecided |= options.may_get_engine and deepspeed_engines.is_launched()
        open_journal = recorder.open_when_needed if undecided else recorder.open
        open_journal(resumer.start, options.tracker_runs)
        patching.report_failures(recorder.warn)

        ending = Ending(files.weights, recorder)
        controller = Controller(
            resumer.engine, resumer.start.step, snapshots, layout, changes, recorder, ending
        )
        will_resume = options.resumes_own_checkpoint
        checkpointer = Checkpointer(controller, files, resumer.checkpoint, will_resume)
        steering = Steering(sources, config, kind, controller, checkpointer)
        self.updates = updates = UpdatePath(
            controller, checkpointer, steering, options.total_steps, self.close
        )
        recorder.measure_chance_loss(objects)
        self.managed_step = ManagedStep(updates)
        self.listeners: list[Any] = [JoinFollower(updates)]  # closed with the hooks
        if not config.dry_run:
            checkpointer.watch_sigterm(options.resume or "checkpoint" in config.model_fields_set)
        self._late_errors = LateErrorWatch(objects, config, recorder)
        ranks.prepare_for_restart()
        total_steps = resumer.start.setup["total_steps"]
        self.monitor = Monitor(updates, total_steps, self.close, self._leave_to_parent)

    def close(self, error: BaseException | None = None) -> None:
        """Ends the run, once. `error` is what ended it, if anything did."""
        if self.closed:
            return
        updates, best_weights = self.updates, None
        may_save, controller = self.successor is None, updates.controller
        torn = updates.hooks.mid_update or controller.torn_step == controller.steps
        if updates.hooks.mid_update:
            updates.hooks.abandon()
        with InterruptHold():
            self._stop_watching()
            try:
                resources, advice = self.monitor.resources, self._oom_advice
                best_weights = shut_down(updates, resources, error, may_save, torn, advice)
                self._late_errors.run_closed(updates.checkpointer, error, may_save and not torn)
            finally:
                self._keep_results_only(best_weights)
            if updates.checkpointer.sigterm.pass_on() and error is None:
                raise Terminated

    def withdraw(self, reason: str) -> None:
        """Takes back a run that has made no update, so that another can open in its folder."""
        updates = self.updates
        self.recorder.withdraw()
        self._stop_watching()
        updates.changes.writes.close()
        self.monitor.resources.release("finished", reason)
        updates.ranks.close()
        if not self._resumes and updates.ranks.rank == 0:
            _forget_unstarted_run(self.recorder.run_dir)

    def _stop_watching(self) -> None:
        self._unhook()
        self.monitor.stop()
        self.updates.steering.close()

    def _unhook(self) -> None:
        self.closed = True
        self.updates.unhook()
        patching.stop_reporting(self.recorder.warn)
        release_interrupt_handler(self)
        for listener in self.listeners:
            listener.close()

    def _keep_results_only(self, best_weights: dict[str, Any] | None) -> None:
        """Keeping a closed pilot must not keep the model's memory on the device."""
        updates, state = self.updates, None
        with contextlib.suppress(Exception):  # a user's detector; `state_dict` then says so
            state = self.resumer.state_dict(updates)
        controller, epoch = updates.controller, updates.checkpointer.position.epoch
        stopped, gave_up = controller.stop_reason is not None, controller.engine.gave_up
        self.results = Results(controller.steps, epoch, stopped, gave_up, state, best_weights)
        del self.updates, self.resumer, self.managed_step, self.monitor, self.listeners
        self.pilot = None
        while self.on_close:
            self.on_close.pop()()

    def _leave_to_parent(self) -> None:
        """In a forked child: its copy of the model trains on, unseen by the parent's run."""
        self.in_forked_child = True
        self.recorder.leave_to_parent()
        self._unhook()


def _forget_unstarted_run(run_dir: Path) -> None:
    """Removes the records of a new run whose `wrap` failed, so that `wrap` can be called again."""
    for name in (journal.FILE_NAME, OVERVIEW_FILE, sync_state.FILE_NAME):
        with contextlib.suppress(OSError):
            (run_dir / name).unlink()
