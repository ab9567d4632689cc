"""The cycle of one update: measure it, agree on it across ranks, decide, and clip."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any, cast

from torch import Tensor

from autopilot.distributed.ranks import Ranks
from autopilot.distributed.replicas import Replicas
from autopilot.distributed.step_metrics import StepMetrics
from autopilot.engine.baseline import TIGHT_CLIP
from autopilot.errors import AutopilotError
from autopilot.loop.controller import Controller
from autopilot.loop.diagnosis_runner import DiagnosisRunner
from autopilot.loop.hyperparams import HyperparamOverride
from autopilot.loop.meter import StepMeter
from autopilot.loop.rank_sync import RankSync
from autopilot.loop.recorder import Recorder
from autopilot.loop.snapshot_tests import BatchLoss, NanProbe, PairedTest
from autopilot.loop.steering import Steering
from autopilot.loop.step_observation import step_observation
from autopilot.loop.update_types import Attempt, OomReport, Update
from autopilot.loop.validations import Validations
from autopilot.loop.watchdog import Heartbeat
from autopilot.loop.weight_changes import WeightChanges
from autopilot.mistakes.runner import CheckRunner
from autopilot.records import Facts, Observation
from autopilot.state.live_run import LiveRun
from autopilot.state.objects import TrainingObjects, direction_of, refuse_engines


class UpdateCycle:
    """Turns each update and each out-of-memory error into an observation for the engine."""

    def __init__(
        self,
        objects: TrainingObjects,
        ranks: Ranks,
        recorder: Recorder,
        live: LiveRun,
        meter: StepMeter,
        hyperparams: HyperparamOverride,
        diagnoses: DiagnosisRunner,
        controller: Controller,
        rank_sync: RankSync,
        heartbeat: Heartbeat,
        steering: Steering,
        checks: CheckRunner,
        paired: PairedTest,
        changes: WeightChanges,
        validations: Validations,
    ) -> None:
        self._steering, self._checks, self._paired = steering, checks, paired
        self._objects, self._ranks, self._recorder, self._live = objects, ranks, recorder, live
        self._meter, self._hyperparams, self._diagnoses = meter, hyperparams, diagnoses
        self._controller, self._rank_sync, self._heartbeat = controller, rank_sync, heartbeat
        self._replicas = Replicas(objects, recorder.warn)
        self._changes, self._validations = changes, validations
        self.nan_probe = NanProbe(objects, ranks, live.store)
        self._first_step = controller.steps + 1
        self._factors = (1.0, 1.0)  # on the rate and the weight decay, in the update in hand
        self._multiplied = False  # whether the optimizer's groups now carry those
        self._has_whole_norm = ranks.size == 1 or not objects.sharded
        self._oom_step: int | None = None
        self._highest_before: int | None = None
        self.following = False  # this rank has run out of batches under DDP's `join()`
        self.ranks_joined = 0  # how many had, at the latest update

    @property
    def oom_reported(self) -> bool:
        """Whether the engine has been told of a lack of memory since the last update."""
        return self._oom_step == self._controller.steps

    def check_update(
        self, scale: Tensor | None, scaled: bool, attempt: Attempt | None = None
    ) -> Update | OomReport:
        """Decides on the update whose gradients are in place, and clips them if it goes ahead.

        `scale` is the GradScaler's loss scale, and `scaled` says that the gradients still carry it.
        """
        step = self._controller.steps + 1
        self._heartbeat.beats += 1
        if self.nan_probe.armed:
            self.nan_probe.swap_out()
        if step == self._first_step:
            self._refuse_engines()
            self._heartbeat.thread = threading.get_ident()
            self._live.retake_first(step - 1)
        candidate = None if self.following else self._live.snapshot_candidate(step)
        checking = not self.following and self._checks.before_read(
            step, scale is not None, self._meter.training
        )
        update = Update.SKIP
        try:
            if self.following:
                reading = StepMetrics({}, joined=1.0)
            else:
                moves = self._live.writes.measure()
                reading = self._meter.read(step, scale, scaled, candidate, moves)
            if checking:
                self._checks.after_read(reading, self._ranks.rank)
            dead_layer = self._complete(step, reading, candidate is not None)
            if self._ranks.size > 1:
                agreed = self._agree(reading, attempt)
                if not isinstance(agreed, StepMetrics):
                    return agreed
                reading = agreed
            # The weights of ranks that have run out of batches are behind, so make no snapshot.
            snapshot_due = candidate is not None and not self.ranks_joined
            update = self._decide(
                step, reading, dead_layer, scale is not None, snapshot_due, attempt
            )
            return update
        finally:
            self._meter.end_update()
            if self._paired.offered:
                self._paired.forget_batches()
            if checking:
                self._checks.end_update(applied=update is Update.APPLY)

    def _refuse_engines(self) -> None:
        try:
            refuse_engines(self._objects.outer, [self._objects.optimizer])
        except AutopilotError as error:  # the verdict must know, even if the script catches it
            self._recorder.warn(str(error), unprotected="optimizer")
            raise

    def _complete(self, step: int, reading: StepMetrics, snapshot_due: bool) -> str | None:
        """Adds what this rank knows besides the meter's numbers.

        Returns the layer with the most dead units, on the steps where those are sampled.
        """
        controller, live = self._controller, self._live
        self._changes.before_decision(step, reading)
        dead_layer = None
        if step >= self._diagnoses.sample_due and (dead := self._diagnoses.sample(step)):
            reading.numbers["dead_fraction"], dead_layer = dead
        if snapshot_due:
            step_time = controller.usual_step_time() or reading.numbers["step_time"]
            reading.snapshot_interval = live.affordable_interval(step, step_time)
            self._replicas.sign(reading)
        if live.lost_snapshots:
            reading.facts["lost_snapshots"] = live.lost_snapshots
        if self._steering.waiting:
            self._steering.offer(reading.facts)
        return dead_layer

    def _decide(
        self,
        step: int,
        reading: StepMetrics,
        dead_layer: str | None,
        under_scaler: bool,
        snapshot_due: bool,
        attempt: Attempt | None,
    ) -> Update:
        """Gives the engine a reading that all ranks share, and prepares the update if it is on."""
        controller, live, facts = self._controller, self._live, reading.facts
        written = facts.pop("written", None)
        if change := facts.pop("expected", written):
            controller.report_change(change)
        if self._meter.loss_capture.active or "loss" not in reading.numbers:
            self._choose_loss(reading)
        if self.nan_probe.armed:
            self.nan_probe.add_result(reading, under_scaler)
        # Under `maximize=True`, a loop may report its objective, or the negation as a loss.
        if direction_of(self._objects.optimizer).sign < 0 < self._meter.loss_capture.multiple:
            facts["maximize"] = True
        if step == self._first_step:
            controller.warn_of_missing_clip(reading.loop_clip_norm)
        measured = self._checks.take_measurements(facts) if facts else ()
        lr_factor, decay_factor, clip_norm = controller.overrides_for(reading.numbers["lr"])
        self._factors = (lr_factor, decay_factor)
        seen = step_observation(step, reading, lr_factor, clip_norm, under_scaler, snapshot_due)
        if dead_layer is not None:
            facts["dead_layer"] = dead_layer
        if reading.unfrozen:
            live.follow_unfreezing()

        update = controller.decide(seen, attempt)
        if "steer" in facts:
            self._steering.confirm()
        if "lost_snapshots" in facts:
            live.note_losses(controller.snapshot_steps)
        if snapshot_due:
            live.find_lost(controller.snapshot_steps)
            taken = step - 1 in controller.snapshot_steps
            live.schedule_next_snapshot(step, int(reading.snapshot_interval or 0), taken)
        for measurement in measured:
            check = Observation("check", step, time.time(), {}, measurement)
            if controller.decide(check, attempt) is Update.SKIP:
                update = Update.SKIP
        if self._diagnoses.tracing:
            self._diagnoses.end_step(step)

        update = Update.SKIP if "snapshot_finite" in facts else update
        for_nan = update is Update.SKIP and not math.isfinite(seen.metrics["grad_norm"])
        self.nan_probe.note_update(for_nan, controller.snapshot_steps if for_nan else ())
        if update is Update.SKIP:
            live.revert_buffers()
            return update
        if clip_norm is not None:
            self._meter.clip(clip_norm, seen.metrics["grad_norm"], self._has_whole_norm)
        if "clip_norm" in seen.metrics:
            self._note_clip(step, seen.metrics)
        live.train_state.buffers.keep()
        return update

    @property
    def highest_step(self) -> int | None:
        """The furthest that this session has trained, or None before its first update."""
        steps = self._controller.steps
        return (
            max(steps, self._highest_before or 0)
            if steps >= self._first_step
            else self._highest_before
        )

    def restart(self, step: int, load: Callable[[Any], None]) -> None:
        """Goes on from another state (see `Controller.restart`). Its next update is a first."""
        self._highest_before, self._first_step = self.highest_step, step + 1
        self._controller.restart(step, load)
        self._checks.restart(step + 1)
        self._diagnoses.restart()

    def enter_update(self) -> None:
        """Applies the rate and weight decay in force, for the optimizer's `step` only."""
        if self._factors != (1.0, 1.0):
            self._multiplied = True
            self._hyperparams.multiply(*self._factors)

    def exit_update(self) -> None:
        if self._multiplied:
            self._hyperparams.undo_multiply()
            self._multiplied = False
        self._changes.after_update()
        if self._live.has_streams:
            self._live.begin_snapshot(self._controller.steps + 1)

    def after_post_hooks(self) -> None:
        self._live.writes.mark()

    def offer_batch(self, loss: BatchLoss, batch: Any) -> None:
        """Before a batch's pass: says how its loss can be computed again, for the paired test."""
        self._paired.offer(loss, batch, self._controller.wants_paired_test())

    def discard_batch(self) -> None:
        """Drops the gradients since the last update, and the forward passes' effect on buffers."""
        self.nan_probe.swap_out()
        self._objects.optimizer.zero_grad()
        self._live.revert_buffers()

    def report_oom(self, facts: dict[str, Any]) -> OomReport:
        """Tells this rank's engine alone that memory has run out."""
        return self._decide_oom(
            facts | ({"rank": self._ranks.rank} if self._ranks.size > 1 else {})
        )

    def share_oom(self, facts: dict[str, Any]) -> Update | OomReport:
        """Takes the place of `check_update` on a rank that has run out of memory."""
        if self._ranks.size == 1:
            return self.report_oom(facts)
        agreed = self._agree(StepMetrics({}, {"oom": facts}, self._meter.validation.take()), None)
        return Update.SKIP if isinstance(agreed, StepMetrics) else agreed

    def _note_clip(self, step: int, metrics: dict[str, float]) -> None:
        norm = metrics["grad_norm"]
        tight = norm > TIGHT_CLIP * metrics["clip_norm"]
        if (tight or self._changes.first_gains) and norm < math.inf:
            suspected = tight and self._controller.suspects_clip()
            self._changes.note_clip(step, metrics.get("lr", 0.0), self._meter.loss_scale, suspected)

    def _choose_loss(self, reading: StepMetrics) -> None:
        """A loss that the loop reports, on any rank, overrides the one seen in `backward`."""
        if "loss" in reading.numbers or self._meter.loss_capture.is_comparing:
            self._meter.loss_capture.compare(reading.captured_loss, reading.numbers.get("loss"))
        elif reading.captured_loss is not None:
            reading.numbers["loss"] = reading.captured_loss
        elif reading.numbers["grad_norm"]:
            self._meter.loss_capture.note_missing()

    def _agree(
        self, mine: StepMetrics, attempt: Attempt | None
    ) -> StepMetrics | Update | OomReport:
        """All ranks' measurements of the update, or else the reason that it cannot go ahead."""
        merged = self._rank_sync.merge(mine)
        self.ranks_joined = int(merged.joined or 0)
        if self.ranks_joined == self._ranks.size:  # there is no update
            return Update.SKIP
        if self.ranks_joined and merged.validation:  # those ranks could not keep its weights
            steps = self._controller.steps
            self._recorder.write(Observation("aside", steps, time.time(), merged.validation))
            merged.validation = {}
        instead: Update | OomReport | None = None
        if (
            merged.validation
            and self._validations.decide(merged.validation, attempt) is Update.SKIP
        ):
            instead = Update.SKIP  # the gradients are of weights that have been replaced
        if "oom" in merged.facts and self._controller.stop_reason is None:
            instead = self._decide_oom(merged.facts.pop("oom") | merged.facts)
        if instead is not None:
            self._live.revert_buffers()
            return instead
        if not self.ranks_joined:
            self._meter.settle_layout(mine, merged, self._ranks)
        self._replicas.compare(merged)
        if not self._replicas.comparable:
            self._live.store.stop_sharing()
        if merged.gradients_differ:
            self._checks.gradients_differ(self._controller.steps + 1)
        return merged

    def _decide_oom(self, facts: dict[str, Any]) -> OomReport:
        self._oom_step = self._controller.steps
        return OomReport(facts, self._controller.report("oom", cast(Facts, facts)))
