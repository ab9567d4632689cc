"""`wrap`, and the `Pilot` that it returns: one guarded run, from its start record to its end."""

import contextlib
import copy
import dataclasses
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, Self, TypeVar

from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from autopilot import journal
from autopilot._torch import patching
from autopilot.attempts import Job
from autopilot.backends import deepspeed_engines
from autopilot.backends.deepspeed_checkpoints import EngineCheckpoints, take_loaded_state
from autopilot.config.loading import ConfigSource, load_config, narrowed, restarting_on_hang
from autopilot.config.model import Config
from autopilot.diagnostics.sandbox import in_sandbox
from autopilot.distributed.layout import RankLayout
from autopilot.distributed.ranks import Ranks
from autopilot.errors import AutopilotError, TrainingStopped
from autopilot.journal.io import LOCK_FILE
from autopilot.loop import optimizers, run_kinds
from autopilot.loop.batches import JoinFollower, iterate_batches
from autopilot.loop.checkpoints import Checkpointer, CheckpointFiles
from autopilot.loop.controller import Controller
from autopilot.loop.final_weights import Ending
from autopilot.loop.late_errors import LateErrorWatch
from autopilot.loop.monitor import Monitor
from autopilot.loop.operator_commands import CommandSources, Steering
from autopilot.loop.pilot_step import ManagedStep
from autopilot.loop.recorder import Recorder
from autopilot.loop.resume import Resumer, RunOptions
from autopilot.loop.shutdown import shut_down
from autopilot.loop.update import UpdatePath, guards_of
from autopilot.loop.weight_changes import WeightChanges
from autopilot.records import Decision, is_validation_metric
from autopilot.signals import (
    InterruptHold,
    Terminated,
    keep_interrupt_handler,
    release_interrupt_handler,
)
from autopilot.state import run_folder
from autopilot.state.host_memory import host_copy
from autopilot.state.objects import TrainingObjects
from autopilot.state.snapshots import SnapshotManager
from autopilot.trackers import sync_state
from autopilot.views.overview import OVERVIEW_FILE
from autopilot.views.report import Summary

Batch = TypeVar("Batch")

_open_pilots: list["weakref.ref[Pilot]"] = []  # in the order in which they were opened


def wrap(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    scheduler: Any = None,
    *,
    scaler: GradScaler | None = None,
    config: ConfigSource = None,
    run_dir: str | os.PathLike[str] | None = None,
    state: Mapping[str, Any] | None = None,
    resume: bool = False,
    total_steps: int | None = None,
) -> "Pilot":
    """Hooks the optimizer and the scaler in place, and starts to guard and log the run.

    Args:
        optimizer: one, or a list of those that train the model together.
        scheduler: one, or a list.
        config: a YAML path, a dict or a `Config`. None means the default policies.
        run_dir: by default a new folder under ./autopilot-runs.
        state: more objects with `state_dict` and `load_state_dict`, such as an EMA or a loader.
        resume: go on from `run_dir`'s newest good checkpoint, if it has one.
        total_steps: the planned number of updates, for the ETA.
    """
    if total_steps is not None and not (hasattr(total_steps, "__index__") and total_steps > 0):
        raise AutopilotError(f"total_steps must be a whole number above 0, not {total_steps!r}")
    objects = TrainingObjects.of(model, optimizer, scheduler, scaler, state)
    options = RunOptions(run_dir, resume, total_steps and int(total_steps))
    return Pilot.of_script(objects, config, options)


class _Results(NamedTuple):
    """What a closed pilot keeps in place of the model and the optimizer."""

    steps: int
    epoch: int
    should_stop: bool
    gave_up: bool
    state: dict[str, Any] | None  # None where it could not be read
    best_weights: dict[str, Any] | None


