"""The cycle of one update: measure it, agree on it across ranks, decide, and clip."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, cast

from torch import Tensor

from autopilot.core.loss_stats import TIGHT_CLIP
from autopilot.core.records import Facts, Observation
from autopilot.runtime.controller import Controller
from autopilot.runtime.diagnosis_runner import DiagnosisRunner
from autopilot.runtime.paired_test import BatchLoss, PairedTest
from autopilot.runtime.rank_sync import RankSync
from autopilot.runtime.recorder import Recorder
from autopilot.runtime.steering import Steering
from autopilot.runtime.step_observation import step_observation
from autopilot.runtime.update_types import Attempt, OomReport, Update
from autopilot.runtime.weight_changes import WeightChanges
from autopilot.training.checks.runner import CheckRunner
from autopilot.training.distributed.ranks import Ranks
from autopilot.training.distributed.replicas import Replicas
from autopilot.training.hyperparams import HyperparamOverride
from autopilot.training.live_run import LiveRun
from autopilot.training.objects import TrainingObjects
from autopilot.training.step_meter import StepMeter
from autopilot.training.step_metrics import StepMetrics
from autopilot.training.watchdog import Heartbeat


class UpdateCycle:
    """Turns each update, validation and out-of-memory error into an observation for the engine."""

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
    ) -> None:
        self._steering, self._checks, self._paired = steering, checks, paired
        self._objects, self._ranks, self._recorder, self._live = objects, ranks, recorder, live
        self._meter, self._hyperparams, self._diagnoses = meter, hyperparams, diagnoses
        self._controller, self._rank_sync, self._heartbeat = controller, rank_sync, heartbeat
        self._replicas = Replicas(objects, recorder.warn)
        self._changes = WeightChanges(live, recorder.warn)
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
        controller, live = self._controller, self._live
        step = controller.steps + 1
        self._heartbeat.beats += 1
        if step == self._first_step:
            self._heartbeat.thread = threading.get_ident()
            live.retake_first(step - 1)
        candidate = live.snapshot_candidate(step)
        checking = not self.following and self._checks.before_read(
            step, scale is not None, self._meter.training
        )
        update = Update.SKIP
        try:
            if self.following:
                reading, candidate = StepMetrics({}, joined=1.0), None
            else:
                reading = self._meter.read(step, scale, scaled, candidate)
            if checking:
                self._checks.after_read(reading, self._ranks.rank)
            self._changes.before_decision(step, reading, controller.wants_updates_sampled())
            dead = self._diagnoses.sample(step) if step >= self._diagnoses.sample_due else None
            if dead:
                reading.numbers["dead_fraction"] = dead[0]
            if candidate is not None:
                step_time = controller.usual_step_time() or reading.numbers["step_time"]
                reading.snapshot_interval = live.affordable_interval(step, step_time)
                self._replicas.sign(reading)
            if live.lost_snapshots:
                reading.facts["lost_snapshots"] = live.lost_snapshots
            if self._steering.waiting:
                self._steering.offer(reading.facts)
            if self._ranks.size > 1:
                agreed = self._agree(reading, attempt)
                if not isinstance(agreed, StepMetrics):
                    return agreed
                reading = agreed
                if self.ranks_joined:  # their weights are behind, so these make no snapshot
                    candidate = None
            if change := reading.facts.pop("change", None):
                controller.report_change(change)
            if self._meter.loss_capture.active or "loss" not in reading.numbers:
                self._choose_loss(reading)
            if step == self._first_step:
                controller.warn_of_missing_clip(reading.loop_clip_norm)
            measured = self._checks.take_measurements(reading.facts) if reading.facts else ()
            lr_factor, decay_factor, clip_norm = controller.overrides_for(reading.numbers["lr"])
            self._factors = (lr_factor, decay_factor)
            seen = step_observation(
                step, reading, lr_factor, clip_norm, scale is not None, candidate is not None
            )
            if dead:
                seen.facts["dead_layer"] = dead[1]
            if reading.unfrozen:
                live.follow_unfreezing()
            update = controller.decide(seen, attempt)
            if "steer" in seen.facts:
                self._steering.confirm()
            if "lost_snapshots" in seen.facts:
                live.note_losses(controller.snapshot_steps)
            if candidate is not None:
                live.find_lost(controller.snapshot_steps)
                taken = step - 1 in controller.snapshot_steps
                live.schedule_next_snapshot(step, int(reading.snapshot_interval or 0), taken)
            for facts in measured:
                check = Observation("check", step, time.time(), {}, facts)
                if controller.decide(check, attempt) is Update.SKIP:
                    update = Update.SKIP
            if self._diagnoses.tracing:
                self._diagnoses.end_step(step)
            if update is Update.SKIP:
                live.revert_buffers()
                return update
            if clip_norm is not None:
                self._meter.clip(clip_norm, seen.metrics["grad_norm"], self._has_whole_norm)
            if "clip_norm" in seen.metrics:
                self._note_clip(step, seen.metrics)
            live.train_state.buffers.keep()
            return update
        finally:
            self._meter.end_update()
            if self._paired.offered:
                self._paired.forget_batches()
            if checking:
                self._checks.end_update(applied=update is Update.APPLY)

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

    def expect_change(self, reason: str) -> None:
        """The engine hears of it with the next update or validation, when the change is made."""
        self._changes.expect(reason)

    def offer_batch(self, loss: BatchLoss, batch: Any) -> None:
        """Before a batch's pass: says how its loss can be computed again, for the paired test."""
        self._paired.offer(loss, batch, self._controller.wants_paired_test())

    def discard_batch(self) -> None:
        """Drops the gradients since the last update, and the forward passes' effect on buffers."""
        self._objects.optimizer.zero_grad(set_to_none=True)
        self._live.revert_buffers()

    def validate(self, metrics: Mapping[str, Any]) -> None:
        """A single process decides on a validation at once; several do with the next update."""
        self._meter.validation.add(metrics)
        self._checks.validated(self._controller.steps)
        self._meter.restart_clock()
        if self._ranks.size == 1:
            self._validate_now()

    def validate_on_all_ranks(self, metrics: Mapping[str, Any]) -> None:
        """Decides on a validation at once. Every rank must call it, as under a trainer."""
        waiting = self._meter.validation
        waiting.add(metrics)
        self._checks.validated(self._controller.steps)
        for reported in self._ranks.gather(waiting.take()):
            waiting.add(reported)
        self._meter.restart_clock()
        if waiting.size:
            self._validate_now()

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
        if "loss" in reading.numbers:
            self._meter.loss_capture.stop()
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
        if merged.validation and self._decide_validation(merged.validation, attempt) is Update.SKIP:
            instead = Update.SKIP  # the gradients are of weights that have been replaced
        if "oom" in merged.facts and self._controller.stop_reason is None:
            instead = self._decide_oom(merged.facts.pop("oom") | merged.facts)
        if instead is not None:
            self._live.revert_buffers()
            return instead
        self._replicas.compare(merged)
        if not self._replicas.comparable:
            self._live.store.stop_sharing()
        if merged.gradients_differ:
            self._checks.gradients_differ(self._controller.steps + 1)
        return merged

    def _decide_oom(self, facts: dict[str, Any]) -> OomReport:
        self._oom_step = self._controller.steps
        return OomReport(facts, self._controller.report("oom", cast(Facts, facts)))

    def _validate_now(self) -> None:
        if change := next(filter(None, self._ranks.gather(self._changes.take_expected())), None):
            self._controller.report_change(change)
        # The buffers count as validated, unless a batch that is yet to be checked has changed them.
        if not self._meter.has_batch_in_hand():
            self._live.keep_buffers()
        self._decide_validation(self._meter.validation.take(), None)

    def _decide_validation(self, metrics: dict[str, float], attempt: Attempt | None) -> Update:
        facts: Facts = {}
        if not math.isfinite(sum(metrics.values())):
            damage = self._ranks.gather(self._live.train_state.damage())
            facts["damaged"] = next(filter(None, damage), False)
            if not facts["damaged"]:
                self._recorder.warn("a validation metric is not finite, though the weights are")
        seen = Observation("eval", self._controller.steps, time.time(), metrics, facts)
        return self._controller.decide(seen, attempt)
