"""The cycle of one update: observe, decide, record, act."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any

from torch import Tensor

from autopilot.core.commands import Ruling
from autopilot.core.config.model import Config
from autopilot.core.engine import Engine
from autopilot.core.errors import TrainingStopped
from autopilot.core.records import Decision, Kind, Observation
from autopilot.runtime.diagnosis_runner import DiagnosisRunner
from autopilot.runtime.idle_counter import IdleCounter
from autopilot.runtime.rank_sync import RankSync
from autopilot.runtime.recorder import Recorder
from autopilot.runtime.step_observation import add_controls, step_observation
from autopilot.training.distributed.ranks import Ranks, StepMetrics
from autopilot.training.distributed.replicas import Replicas
from autopilot.training.hyperparams import HyperparamOverride
from autopilot.training.live_run import LiveRun
from autopilot.training.objects import TrainingObjects
from autopilot.training.step_meter import StepMeter
from autopilot.training.watchdog import Heartbeat

_RETRY_SNAPSHOT_STEPS = 5


class StepController:
    def __init__(
        self,
        objects: TrainingObjects,
        ranks: Ranks,
        config: Config,
        recorder: Recorder,
        live: LiveRun,
        engine: Engine,
        steps: int,
    ) -> None:
        self.objects, self.ranks, self.config = objects, ranks, config
        self.recorder, self.live, self.engine = recorder, live, engine
        self.steps = steps
        self.hyperparams = HyperparamOverride(objects)
        self.meter = StepMeter(objects, live.learned, self.hyperparams, recorder.warn)
        self.diagnoses = DiagnosisRunner(objects, ranks, config, recorder)
        self.heartbeat = Heartbeat()
        self.oom: dict[str, Any] | None = None  # some rank's, in the update just judged
        self.skipped_oom = False
        self.owner: object = None  # the hooks hold this driver, and so keep the whole run alive
        self.idle = IdleCounter(config, self._report_idle)
        self.replicas = Replicas(objects, recorder.warn)
        self.before_judging: Callable[[], None] | None = None
        self.lock = threading.RLock()  # the watchdog consults the engine too
        self.rank_sync = RankSync(ranks, engine, recorder, self.heartbeat, self.lock)
        self._first_step = steps + 1
        self._factors = (1.0, 1.0)
        self._keeps_best = config.uses("restore_best") or bool(config.checkpoint.every_steps)
        self._one_norm = ranks.size == 1 or not objects.sharded
        ranks.share(engine.panel.watched, objects.sharded)
        self._hold_to_controls()

    def refuse_if_stopped(self) -> None:
        standing = self.engine.standing
        if standing.stop_reason is not None:
            self.live.learned.buffers.restore()  # the loop has run another forward pass
            self.objects.optimizer.zero_grad(set_to_none=True)
            raise TrainingStopped(standing.stop_reason, standing.gave_up)

    def judge(self, scale: Tensor | None, scaled: bool) -> bool:
        """Whether to apply the update whose gradients are now in place."""
        self.refuse_if_stopped()
        if self.before_judging is not None:
            self.before_judging()
        live, heartbeat, step = self.live, self.heartbeat, self.steps + 1
        heartbeat.beats += 1
        self.idle.updated()
        if step == self._first_step:
            heartbeat.thread = threading.get_ident()
            live.before_first_update(self.steps)
        offer = (
            live.learned.view()
            if step >= live.snapshot_interval.due_at and live.rolls_back
            else None
        )
        try:
            reading = self.meter.read(step, scale, scaled, offer)
            if dead := self.diagnoses.sample(step, self.engine.panel.loss_stats):
                reading.numbers["dead_fraction"] = dead[0]
            if offer is not None:
                snapshot_interval = live.snapshot_interval.interval(
                    step, self._usual_step_time(reading)
                )
                reading.numbers["_snapshot_interval"] = snapshot_interval
                self.replicas.sign(reading)
            agreed = self._agree(reading)
            if agreed is None:
                return False
            interval = int(agreed.numbers.pop("_snapshot_interval", 0))
            seen = step_observation(step, agreed, scale is not None, offer is not None)
            self._factors = add_controls(seen, self.engine)
            if dead:
                seen.facts["dead_layer"] = dead[1]
            if "unfrozen" in seen.facts:
                live.follow_unfreezing()
                offer = offer and live.learned.view()
            self.steps = step
            apply = not self.submit(seen)
            if offer is not None:
                self._settle_snapshot(step, offer, interval)
            self.diagnoses.end_step(step)
            if not apply:
                live.learned.buffers.restore()
                return False
            if "clip_norm" in seen.metrics:
                meter, metrics = self.meter, seen.metrics
                limit, norm = metrics["clip_norm"], metrics["grad_norm"]
                meter.gradients.clip(limit, norm, meter.scale, self._one_norm)
            live.learned.buffers.keep()
            return True
        finally:
            self.meter.gradients.release()

    def entering_update(self) -> None:
        if self._factors != (1.0, 1.0):
            self.hyperparams.multiply(*self._factors)

    def left_update(self) -> None:
        self.hyperparams.give_back()

    def validate(self, metrics: dict[str, Any]) -> None:
        """Judged at once by a single process, and with the next update by several."""
        self.meter.validation.add(metrics)
        self.meter.restart_clock()
        if self.ranks.size == 1:
            self._validated(self.meter.validation.take(), at_once=True)

    def validate_together(self, metrics: dict[str, Any]) -> None:
        """Judged at once by any number of ranks, all of which must call it, as in a trainer."""
        metric_buffer = self.meter.validation
        metric_buffer.add(metrics)
        for reported in self.ranks.gather(metric_buffer.take()):
            metric_buffer.add(reported)
        self.meter.restart_clock()
        if metric_buffer:
            self._validated(metric_buffer.take(), at_once=True)

    def report_oom(self, facts: dict[str, Any], alone: bool = False) -> None:
        """Takes the place of `judge` on a rank that ran out of memory."""
        if self.ranks.size > 1 and not alone:
            self._agree(StepMetrics({}, {"oom": facts}, self.meter.validation.take()))
        else:
            self.oom = facts | ({"rank": self.ranks.rank} if self.ranks.size > 1 else {})
            self.skipped_oom = self.interrupt("oom", self.oom)

    def _report_idle(self, batches: int) -> None:
        self.interrupt("no_updates", {"batches": batches})

    def interrupt(self, kind: Kind, facts: dict[str, Any]) -> bool:
        self.rank_sync.apart = self.rank_sync.apart or kind != "oom"
        return self.submit(Observation(kind, self.steps + 1, time.time(), {}, facts))

    def submit(self, seen: Observation) -> bool:
        """Records, decides and acts. True where the update in hand is to be withheld."""
        with self.lock:
            if seen.kind == "step":
                self.recorder.write_step(seen)
            else:
                self.recorder.write(seen)
            best = self.engine.standing.best_value
            rulings = self.engine.observe(seen)
        if self._keeps_best and self.engine.standing.best_value is not best:
            self.live.keep_best()
        while self.engine.panel.failures:
            self.recorder.warn(self.engine.panel.failures.pop())
        if not rulings:
            return False
        for ruling in rulings:
            self._carry_out(ruling)
        if seen.kind != "hang":  # from the watchdog's thread, which must not touch the model
            self.live.store.retain(self.engine.ledger.steps)
            if self.engine.review.trial is None:
                self.live.store.drop("trial")
            self._hold_to_controls()
            # With a checkpoint asked for too, the exit waits for the clean point.
            deferred = self.live.checkpoint_wanted and seen.kind in ("step", "eval")
            if self.live.exit_code is not None and not deferred:
                raise SystemExit(self.live.exit_code)
        return any(ruling.withhold for ruling in rulings)

    def _carry_out(self, ruling: Ruling) -> None:
        record, live = ruling.record, self.live
        if isinstance(record, Decision) and record.detector not in ("hang", "no_updates", "oom"):
            self.diagnoses.explain(record, self.meter.scale)
        self.recorder.write(record)
        if ruling.trial:
            live.snapshot("trial")
        if not isinstance(record, Decision):
            if record.restored_step is not None:
                with self.recorder.guarded("undoing a trial"):
                    live.undo_trial()
            return
        for action in ruling.actions:
            try:
                action.apply(live, record)
            except Exception as error:
                problem = f"{action.name} failed ({type(error).__name__}: {error})"
                self.recorder.warn(problem)
                self.interrupt("failed", {"decision": record.id, "error": problem})

    def _agree(self, mine: StepMetrics) -> StepMetrics | None:
        """All ranks' reading of the step, or None where the update cannot go ahead."""
        self.oom = None
        if self.ranks.size == 1:
            return mine
        merged = self.rank_sync.merge(mine, self.steps)
        stale = bool(merged.validation) and self._validated(merged.validation)
        if "oom" in merged.facts and self.engine.standing.stop_reason is None:
            self.oom = merged.facts.pop("oom") | merged.facts
            self.skipped_oom = self.interrupt("oom", self.oom)
        if stale or self.oom:  # the gradients are of weights that have been replaced
            self.live.learned.buffers.restore()
            return None
        self.replicas.compare(merged)
        return merged

    def _validated(self, metrics: dict[str, float], at_once: bool = False) -> bool:
        # The buffers as they were validated, unless a batch yet to be judged has passed through.
        if at_once and not self.meter.metric_buffer.holds("loss"):
            self.live.learned.buffers.keep()
        facts = {}
        if not math.isfinite(sum(metrics.values())):
            damage = self.ranks.gather(self.live.learned.damage())
            facts["damaged"] = next(filter(None, damage), False)
            if not facts["damaged"]:
                self.recorder.warn("a validation metric is not finite, though the weights are")
        return self.submit(Observation("eval", self.steps, time.time(), metrics, facts))

    def _usual_step_time(self, reading: StepMetrics) -> float:
        blocks = self.engine.panel.loss_stats.blocks
        return blocks[-1].step_time if blocks else reading.numbers["step_time"]

    def _settle_snapshot(self, step: int, offer: dict[str, Any], interval: int) -> None:
        live, kept = self.live, self.engine.ledger.steps
        if kept and kept[-1] == step - 1 and kept[-1] not in live.store:
            live.store.retain(kept)
            live.snapshot(step - 1, offer)
            live.snapshot_interval.due_at = step + interval
        else:
            live.snapshot_interval.due_at = step + min(
                interval, max(_RETRY_SNAPSHOT_STEPS, interval // 5)
            )

    def _hold_to_controls(self) -> None:
        if not self.config.dry_run:
            self.hyperparams.set_dropout(self.engine.overrides)
