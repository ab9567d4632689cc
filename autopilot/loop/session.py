"""One wrapped run, from its start record to its end record."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from autopilot import journal
from autopilot._torch.wrappers import members_of
from autopilot.config.model import Config
from autopilot.diagnostics.sandbox import in_sandbox
from autopilot.distributed.ranks import Ranks
from autopilot.errors import AutopilotError
from autopilot.loop import siblings
from autopilot.loop.assembly import assemble
from autopilot.loop.background import Background
from autopilot.loop.batch_loop import Batch, BatchLoop
from autopilot.loop.checkpointer import Checkpointer
from autopilot.loop.closed_session import ClosedSession
from autopilot.loop.hooks import UpdateHooks, listeners_of, refuse_if_wrapped
from autopilot.loop.idle_counter import IdleCounter
from autopilot.loop.join_follower import JoinFollower
from autopilot.loop.joining import obstacle_to_joining, take_over
from autopilot.loop.launched import LaunchedSession
from autopilot.loop.managed_step import ManagedStep
from autopilot.loop.microbatch import LossFn
from autopilot.loop.optimizer_turns import OptimizerTurns
from autopilot.loop.options import SessionOptions
from autopilot.loop.saved_state import load_state, save_state
from autopilot.loop.shutdown import Shutdown
from autopilot.loop.signals import InterruptHold, find_interrupting_signals
from autopilot.loop.snapshot_tests import BatchLoss
from autopilot.loop.splitting import Weight, count_rows
from autopilot.loop.update_types import Update
from autopilot.records import Decision, is_validation_metric
from autopilot.state import run_folder
from autopilot.state.objects import TrainingObjects
from autopilot.trackers import sync_state
from autopilot.views.overview import OVERVIEW_FILE
from autopilot.views.report import Summary


class Session:
    """A run under autopilot, as `Pilot`, the trainers' callbacks and the optimizer's hooks use it.

    The optimizer's hooks refer to the session, so it lives for as long as the optimizer does,
    whether or not the user keeps the pilot.
    """

    def __init__(self, objects: TrainingObjects, config: Config, options: SessionOptions) -> None:
        for holder in listeners_of(objects.optimizer):
            if isinstance(holder, Session) and holder.launched is not None:
                holder.launched.make_way()
        refuse_if_wrapped(objects.optimizer)
        self.launched: LaunchedSession | None = None  # set where `autopilot run` has opened it
        self.objects, self._config = objects, config
        self.closed = False
        self.successor: Session | None = None  # the session that has taken its optimizer over
        # Each is called at the end of `close`, with what its owner should keep in place of this.
        self.close_listeners: list[Callable[[ClosedSession], None]] = []
        self._in_forked_child = False
        ranks = Ranks()
        self.world_size = ranks.size
        self.run_dir: Path = ranks.run_on_rank0(
            lambda: run_folder.claim(options.run_dir, options.resume)
        )
        opened = False
        find_interrupting_signals()
        try:
            with InterruptHold():
                self._open(objects, config, options, ranks)
                opened = True
        except BaseException as error:
            if opened:  # a Ctrl-C was held back, and the caller gets no pilot to close
                self.close(error)
            if not options.resume and ranks.rank == 0:
                _forget_unstarted_run(self.run_dir)
            run_folder.release(self.run_dir)
            raise

    def _open(
        self, objects: TrainingObjects, config: Config, options: SessionOptions, ranks: Ranks
    ) -> None:
        self._parts = parts = assemble(objects, config, options, ranks, self.run_dir)
        self._controller, self._cycle, self._meter = parts.controller, parts.cycle, parts.meter
        self._recorder, self._heartbeat = parts.recorder, parts.heartbeat
        self._schedule = parts.checkpoint_schedule
        self._monitored = sorted({"val_loss", config.monitor[0]} - {"loss"})
        self._idle = IdleCounter(config, self._report_idle)
        self._checkpointer = checkpointer = Checkpointer(parts, config, options)
        self._batch_loop = BatchLoop(parts, checkpointer, self._idle, self._between_updates)
        self._hooks = UpdateHooks(objects, self, parts.cycle)
        parts.meter.start(self._count_batch)
        parts.recorder.measure_chance_loss(objects)
        self._managed_step = ManagedStep(parts, self._hooks, checkpointer, config.dry_run)
        self._turns = OptimizerTurns(parts) if members_of(objects.optimizer)[1:] else None
        self._join_follower = JoinFollower(parts, self._between_updates)
        if config.checkpoint.on_sigterm and not config.dry_run:
            parts.sigterm.install(options.resume or "checkpoint" in config.model_fields_set)
        ranks.prepare_for_restart()
        self._background = background = Background(parts, config)
        self._shutdown = Shutdown(parts, checkpointer, background.resources, options.oom_advice)
        background.start(self)
        older = siblings.register(self)
        self._sibling_watch = siblings.SiblingWatch(self, older) if older else None
        if older and older[0].awaits_optimizers:
            older[0].join(self)

    # Where the run stands.

    @property
    def steps(self) -> int:
        return self._controller.steps

    @property
    def epoch(self) -> int:
        return self._parts.position.epoch

    @property
    def watched_metrics(self) -> frozenset[str]:
        """The user's metrics that the policies read. An operator's new policies can change them."""
        return frozenset(self._controller.watched_metrics)

    @property
    def should_stop(self) -> bool:
        return self._controller.stop_reason is not None

    @property
    def gave_up(self) -> bool:
        return self._controller.gave_up

    @property
    def micro_batch(self) -> int | None:
        return self._controller.micro_batch

    @property
    def decisions(self) -> list[Decision]:
        return list(self._recorder.decisions)

    def summary(self) -> Summary:
        return self._recorder.summary()

    @property
    def awaits_optimizers(self) -> bool:
        """Whether it has just resumed a checkpoint of more optimizers than it was given."""
        files, step = self._parts.checkpoint_files, self._parts.checkpoint_step
        return files.awaits_optimizers and self.steps == step

    def best_state_dict(self) -> dict[str, Any] | None:
        if self.closed:
            return copy.deepcopy(self._shutdown.best_weights)
        return self._parts.final_weights.best_state_dict()

    def state_dict(self) -> dict[str, Any]:
        return save_state(self._parts, self._config)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._refuse_if_closed()
        load_state(self._parts, state)

    def raise_if_stopped(self) -> None:
        if (reason := self._controller.stop_reason) is not None:
            self._cycle.discard_batch()  # the loop may have run another forward pass
            raise self._parts.ending.error(reason, self.gave_up)

    def mark_launched(self, close: Callable[[], None]) -> LaunchedSession:
        """For `autopilot run`. `close` is called if the script wraps the optimizer itself."""
        self.launched = LaunchedSession(self._parts, close)
        self._shutdown.always_saves_best = True
        return self.launched

    def join(self, other: "Session") -> None:
        """Takes over the optimizer of a later session of the same model, and closes it."""
        obstacle = obstacle_to_joining(self.objects, other.objects, self._config, other._config)
        if obstacle is None and other._batch_loop.training:
            obstacle = "the later pilot runs the batches"
        if obstacle is not None:
            self.warn(
                f"another pilot's optimizer trains this model too, but {obstacle}, so each is "
                "rolled back on its own; wrap(model, [one, other]) guards them together"
            )
            return
        take_over(self._parts, other._parts)
        other._recorder.set_status("finished", f"went on as a part of {self.run_dir}")
        other.successor = self
        self.close_listeners += other.close_listeners
        other.close_listeners = []
        other.close()
        self._hooks.add(other.objects.optimizer)
        self._turns = self._turns or OptimizerTurns(self._parts)

    # What the loop or the trainer reports.

    def observe(self, metrics: dict[str, Any]) -> None:
        """Sorts what `Pilot.observe` is given into training and validation metrics."""
        self._refuse_if_closed()
        if in_sandbox():
            return
        if "loss" not in metrics:
            self._heartbeat.beats += 1
            if any(
                name in self._controller.watched_metrics or is_validation_metric(name)
                for name in metrics
            ):
                self._validate(metrics)
            else:
                self.add_metrics(metrics)
            return
        validation = {}
        if len(metrics) > 1:
            validation = {name: metrics.pop(name) for name in self._monitored if name in metrics}
        self._meter.training.add(metrics)
        self._meter.loss_capture.leave_counting_to_loop()
        self._count_batch()
        if validation:
            self._validate(validation)

    def expect_change(self, reason: str) -> None:
        self._refuse_if_closed()
        if not in_sandbox():
            self._parts.weight_changes.expect(reason)

    def offer_batch(self, loss: BatchLoss, batch: Any) -> None:
        self._cycle.offer_batch(loss, batch)

    def add_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Adds training metrics to the next update."""
        self._meter.training.add(metrics)

    def validate_on_all_ranks(self, metrics: Mapping[str, Any]) -> None:
        with InterruptHold():
            self._parts.validations.add_on_all_ranks(metrics)

    def count_rows(self, batch: Any) -> None:
        self._meter.count_rows(count_rows(batch))

    def report_oom(self, facts: dict[str, Any]) -> None:
        self._cycle.report_oom(facts)

    def discard_batch(self) -> None:
        self._cycle.discard_batch()

    def note_foreign_update(self) -> None:
        """Another optimizer has used the batches so far, so they have not gone to waste."""
        self._idle.updated()

    def heartbeat(self) -> None:
        """Tells the watchdog that the loop is making progress."""
        self._heartbeat.beats += 1

    @contextlib.contextmanager
    def long_phase(self) -> Iterator[None]:
        self._heartbeat.long_phases += 1
        try:
            yield
        finally:
            self._heartbeat.long_phases -= 1
            self._heartbeat.beats += 1
            self._meter.restart_clock()

    def warn(self, message: str) -> None:
        self._recorder.warn(message)

    def leave_progress_to_trainer(self) -> None:
        self._recorder.leave_progress_to_trainer()

    # The parts of the loop that the user can hand over.

    def step(self, loss_fn: LossFn, batch: Any, weight: Weight) -> Tensor:
        self._refuse_if_closed()
        self.raise_if_stopped()
        if not self._batch_loop.training:
            self._between_updates()
            self.count_rows(batch)
        self._idle.updated()
        return self._managed_step.run(loss_fn, batch, weight)

    def batches(self, iterable: Iterable[Batch]) -> Iterator[Batch]:
        self._refuse_if_closed()
        try:
            yield from self._batch_loop.iterate(iterable)
        except SystemExit as exit_:
            self.close(exit_)
            raise

    # Called by the optimizer's hooks.

    def allows_update(self, optimizer: Optimizer, scale: Tensor | None, scaled: bool) -> bool:
        if self._turns is None:
            return self._check_update(scale, scaled)
        return self._turns.allows_step(optimizer, scale, scaled, self._check_update)

    def _check_update(self, scale: Tensor | None, scaled: bool) -> bool:
        if self._controller.stop_reason is not None:
            self.raise_if_stopped()
        # Without `batches`, the start of an update stands for the end of the one before.
        steps = self._controller.steps
        if steps and not self._batch_loop.training and self._schedule.may_be_due(steps):
            self._between_updates()
        self._idle.updated()
        return self._cycle.check_update(scale, scaled) is Update.APPLY

    # Called by the monitor thread.

    def poll(self) -> None:
        self._background.poll()

    def close(self, error: BaseException | None = None) -> None:
        """Removes every hook and ends the run. `error` is what ended it, if anything did."""
        if self.closed:
            return
        mid_update = self._hooks.mid_update
        self._hooks.abandon()
        with InterruptHold():
            self._unhook()
            self._background.stop()
            try:
                self._shutdown.run(error, may_save=not mid_update and self.successor is None)
            finally:
                self._hand_over_results()

    def leave_to_parent(self) -> None:
        """In a forked child: its copy of the model trains on, unseen by the parent's run."""
        self._in_forked_child = True
        self._recorder.leave_to_parent()
        self._unhook()
        self._parts.diagnoses.close()

    def _unhook(self) -> None:
        self.closed = True
        self._hooks.remove()
        self._meter.close()
        self._parts.checks.close()
        self._cycle.nan_probe.close()
        for listener in (self._turns, self._sibling_watch, self._join_follower):
            if listener is not None:
                listener.close()

    def _hand_over_results(self) -> None:
        state = None
        with contextlib.suppress(Exception):  # a user's detector; `state_dict` then says so
            state = self.state_dict()
        results = ClosedSession(
            run_dir=self.run_dir,
            steps=self.steps,
            epoch=self.epoch,
            should_stop=self.should_stop,
            gave_up=self.gave_up,
            summary=self._recorder.summary,
            final_decisions=self.decisions,
            final_state=state,
            best_weights=self._shutdown.best_weights,
        )
        while self.close_listeners:
            self.close_listeners.pop()(results)

    def _count_batch(self) -> None:
        self._heartbeat.beats += 1
        if not self._batch_loop.training:  # which counts its own
            self._idle.count()

    def _validate(self, metrics: Mapping[str, Any]) -> None:
        with InterruptHold():
            self._parts.validations.add(metrics)

    def _between_updates(self) -> None:
        if self.closed or self._cycle.ranks_joined:  # a checkpoint needs every rank's weights
            return
        try:
            self._checkpointer.between_updates()
        except SystemExit as exit_:
            self.close(exit_)
            raise

    def _report_idle(self, batches: int) -> None:
        self._controller.report("no_updates", {"batches": batches})

    def _refuse_if_closed(self) -> None:
        if self._in_forked_child:
            raise AutopilotError("this pilot is the parent process's; call autopilot.wrap here")
        if self.closed:
            raise AutopilotError("this pilot is closed; call autopilot.wrap again")


def _forget_unstarted_run(run_dir: Path) -> None:
    """Removes the records of a new run whose `wrap` failed, so that `wrap` can be called again."""
    for name in (journal.FILE_NAME, OVERVIEW_FILE, sync_state.FILE_NAME):
        with contextlib.suppress(OSError):
            (run_dir / name).unlink()
