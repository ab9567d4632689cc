"""The path of one update, from the optimizer's hook to the clip, in the order in which it runs.

`allows_update` is asked before each `optimizer.step()`. It measures the update, lets the ranks
agree on the numbers, has the engine decide, and clips. `enter_update` and `exit_update` then
surround the optimizer's own code.
"""

import math
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from autopilot._torch.wrappers import members_of
from autopilot.backends import deepspeed_engines
from autopilot.distributed.layout import Replicas
from autopilot.distributed.step_metrics import CheckpointRequest, StepMetrics
from autopilot.engine.baseline import TIGHT_CLIP, moments
from autopilot.engine.overrides import GroupOverride
from autopilot.errors import AutopilotError
from autopilot.loop.checkpoints import Checkpointer
from autopilot.loop.controller import Controller, Update
from autopilot.loop.diagnosis import Attempt
from autopilot.loop.guarded import add_guard, remove_guard
from autopilot.loop.hangs import Heartbeat
from autopilot.loop.idle_batches import IdleBatches
from autopilot.loop.loaders.data_errors import RunDataErrors
from autopilot.loop.oom.reports import OomReport, RunRecovery
from autopilot.loop.operator_commands import Steering
from autopilot.loop.optimizers import OptimizerTurns
from autopilot.loop.restarts import report_deaths
from autopilot.loop.run_kinds import OPACUS
from autopilot.loop.snapshot_probes import BatchLoss, NanProbe
from autopilot.loop.validation import judge_validation
from autopilot.mistakes.base import LoopState
from autopilot.mistakes.runner import CheckRunner
from autopilot.records import Observation
from autopilot.state.objects import direction_of, refuse_engines


