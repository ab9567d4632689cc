"""The link to the engine: hands it observations, and carries out what it decides."""

import threading
import time
from typing import Any

from autopilot.core.commands import Ruling
from autopilot.core.config.model import Config
from autopilot.core.engine import Engine
from autopilot.core.records import Decision, Kind, Observation
from autopilot.runtime.diagnosis_runner import DiagnosisRunner
from autopilot.runtime.recorder import Recorder
from autopilot.runtime.update_types import Attempt, Update
from autopilot.training.hyperparams import HyperparamOverride
from autopilot.training.live_run import LiveRun
from autopilot.training.step_meter import StepMeter

_DERIVED_METRICS = ("val_loss", "perplexity", "val_perplexity")


class Controller:
    """Owns the engine of a live run. No other part of a running session touches the engine."""

    def __init__(
        self,
        engine: Engine,
        config: Config,
        recorder: Recorder,
        live: LiveRun,
        meter: StepMeter,
        hyperparams: HyperparamOverride,
        diagnoses: DiagnosisRunner,
        steps: int,
    ) -> None:
        self.steps = steps  # updates attempted so far
        self.lock = threading.RLock()  # the monitor thread reports hangs to the engine too
        self.local_events = 0  # reports, such as a hang, that other ranks may not have had
        self._engine, self._recorder, self._live = engine, recorder, live
        self._meter, self._hyperparams, self._diagnoses = meter, hyperparams, diagnoses
        self._dry_run = config.dry_run
        self._keeps_best = config.uses("restore_best") or bool(config.checkpoint.every_steps)
        self._apply_dropout()

    # What the engine has decided so far.

    @property
    def stop_reason(self) -> str | None:
        return self._engine.standing.stop_reason

    @property
    def gave_up(self) -> bool:
        return self._engine.standing.gave_up

    @property
    def best(self) -> tuple[int, float] | None:
        """The step and value of the best validation."""
        return self._engine.standing.best

    @property
    def micro_batch(self) -> int | None:
        """The most rows to put in one forward pass, once memory has run out."""
        return None if self._dry_run else self._engine.overrides.micro_batch

    @property
    def watched_metrics(self) -> list[str]:
        """The user's metrics that the config reads."""
        return self._engine.panel.watched

    def overrides_for(self, rate: float) -> tuple[float, float, float | None]:
        """The factors on `rate` and on weight decay, and the clip norm, for the coming update."""
        overrides = self._engine.overrides
        if self._dry_run:
            return 1.0, 1.0, overrides.clip_base
        return self._engine.lr_factor(rate), overrides.weight_decay_scale, overrides.clip_norm

    def suspects_fault(self) -> bool:
        return self._engine.panel.suspicious()

    def last_step_time(self) -> float:
        return self._engine.standing.latest.get("step_time", 0.0)

    def usual_step_time(self) -> float | None:
        blocks = self._engine.panel.loss_stats.blocks
        return blocks[-1].step_time if blocks else None

    def sample_dead_units(self, step: int) -> tuple[float, str] | None:
        """Now and then, the share of dead units in the worst layer, and that layer's name."""
        return self._diagnoses.sample(step, self._engine.panel.loss_stats)

    def engine_state(self, without_stop: bool = False) -> dict[str, Any]:
        """`without_stop` gives a state from which a resumed run trains on."""
        with self.lock:
            state = self._engine.state_dict()
        if without_stop:
            state["standing"].update(stop_reason=None, gave_up=False)
        return state

    def load_engine_state(self, state: dict[str, Any]) -> None:
        with self.lock:
            self._engine.load_state_dict(state)

    # Observations in, decisions out.

    def decide(self, seen: Observation, attempt: Attempt | None = None) -> Update:
        """Records an observation, asks the engine, and carries out its answer."""
        engine = self._engine
        with self.lock:
            if seen.kind == "step":
                self.steps = seen.step
                self._recorder.write_step(seen)
            else:
                self._recorder.write(seen)
            best = engine.standing.best_value
            rulings = engine.observe(seen)
        if self._keeps_best and engine.standing.best_value is not best:
            self._live.save("best")
        while engine.panel.failures:
            self._recorder.warn(engine.panel.failures.pop())
        if not rulings:
            return Update.APPLY
        for ruling in rulings:
            self._carry_out(ruling, attempt)
        if seen.kind != "hang":  # that is the monitor thread, which must not touch the model
            self._live.retain(engine.ledger.steps, trial=engine.review.trial is not None)
            self._apply_dropout()
            self._exit_if_asked(seen)
        return Update.SKIP if any(ruling.withhold for ruling in rulings) else Update.APPLY

    def report(self, kind: Kind, facts: dict[str, Any]) -> Update:
        """Decides on an event that comes between two updates, such as a hang."""
        self.local_events += kind != "oom"  # the ranks agree on those beforehand
        return self.decide(Observation(kind, self.steps + 1, time.time(), {}, facts))

    def save_snapshot_if_accepted(self, step: int) -> bool:
        """Takes the snapshot of `step`, if the engine has just accepted that state as sound."""
        kept = self._engine.ledger.steps
        if not kept or kept[-1] != step or self._live.has(step):
            return False
        self._live.retain(kept, trial=self._engine.review.trial is not None)
        self._live.save(step)
        return True

    def finish(self) -> None:
        """At the end of the run: records the outcomes that are still open."""
        for ruling in self._engine.finish(self.steps, time.time()):
            self._recorder.write(ruling.record)
        self._hyperparams.set_dropout(None)

    def warn_of_missing_metrics(self) -> None:
        for name in self.watched_metrics if self.steps else ():
            if name not in _DERIVED_METRICS and name not in self._engine.standing.latest:
                self._recorder.warn(f"the config refers to the metric '{name}', which never came")

    def _carry_out(self, ruling: Ruling, attempt: Attempt | None) -> None:
        record, live = ruling.record, self._live
        if isinstance(record, Decision):
            self._diagnoses.explain(record, self._meter.grad_scale, attempt)
        self._recorder.write(record)
        if ruling.trial:
            live.save("trial")
        if not isinstance(record, Decision):
            if record.restored_step is not None:
                with self._recorder.guarded("undoing a trial"):
                    live.restore("trial")
            return
        for action in ruling.actions:
            try:
                action.apply(live, record)
            except Exception as error:
                problem = f"{action.name} failed ({type(error).__name__}: {error})"
                self._recorder.warn(problem)
                self.report("failed", {"decision": record.id, "error": problem})

    def _exit_if_asked(self, seen: Observation) -> None:
        # With a checkpoint asked for too, the exit waits until that has been written.
        deferred = self._live.checkpoint_wanted and seen.kind in ("step", "eval")
        if self._live.exit_code is not None and not deferred:
            raise SystemExit(self._live.exit_code)

    def _apply_dropout(self) -> None:
        if not self._dry_run:
            self._hyperparams.set_dropout(self._engine.overrides)