class Pilot:
    """The user's handle on a guarded run. `autopilot.wrap` makes it."""

    @classmethod
    def of_script(cls, objects: TrainingObjects, source: ConfigSource, options: RunOptions) -> Self:
        """For `wrap`, which a script may call before `deepspeed.initialize`."""
        options.may_get_engine = objects.deepspeed is None and deepspeed_engines.is_imported()
        pilot = cls(
            objects, load_config(source, objects.lacks(), objects.backend.clip_norm), options
        )
        if options.may_get_engine:
            follow = partial(pilot._follow_engine, source, options)
            pilot._listeners.append(deepspeed_engines.EngineWait(objects.optimizer, follow))
        return pilot

    def __init__(self, objects: TrainingObjects, config: Config, options: RunOptions) -> None:
        for guard in guards_of(objects.optimizer):
            if guard.make_way is not None:
                guard.make_way()
        if guards_of(objects.optimizer):
            raise AutopilotError("this optimizer is already wrapped; close its pilot first")
        self.closed = False
        self.on_close: list[Callable[[], None]] = []  # for autopilot's own integrations
        self._results: _Results | None = None
        self._successor: Pilot | None = None  # of the same model, which took this optimizer over
        self._in_forked_child = False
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
            config = restarting_on_hang(config)
        self._monitored = sorted({"val_loss", config.monitor[0]} - {"loss"})
        self._oom_advice = options.oom_advice
        self._recorder = recorder = Recorder(run_dir, config, ranks.rank, in_trial)
        recorder.resumes_own_checkpoint = options.resumes_own_checkpoint
        if kind == "private":
            recorder.keep_private()
        layout = RankLayout(objects, ranks)
        changes = WeightChanges(objects, recorder.warn)
        snapshots = SnapshotManager(objects, ranks, config, run_dir, recorder.warn, changes.forget)
        files = CheckpointFiles(snapshots, layout, recorder, config.checkpoint.keep)
        self._resumer = resumer = Resumer(config, options, files, changes.writes, recorder)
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
        self._updates = updates = UpdatePath(
            controller, checkpointer, steering, options.total_steps, self.close
        )
        recorder.measure_chance_loss(objects)
        self._managed_step = ManagedStep(updates)
        self._listeners: list[Any] = [JoinFollower(updates)]
        if not config.dry_run:
            checkpointer.watch_sigterm(options.resume or "checkpoint" in config.model_fields_set)
        if objects.deepspeed is not None:
            self._listeners.append(EngineCheckpoints(objects.deepspeed, self, recorder.warn))
        self._late_errors = LateErrorWatch(objects, config, recorder)
        ranks.prepare_for_restart()
        total_steps = resumer.start.setup["total_steps"]
        self._monitor = Monitor(updates, total_steps, self.close, self._leave_to_parent)
        self._share_run_with_older_pilots()

    @property
    def _run(self) -> "Pilot":
        """The pilot that answers for this one: itself, unless another took its optimizer over."""
        return self._successor or self

    # Where the run stands.

    @property
    def steps(self) -> int:
        """Updates attempted so far. A rollback never rewinds it."""
        run = self._run
        return run._results.steps if run._results else run._updates.controller.steps

    @property
    def epoch(self) -> int:
        """Training passes through `batches` that have finished. A resume restores it."""
        run = self._run
        return run._results.epoch if run._results else run._updates.checkpointer.position.epoch

    @property
    def should_stop(self) -> bool:
        """True once a policy has stopped the run, or autopilot has given up on it."""
        run = self._run
        if run._results:
            return run._results.should_stop
        return run._updates.controller.stop_reason is not None

    @property
    def gave_up(self) -> bool:
        """True where the stop came because a fault could not be repaired."""
        run = self._run
        return run._results.gave_up if run._results else run._updates.controller.engine.gave_up

    @property
    def decisions(self) -> list[Decision]:
        return list(self._run._recorder.decisions)

    @property
    def run_dir(self) -> Path:
        return self._run._recorder.run_dir

    def summary(self) -> Summary:
        """Best validation loss, final loss, mean step time, warnings and interventions."""
        return self._run._recorder.summary()

    def best_state_dict(self) -> dict[str, Any] | None:
        """A copy of the model's state dict at its best validation, also after `close`.

        It is None before the first validation.
        """
        run = self._run
        if run._results:
            return copy.deepcopy(run._results.best_weights)
        best = run._updates.checkpointer.files.weights.best_state_dict()
        return best and dict(host_copy(best))

    def state_dict(self) -> dict[str, Any]:
        """The step count, cuts, clip, micro-batch, limits and baseline, for your own checkpoints.

        It holds no weights, and loads with `weights_only=True`.
        """
        run = self._run
        if run._results is None:
            return run._resumer.state_dict(run._updates)
        if run._results.state is None:
            raise AutopilotError("this run's state could not be read when it was closed")
        return copy.deepcopy(run._results.state)

    # What the loop reports, or hands over.

    @property
    def updates(self) -> UpdatePath:
        """The open run's inner workings, for autopilot's own integrations. Raises once closed."""
        run = self._run
        if run._in_forked_child:
            raise AutopilotError("this pilot is the parent process's; call autopilot.wrap here")
        if run.closed:
            raise AutopilotError("this pilot is closed; call autopilot.wrap again")
        return run._updates

    def observe(self, /, **metrics: Any) -> None:
        """Reports numbers or scalar tensors.

        They go with the next update, averaged if reported several times. A call with a validation
        metric (`val_*`, `eval_*`, or one that a policy reads, without `loss`) is judged at once.
        """
        updates = self.updates
        if in_sandbox():
            return
        if "loss" not in metrics:
            updates.heartbeat.beats += 1
            watched = updates.controller.engine.watched_metrics
            if any(name in watched or is_validation_metric(name) for name in metrics):
                updates.add_validation(metrics)
            else:
                updates.meter.training.add(metrics)
            return
        validation = {}
        if len(metrics) > 1:
            validation = {name: metrics.pop(name) for name in self._monitored if name in metrics}
        updates.meter.training.add(metrics)
        updates.meter.loss_capture.leave_counting_to_loop()
        updates.count_batch()
        if validation:
            updates.add_validation(validation)

    def step(
        self,
        loss_fn: Callable[[Batch], Tensor],
        batch: Batch,
        *,
        weight: Callable[[Batch], Any] | None = None,
    ) -> Tensor:
        """Zeroes the gradients, runs forward and backward, clips and updates.

        The loss of `loss_fn(batch)` is returned detached. When memory runs out the batch is split,
        if its loss is measured to add up over rows. For a mean, `weight(part)` gives each part's
        share: its number of tokens, say. The default is its number of rows.
        """
        self.updates.raise_if_stopped()
        return self._run._managed_step.run(loss_fn, batch, weight)

    def batches(self, iterable: Iterable[Batch]) -> Iterator[Batch]:
        """Yields the batches, shows progress, writes checkpoints, and ends early after a stop."""
        try:
            yield from iterate_batches(self.updates, iterable)
        except SystemExit as exit_:
            self._run.close(exit_)
            raise

    @contextlib.contextmanager
    def long_phase(self) -> Iterator[None]:
        """Declares a stretch, such as an export or an upload, that is not a hang however long."""
        if self._run.closed:
            yield
            return
        heartbeat, meter = self.updates.heartbeat, self.updates.meter
        heartbeat.long_phases += 1
        try:
            yield
        finally:
            heartbeat.long_phases -= 1
            heartbeat.beats += 1
            meter.restart_clock()

    def expect_change(self, reason: str = "") -> None:
        """Says that you are changing the weights, the data or the loss on purpose.

        Call it just before or just after the change. The baseline and the best validation start
        again, and no rollback goes back past this point. With several ranks, one call is enough.
        """
        changes = self.updates.changes
        if not in_sandbox():
            changes.expect(str(reason))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a `state_dict()`. Call it on every rank, after loading the weights."""
        updates = self.updates
        self._run._resumer.load_state_dict(updates, state)

    # How the run ends.

    def close(self, error: BaseException | None = None) -> None:
        """Removes every hook, and flushes within `close_seconds`. It also runs at exit.

        `error` is what ended the run, if anything did.
        """
        if self.closed:
            return
        updates, best_weights = self._updates, None
        may_save, controller = self._successor is None, updates.controller
        torn = updates.hooks.mid_update or controller.torn_step == controller.steps
        if updates.hooks.mid_update:
            updates.hooks.abandon()
        with InterruptHold():
            self._unhook()
            self._monitor.stop()
            updates.steering.close()
            try:
                resources, advice = self._monitor.resources, self._oom_advice
                best_weights = shut_down(updates, resources, error, may_save, torn, advice)
                self._late_errors.run_closed(updates.checkpointer, error, may_save and not torn)
            finally:
                self._keep_results_only(best_weights)
            if updates.checkpointer.sigterm.pass_on() and error is None:
                raise Terminated

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        self.close(error)
        return isinstance(error, TrainingStopped) and not error.gave_up and self.should_stop

    def _unhook(self) -> None:
        self.closed = True
        self._updates.unhook()
        patching.stop_reporting(self._recorder.warn)
        release_interrupt_handler(self)
        for listener in self._listeners:
            listener.close()

    def _keep_results_only(self, best_weights: dict[str, Any] | None) -> None:
        """Keeping a closed pilot must not keep the model's memory on the device."""
        updates, state = self._updates, None
        with contextlib.suppress(Exception):  # a user's detector; `state_dict` then says so
            state = self._resumer.state_dict(updates)
        controller, epoch = updates.controller, updates.checkpointer.position.epoch
        stopped, gave_up = controller.stop_reason is not None, controller.engine.gave_up
        self._results = _Results(controller.steps, epoch, stopped, gave_up, state, best_weights)
        del self._updates, self._resumer, self._managed_step, self._monitor, self._listeners
        while self.on_close:
            self.on_close.pop()()

    def _leave_to_parent(self) -> None:
        """In a forked child: its copy of the model trains on, unseen by the parent's run."""
        self._in_forked_child = True
        self._recorder.leave_to_parent()
        self._unhook()

    @contextlib.contextmanager
    def _follow_engine(
        self, source: ConfigSource, options: RunOptions, engine: Any
    ) -> Iterator[None]:
        """Surrounds `deepspeed.initialize`, after which the run opens anew on its engine."""
        updates, given = self._updates, self._updates.objects
        if updates.highest_step is not None:
            raise AutopilotError("close this optimizer's pilot before deepspeed.initialize")
        updates.hooks.remove()  # DeepSpeed may step the optimizer once, to make its state
        try:
            yield
            objects = TrainingObjects.of(engine, None, given.scheduler, None, given.state)
            config = load_config(source, objects.lacks(), objects.backend.clip_norm)
        except Exception as error:
            self.close(error)
            raise
        self._reopen(objects, config, dataclasses.replace(options, may_get_engine=False))

    def _reopen(self, objects: TrainingObjects, config: Config, options: RunOptions) -> None:
        """Takes back a run that has made no update, and opens another in its folder."""
        updates, first_dir = self._updates, self.run_dir
        options.run_dir = first_dir
        self._recorder.withdraw()
        self._unhook()
        self._monitor.stop()
        updates.steering.close()
        updates.changes.writes.close()
        self._monitor.resources.release("finished", "went on under DeepSpeed")
        updates.ranks.close()
        if not options.resume and updates.ranks.rank == 0:
            _forget_unstarted_run(first_dir)
        Pilot.__init__(self, objects, config, options)
        if self.run_dir != first_dir:  # made before this rank knew of the others
            with contextlib.suppress(OSError):
                (first_dir / LOCK_FILE).unlink()
                first_dir.rmdir()

    def _take_over(self, later: "Pilot") -> None:
        """Guards the optimizer of a later pilot of the same model too, and closes that one."""
        mine, theirs = self._updates, later._updates
        obstacle = optimizers.obstacle_to_sharing(mine.controller, theirs.controller)
        if obstacle is None and theirs.in_batches:
            obstacle = "the later pilot runs the batches"
        if obstacle is not None:
            mine.recorder.warn(
                f"another pilot's optimizer trains this model too, but {obstacle}, so each is "
                "rolled back on its own; wrap(model, [one, other]) guards them together"
            )
            return
        mine.objects.add_optimizer(theirs.objects)
        files = mine.checkpointer.files
        if files.awaits_optimizers:  # the checkpoint that was resumed has its state
            mine.snapshots.train_state.refresh()
            files.load_newest()
        else:
            mine.snapshots.absorb(theirs.snapshots)
        theirs.recorder.set_status("finished", f"went on as a part of {self.run_dir}")
        later._successor = self
        self.on_close, later.on_close = self.on_close + later.on_close, []
        later.close()
        mine.add_optimizer(theirs.objects.optimizer)

    def _share_run_with_older_pilots(self) -> None:
        """Lets an open pilot of the same model take this optimizer over, if they share a loss."""
        model = self._updates.objects.model
        alive = [pilot for held in _open_pilots if (pilot := held()) and not pilot.closed]
        alive = [pilot for pilot in alive if pilot is not self]  # it may have been reopened
        _open_pilots[:] = map(weakref.ref, [*alive, self])
        if not (older := [pilot for pilot in alive if pilot._updates.objects.model is model]):
            return
        controllers = [pilot._updates.controller for pilot in (self, *older)]
        self._listeners.append(
            optimizers.SharedLossWatch(controllers, lambda index: older[index]._take_over(self))
        )
        checkpointer = older[0]._updates.checkpointer
        if checkpointer.files.awaits_optimizers and older[0].steps == checkpointer.resumed_step:
            older[0]._take_over(self)  # it has just resumed a checkpoint of more optimizers


def _forget_unstarted_run(run_dir: Path) -> None:
    """Removes the records of a new run whose `wrap` failed, so that `wrap` can be called again."""
    for name in (journal.FILE_NAME, OVERVIEW_FILE, sync_state.FILE_NAME):
        with contextlib.suppress(OSError):
            (run_dir / name).unlink()
