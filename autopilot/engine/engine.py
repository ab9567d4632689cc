"""The engine: observations in, commands out.

Live runs, replays, scans and all ranks run this same code, which is why they agree.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from autopilot.config.model import Config
from autopilot.config.steering import SteeringCommand, fingerprint
from autopilot.engine import decisions, operator_commands
from autopilot.engine import state as engine_state
from autopilot.engine.baseline import TIGHT_CLIP
from autopilot.engine.commands import Command, RetainSnapshots, SaveSnapshot, Warn
from autopilot.engine.decisions import Decider, Responder
from autopilot.engine.detectors.base import Detector
from autopilot.engine.investigator import Investigator
from autopilot.engine.rules import RULES_REVISION
from autopilot.engine.snapshots import SnapshotKey
from autopilot.engine.state import EngineState
from autopilot.engine.stored_state import StoredPolicies, read_state
from autopilot.records import Finding, Observation, Suspicion


class Engine:
    """Shows each observation to the detectors, and answers their findings by the policies.

    `config` is resolved: its policies are all that are in force. `setup` is as in a `Start` record.
    """

    def __init__(self, config: Config, setup: dict[str, Any]) -> None:
        self.config = self._configured = config
        self._operator_policies: StoredPolicies | None = None
        self._state = state = EngineState.new(config, setup)
        self.overrides, self.stats = state.overrides, state.stats
        self._run, self._detectors = state.run, state.detectors
        self._decider = Decider(config, state)
        self._responder = Responder(config, state, self._decider)
        self._investigator = Investigator(state, self._decider, self._responder)
        self._monitor, self._sign = config.monitor

    @property
    def findings(self) -> list[Finding]:
        """Those of the latest observation."""
        return self._responder.findings

    @property
    def stop_reason(self) -> str | None:
        return self._run.stop_reason

    @property
    def gave_up(self) -> bool:
        return self._run.gave_up

    @property
    def best(self) -> tuple[int, float] | None:
        """The step and the value of the best validation."""
        return None if self._run.best_step is None else (self._run.best_step, self._run.best_value)

    @property
    def latest_metrics(self) -> dict[str, float]:
        return self._run.latest_metrics

    @property
    def watched_metrics(self) -> list[str]:
        """The metrics that a decision can depend on."""
        return self._detectors.watched_metrics

    @property
    def suspicious(self) -> bool:
        """Whether a fault may be building, which makes this a bad moment for a checkpoint."""
        return self._state.investigation is not None

    @property
    def wants_paired_test(self) -> bool:
        """Whether the next step's batches will be needed for one."""
        return self._state.investigation is not None and self._state.investigation.confirming

    @property
    def held_by_clip(self) -> bool:
        """Whether a clip may be what keeps the loss up, so that an update is worth measuring."""
        windows = self.stats.loss_stats.windows
        return bool(windows) and windows[-1].least_grad_norm > TIGHT_CLIP * windows[-1].clip_norm

    @property
    def snapshot_steps(self) -> list[int]:
        return self._state.snapshots.steps

    def lr_factor(self, rate: float) -> float:
        """What to multiply by in the coming update, for which the loop has set `rate`."""
        overrides = self.overrides
        factor = overrides.lr_factor
        if overrides.cancelled_lr_jump > 1 and self.stats.lr.ends_jump(rate):
            factor *= overrides.cancelled_lr_jump
        if overrides.lr_cap is not None and rate > overrides.lr_cap:
            factor *= overrides.lr_cap / rate
        return factor

    def observe(self, seen: Observation) -> list[Command]:
        if self._responder.findings:
            self._responder.findings = []
        if seen.facts and "lost_snapshots" in seen.facts:
            if seen.kind == "failed":
                decisions.roll_back_further(seen, self._state, self._decider)
                return self._decider.take_commands()
            decisions.forget(self._state, seen.facts["lost_snapshots"])
        if self._run.stop_reason is not None or seen.kind == "aside":
            return []
        self._run.latest_metrics.update(seen.metrics)
        if seen.kind == "step":
            self._observe_step(seen, "steer" in seen.facts and self._obey(seen))
        elif seen.kind == "test":
            self._investigator.add_test(seen)
        elif seen.kind == "change":
            decisions.accept(seen, self._state, self._decider)
        elif seen.kind == "failed":
            failed = self._state.outcomes.action_failed(seen.facts["decision"], seen.facts["error"])
            self._decider.record_outcomes(failed, seen)
        else:
            if seen.kind == "eval" and not seen.facts.get("damaged"):
                self._note_validation(seen)
            self._consult(self._detectors.seeing[seen.kind], seen)
        return self._decider.take_commands()

    def finish(self, step: int, time: float) -> list[Command]:
        """At the end of a run, judges the interventions that still await their outcome."""
        end = Observation("aside", step, time, {})
        self._decider.record_outcomes(self._state.outcomes.finish(), end)
        return self._decider.take_commands()

    def state_dict(self, retry: bool = False) -> dict[str, Any]:
        """The state as JSON, but for non-finite numbers. With `retry`, a stop is left out."""
        stored = engine_state.store(self._state, lambda text: self._decider.emit(Warn(text)))
        stored.operator_policies = self._operator_policies
        if retry:
            stored.progress.stop_reason, stored.progress.gave_up = None, False
        return stored.model_dump()

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Takes a state of any released format. Returns whether its cache could be used too."""
        read = read_state(state)
        stored = read.operator_policies
        if stored and read.rules != RULES_REVISION:  # its fingerprint is of other default policies
            stored.replaces = fingerprint(self._configured)
        self._use_policies(stored)
        if stored and self._operator_policies is None:
            warning = "the config's policies have changed, and replace those that `steer` loaded"
            self._decider.emit(Warn(warning))
        return engine_state.load(self._state, self.config, state)

    def resume(self, held: Iterable[SnapshotKey]) -> None:
        """Goes on after `load_state_dict` with only the `held` snapshots.

        A give-up is retried, and a run that an operator stopped trains on.
        """
        engine_state.keep_snapshots(self._state, set(held))
        if self._run.gave_up or operator_commands.stopped_by_operator(self._run.stop_reason):
            self._run.stop_reason, self._run.gave_up = None, False

    def _obey(self, seen: Observation) -> bool:
        """Decides on an operator's command. Returns whether the update is to be skipped."""
        command = SteeringCommand.model_validate(seen.facts["steer"])
        if command.policies is not None:
            replaces = fingerprint(self._configured)
            self._use_policies(StoredPolicies(loaded=command.policies, replaces=replaces))
        return operator_commands.decide(command, seen, self._state, self._decider)

    def _use_policies(self, stored: StoredPolicies | None) -> None:
        config = operator_commands.config_in_force(self._configured, stored)
        if config is not self.config:
            self.config = self._responder.config = config
            self._operator_policies = None if config is self._configured else stored
            operator_commands.use_policies(self._state, config)
            self._detectors = self._state.detectors

    def _observe_step(self, seen: Observation, skipped: bool) -> None:
        state, run, detectors, facts = self._state, self._run, self._detectors, seen.facts
        self.stats.lr.add(seen)
        if self.overrides.cancelled_lr_jump != self.stats.lr.jump:  # that jump is over
            self.overrides.cancelled_lr_jump = 1.0
        candidate = state.snapshot_entry(seen.step - 1) if facts and facts.get("snapshot") else None
        skipped = skipped or self._consult(detectors.seeing["step"], seen)
        if not skipped and self.stats.loss_stats.add(seen):
            skipped = self._consult(detectors.seeing["window"], seen)
        if not skipped and facts and ("sampled" in facts or "update_gain" in facts):
            skipped = self._consult(detectors.seeing["sample"], seen)
        if state.outcomes.pending:
            self._decider.record_outcomes(state.outcomes.follow(seen, skipped), seen)
        if state.investigation and run.stop_reason is None:
            self._investigator.add_step(state.investigation, seen)
            return
        if skipped:
            return
        run.healthy_steps += 1
        self.overrides.advance(seen.metrics.get("grad_norm", math.nan))
        if run.healthy_steps - run.healthy_at_fault == self.config.renew_after:
            for chain in detectors.chains.values():
                chain.renew_limits()
        if candidate is None or self._decider.has_records:
            return
        if state.snapshots.add(candidate, run.healthy_steps):
            self._decider.emit(RetainSnapshots(state.snapshots.keys), SaveSnapshot(candidate.step))

    def _note_validation(self, seen: Observation) -> None:
        value = seen.metrics.get(self._monitor, math.nan)
        if self._run.note_validation(seen.step, value, self._sign):
            self._state.snapshots.named.add("best")
            self._decider.emit(SaveSnapshot("best"))

    def _consult(self, detectors: Sequence[Detector], seen: Observation) -> bool:
        """Asks each detector in turn. Returns whether the update is to be skipped."""
        answered = False
        for detector in detectors:
            try:
                found = detector.check(seen)
            except Exception as error:  # a faulty detector must not end the run
                self._detectors.switch_off(detector)
                cause = f"{type(error).__name__}: {error}"
                warning = f"the detector {detector.name} failed ({cause}) and is now off"
                self._decider.emit(Warn(warning, unprotected="detector"))
                continue
            if found is None:
                continue
            suspicion = found if isinstance(found, Suspicion) else found.suspicion
            if suspicion:
                self._investigator.suspect(suspicion, seen.step)
            if isinstance(found, Suspicion):
                continue
            if answered:
                self.findings.append(found)
            elif self._responder.respond(detector, found, seen):
                if not self.config.dry_run:
                    return True
                answered = True  # the update goes ahead, so the other detectors must see it
        return False