class UpdatePath:
    """Turns each update into an observation for the engine.

    The optimizer's hooks refer to it, and it refers to the pilot through `close_run`. So a run
    lives as long as its optimizer, whether or not the user keeps the pilot.
    """

    def __init__(
        self,
        controller: Controller,
        checkpointer: Checkpointer,
        steering: Steering,
        total_steps: int | None,
        close_run: Callable[[BaseException], None],
    ) -> None:
        self.controller, self.checkpointer, self.steering = controller, checkpointer, steering
        self.objects = objects = controller.objects
        self.ranks, self.snapshots = controller.ranks, controller.snapshots
        self.changes, self.buffers = controller.changes, self.snapshots.train_state.buffers
        self.meter, self.recorder = controller.meter, controller.recorder
        self._close_run = close_run
        # Set by `autopilot run`, whose run ends if the script wraps the optimizer itself.
        self.make_way: Callable[[], None] | None = None
        self.following = False  # this rank has run out of batches under DDP's `join()`
        self.ranks_joined = 0  # how many had, at the latest update

        config, warn = controller.engine.config, self.recorder.warn
        self._first_step = controller.steps + 1
        loop = LoopState(objects, self._first_step, total_steps, self.ranks.size)
        self.checks = CheckRunner(loop, config.guards, warn)
        self.heartbeat = Heartbeat()
        self.data = RunDataErrors(controller, self.heartbeat, checkpointer.sigterm)
        self._replicas = Replicas(objects, warn)
        self._nan_probe = NanProbe(objects, self.ranks, self.snapshots.store)
        self._lr_factor = 1.0  # in the update in hand, like the overrides below
        self._group_overrides: Mapping[str, GroupOverride] = {}
        self._overridden = False  # whether the optimizer's groups now carry those
        self._has_whole_norm = self.ranks.size == 1 or not objects.sharded
        self.idle = IdleBatches(controller)
        self._follows_path = config.guards("learning_rate")
        self._synced_events = 0
        self._highest_before: int | None = None

        self.memory = RunRecovery(controller)
        self.memory.on_inference = self.checks.before_inference
        self.hooks = objects.backend.hook_updates(self)
        add_guard(objects.optimizer, self)
        self.meter.start(self.count_batch)
        self._turns = OptimizerTurns(controller) if members_of(objects.optimizer)[1:] else None

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """Also guards an optimizer that has just been added to `objects`."""
        self.hooks.add(optimizer)
        add_guard(optimizer, self)
        self._turns = self._turns or OptimizerTurns(self.controller)

    def unhook(self) -> None:
        self.data.close()
        self.hooks.remove()
        self.memory.close()
        remove_guard(self.objects.optimizer)
        for part in (self.meter, self.checks, self._nan_probe, self.controller.diagnoses):
            part.close()
        if self._turns is not None:
            self._turns.close()

    # One update, from top to bottom.

    def allows_update(self, optimizer: Optimizer, scale: Tensor | None, scaled: bool) -> bool:
        """Whether `optimizer` may step.

        `scale` is the GradScaler's loss scale, and `scaled` says that the gradients still carry it.
        """
        if self._turns is None:
            return self._allows_new_update(scale, scaled)
        all_ranks_come = not self.ranks_joined
        check = self._allows_new_update
        return self._turns.allows_step(optimizer, scale, scaled, check, all_ranks_come)

    def _allows_new_update(self, scale: Tensor | None, scaled: bool) -> bool:
        if self.controller.stop_reason is not None:
            self.raise_if_stopped()
        # Without `pilot.batches`, the start of an update stands for the end of the one before.
        steps = self.controller.steps
        if steps and not self.in_batches and self.checkpointer.may_be_due(steps):
            self.between_updates()
        self.idle.end_count()
        return self.check_update(scale, scaled) is Update.APPLY

    def check_update(
        self, scale: Tensor | None, scaled: bool, attempt: Attempt | None = None
    ) -> Update | OomReport:
        """Decides on the update whose gradients are in place, and clips them if it goes ahead."""
        step, meter, writes = self.controller.steps + 1, self.meter, self.changes.writes
        self.heartbeat.beats += 1
        if self._nan_probe.armed:
            self._nan_probe.swap_out()
        if step == self._first_step:
            self._before_first_update(step)
        candidate = None if self.following else self.snapshots.candidate(step)
        checking = (
            step >= self.checks.due
            and not self.following
            and self.checks.before_read(step, scale is not None, meter.training.put)
        )
        update = Update.SKIP
        try:
            if self.following:
                reading = StepMetrics({}, joined=1.0)
            else:
                reading = meter.read(step, scale, scaled, candidate, writes.measure())
                rate, norm = reading.numbers["lr"], reading.numbers["grad_norm"]
                if written := writes.check(step, reading.weight_moves, rate, norm):
                    reading.facts["written"] = written
            if checking:
                self.checks.after_read(reading, self.ranks.rank)
            dead_layer = self._complete(step, reading, candidate is not None)
            if self.memory.needs_updates and (oom := self.memory.note_update(self.objects.outer)):
                reading.facts["oom"] = oom
            if self.ranks.size > 1:
                agreed = self.agree(reading, attempt)
                if not isinstance(agreed, StepMetrics):
                    return agreed
                reading = agreed
            elif "oom" in reading.facts and (instead := self.memory.settle(reading.facts)):
                self.buffers.restore()
                return instead
            if dead_layer is not None:
                reading.facts["dead_layer"] = dead_layer
            # The weights of ranks that have run out of batches are behind, so make no snapshot.
            snapshot_due = candidate is not None and not self.ranks_joined
            update = self._decide(step, reading, scale is not None, snapshot_due, attempt)
            return update
        finally:
            meter.end_update()
            self.memory.latest_call = None
            if self.controller.paired.offered:
                self.controller.paired.forget_batches()
            if checking:
                self.checks.end_update(applied=update is Update.APPLY)

    def _before_first_update(self, step: int) -> None:
        try:
            refuse_engines(self.objects.outer, [self.objects.optimizer])
            if self.objects.deepspeed is None:
                deepspeed_engines.refuse_mismatch(self.checkpointer.files.awaits_deepspeed)
        except AutopilotError as error:  # the verdict must know, even if the script catches it
            self.recorder.warn(str(error), unprotected="optimizer")
            raise
        self.heartbeat.thread = threading.get_ident()
        self.meter.follow_devices()
        self.snapshots.follow_devices()
        self.snapshots.retake_first(step - 1)
        report_deaths(self.controller)

    def _complete(self, step: int, reading: StepMetrics, snapshot_due: bool) -> str | None:
        """Adds what this rank knows besides the meter's numbers.

        Returns the layer with the most dead units, on the steps where those are sampled.
        """
        snapshots, diagnoses = self.snapshots, self.controller.diagnoses
        if self.data.waiting and self.ranks.size == 1:
            self.data.record(self.data.take_waiting(), step)
        if self.changes.has_facts:
            self.changes.add_facts(reading.facts)
        dead_layer = None
        if step >= diagnoses.sample_due and (dead := diagnoses.sample(step)):
            reading.numbers["dead_fraction"], dead_layer = dead
        updates = self.controller.engine.stats.loss_stats.steps_kept
        if updates >= self.changes.path.due and self._follows_path and not self.following:
            self.controller.add_path(updates, step, reading.facts)
        if snapshot_due:
            step_time = self.controller.usual_step_time() or reading.numbers["step_time"]
            reading.snapshot_interval = snapshots.schedule.interval(step, step_time)
            self._replicas.add_norm(reading)
        if snapshots.lost:
            reading.facts["lost_snapshots"] = snapshots.lost
        if self.steering.waiting or (OPACUS in sys.modules and self.steering.has_turned_private()):
            self.steering.offer(reading.facts)
        return dead_layer

    def agree(self, mine: StepMetrics, attempt: Attempt | None) -> StepMetrics | Update | OomReport:
        """All ranks' measurements of the update, or else the reason that it cannot go ahead."""
        merged, steps = self._merge_ranks(mine), self.controller.steps
        self.ranks_joined = int(merged.joined or 0)
        if self.ranks_joined == self.ranks.size:  # there is no update
            return Update.SKIP
        if self.ranks_joined and merged.validation:  # those ranks could not keep its weights
            self.recorder.write_unjudged(steps, merged.validation)
            merged.validation = {}
        instead: Update | OomReport | None = None
        validation = merged.validation
        if validation and judge_validation(self.controller, validation, attempt) is Update.SKIP:
            instead = Update.SKIP  # the gradients are of weights that have been replaced
        if "oom" in merged.facts and self.controller.stop_reason is None:
            instead = self.memory.settle(merged.facts) or instead
        if instead is not None:
            self.buffers.restore()
            return instead
        if not self.ranks_joined:
            self.meter.settle_layout(mine, merged, self.ranks)
        self._replicas.compare(merged)
        if not self._replicas.comparable:
            self.snapshots.store.stop_sharing()
        if merged.gradients_differ:
            self.checks.gradients_differ(steps + 1)
        return merged

    def _merge_ranks(self, mine: StepMetrics) -> StepMetrics:
        """The one collective of each update. What the ranks do not share is only logged."""
        controller = self.controller
        mine.checkpoint_request = self.checkpointer.own_request()
        if controller.local_events != self._synced_events:
            mine.facts["out_of_sync"] = True
        if self.data.waiting:
            mine.facts["data_errors"] = self.data.take_waiting()
        self.heartbeat.phase = "collective"
        merged = self.ranks.merge(mine)
        if merged.facts.pop("out_of_sync", False):
            self._synced_events = controller.copy_engine_from_rank0()
        self.heartbeat.phase = "loop"
        if "data_errors" in merged.facts:
            self.data.record(merged.facts.pop("data_errors"), controller.steps + 1)
        self.checkpointer.agreed_request = CheckpointRequest(int(merged.checkpoint_request or 0))
        if merged.validation:  # rare, and `overfitting` reads the other metrics too
            merged.validation |= _means(self.ranks.gather(mine.validation))
            mine.validation = {}
        self.recorder.write_unjudged(controller.steps + 1, mine.numbers)
        self.recorder.write_unjudged(controller.steps, mine.validation)
        return merged

    def _decide(
        self,
        step: int,
        reading: StepMetrics,
        under_scaler: bool,
        snapshot_due: bool,
        attempt: Attempt | None,
    ) -> Update:
        """Gives the engine a reading that all ranks share, and prepares the update if it is on."""
        controller, snapshots = self.controller, self.snapshots
        meter, facts = self.meter, reading.facts
        written = facts.pop("written", None)
        if change := facts.pop("expected", written):
            controller.report_change(change)
        if meter.loss_capture.active or "loss" not in reading.numbers:
            self._choose_loss(reading)
        if self._nan_probe.armed:
            self._nan_probe.add_result(reading, under_scaler)
        # Under `maximize=True`, a loop may report its objective, or the negation as a loss.
        if meter.may_maximize:
            sign = direction_of(self.objects.optimizer, self.objects.backend).sign
            if sign < 0 < meter.loss_capture.multiple:
                facts["maximize"] = True
        if step == self._first_step:
            controller.warn_of_missing_clip(reading.loop_clip_norm)
        measured = self.checks.take_measurements(facts) if facts else ()
        lr_factor, groups, clip_norm = controller.overrides_for(reading.numbers["lr"])
        self._lr_factor, self._group_overrides = lr_factor, groups
        seen = _step_observation(step, reading, lr_factor, clip_norm, under_scaler, snapshot_due)
        if reading.unfrozen:
            self.changes.writes.forget()
            snapshots.follow_unfreezing()

        update = controller.decide(seen, attempt)

        if "steer" in facts:
            self.steering.confirm()
        if "lost_snapshots" in facts:
            snapshots.note_losses(controller.engine.snapshot_steps)
        if snapshot_due:
            interval = int(reading.snapshot_interval or 0)
            snapshots.after_candidate(step, interval, controller.engine.snapshot_steps)
        for measurement in measured:
            check = Observation("check", step, time.time(), {}, measurement)
            if controller.decide(check, attempt) is Update.SKIP:
                update = Update.SKIP
        if controller.diagnoses.tracing:
            controller.diagnoses.end_step(step)

        norm = seen.metrics["grad_norm"]
        update = Update.SKIP if "snapshot_finite" in facts else update
        for_nan = update is Update.SKIP and not math.isfinite(norm)
        if for_nan and not facts.get("damaged"):
            self.data.blame_samples(self.memory.latest_call)
        if for_nan or self._nan_probe.skips:
            self._nan_probe.note_update(for_nan, controller.engine.snapshot_steps)
        if update is Update.SKIP:
            self.buffers.restore()
            return update
        if clip_norm is not None:
            meter.clip(clip_norm, norm, self._has_whole_norm)
        if "clip_norm" in seen.metrics:
            self._note_clip(step, seen.metrics)
        if self.buffers.has_copies:
            self.buffers.keep()
        return update

    def _choose_loss(self, reading: StepMetrics) -> None:
        """A loss that the loop reports, on any rank, overrides the one seen in `backward`."""
        capture = self.meter.loss_capture
        if "loss" in reading.numbers or capture.is_comparing:
            capture.compare(reading.captured_loss, reading.numbers.get("loss"))
        elif reading.captured_loss is not None:
            reading.numbers["loss"] = reading.captured_loss
        elif reading.numbers["grad_norm"]:
            capture.note_missing()

    def _note_clip(self, step: int, metrics: dict[str, float]) -> None:
        norm = metrics["grad_norm"]
        tight = norm > TIGHT_CLIP * metrics["clip_norm"]
        if (tight or self.changes.first_gains) and norm < math.inf:
            suspected = tight and self.controller.engine.held_by_clip
            self.changes.note_clip(step, metrics.get("lr", 0.0), self.meter.loss_scale, suspected)

    def enter_update(self) -> None:
        """Applies the overrides of the parameter groups, for the optimizer's `step` only."""
        if self._lr_factor != 1 or self._group_overrides:
            self._overridden = True
            self.controller.hyperparams.override_groups(self._lr_factor, self._group_overrides)

    def exit_update(self) -> None:
        """The optimizer's `step` has returned or raised."""
        if self._overridden:
            self.controller.hyperparams.restore_groups()
            self._overridden = False
        self.changes.writes.mark()
        if self.changes.is_sampling:
            self.changes.after_update()
        snapshots = self.snapshots
        if (
            snapshots.copies_early
            and self.controller.steps + 1 >= snapshots.schedule.due_at
            and (self._turns is None or self._turns.all_have_stepped)
        ):
            snapshots.begin_copy()

    def after_post_hooks(self) -> None:
        """What other hooks of the optimizer have written is a part of the update."""
        self.changes.writes.mark()

    # Between two updates.

    @property
    def in_batches(self) -> bool:
        """Whether a pass through `pilot.batches` feeds the updates."""
        return self.controller.steps < self.checkpointer.position.feeds_until

    def between_updates(self) -> None:
        """Writes a checkpoint if one is due, and exits after a SIGTERM or a `restart`."""
        if self.recorder.closed or self.ranks_joined:  # a checkpoint needs every rank's weights
            return
        try:
            self.checkpointer.between_updates()
        except SystemExit as exit_:
            self._close_run(exit_)
            raise

    def raise_if_stopped(self) -> None:
        controller = self.controller
        if (reason := controller.stop_reason) is not None:
            self.discard_batch()  # the loop may have run another forward pass
            raise controller.ending.error(reason, controller.engine.gave_up)

    def count_batch(self) -> None:
        """The loop has run a backward pass, or reported a loss."""
        self.heartbeat.beats += 1
        if not self.in_batches:  # which counts its own
            self.idle.count()

    def offer_batch(self, loss: BatchLoss, batch: Any) -> None:
        """Before a batch's pass: says how its loss can be computed again, for the paired test."""
        self.controller.paired.offer(loss, batch, self.controller.engine.wants_paired_test)

    def discard_batch(self) -> None:
        """Drops the gradients since the last update, and the forward passes' effect on buffers."""
        self._nan_probe.swap_out()
        self.objects.backend.drop_gradients()
        self.buffers.restore()

    @property
    def highest_step(self) -> int | None:
        """The furthest that this pilot has trained, or None before its first update."""
        steps, before = self.controller.steps, self._highest_before
        return max(steps, before or 0) if steps >= self._first_step else before

    def restart(self, step: int, load: Callable[[Any], None]) -> None:
        """Goes on from another state (see `Controller.restart`). Its next update is a first."""
        self._highest_before, self._first_step = self.highest_step, step + 1
        self.controller.restart(step, load)
        self.memory.resume(self.controller.engine.overrides)
        self.checks.restart(step + 1)
        self.data.follow_engine()
        self.changes.path.start_again()
        self.checkpointer.count_from(step)


def _means(by_rank: list[dict[str, float]]) -> dict[str, float]:
    """Each metric's mean over the ranks that have reported it."""
    names = dict.fromkeys(name for metrics in by_rank for name in metrics)
    return {name: moments([one[name] for one in by_rank if name in one])[0] for name in names}


def _step_observation(
    step: int,
    reading: StepMetrics,
    lr_factor: float,
    clip_norm: float | None,
    under_scaler: bool,
    snapshot_due: bool,
) -> Observation:
    """`lr_factor` and `clip_norm` are those in force. Without the latter, the loop's clip is."""
    metrics, facts = reading.numbers, reading.facts
    if reading.rows and metrics["step_time"]:
        metrics["throughput"] = reading.rows / metrics["step_time"]
    if reading.unfrozen:
        facts["unfrozen"] = True
    if "host_memory" in metrics or "dead_fraction" in metrics:
        facts["sampled"] = True
        memory = {
            "host_free": reading.host_free,
            "device_free": reading.device_free,
            "workers": reading.workers,
        }
        facts.update({name: value for name, value in memory.items() if value is not None})
    if under_scaler and not math.isfinite(metrics["grad_norm"]):
        facts["overflow"] = True
    if snapshot_due and not facts.get("damaged"):
        facts["snapshot"] = True
    # The engine reads these two, so a metric of the user's cannot stand under their names.
    metrics.pop("clip_norm", None)
    metrics.pop("scheduled_lr", None)
    rate = metrics["lr"]
    if math.isnan(rate):  # an optimizer that has no rate
        del metrics["lr"]
    elif lr_factor != 1:
        metrics["scheduled_lr"], metrics["lr"] = rate, rate * lr_factor
    if (limit := clip_norm or reading.loop_clip_norm) and limit < math.inf:
        metrics["clip_norm"] = limit
    return Observation("step", step, time.time(), metrics, facts)  # type: ignore[arg-type]
