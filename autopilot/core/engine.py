"""The engine: observations in, commands out.

Live runs, replays, scans and all ranks run this same code, which is why they agree.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from autopilot.core import engine_state, lost_snapshots, operator_commands
from autopilot.core.actions.base import Action
from autopilot.core.actions.recovery import Rollback, SkipStep, Stop
from autopilot.core.commands import Command, RetainSnapshots, SaveSnapshot, Warn
from autopilot.core.config.model import Config
from autopilot.core.config.steering import SteeringCommand, fingerprint
from autopilot.core.decider import Decider
from autopilot.core.detectors.base import Detector
from autopilot.core.engine_state import EngineState
from autopilot.core.policy_chain import NoPolicy
from autopilot.core.records import Finding, Observation
from autopilot.core.snapshot_index import SnapshotKey
from autopilot.core.state import StoredPolicies, read_state


class Engine:
    """Shows each observation to the detectors, and answers their findings by the policies.

    `config` is resolved: its policies are all that are in force. `setup` is as in a `Start` record.
    """

    def __init__(self, config: Config, setup: dict[str, Any]) -> None:
        self.config = self._configured = config
        self._operator_policies: StoredPolicies | None = None
        self._state = state = EngineState.new(config, setup)
        self.overrides, self.stats = state.overrides, state.stats
        self.findings: list[Finding] = []  # of the latest observation
        self._run, self._detectors = state.run, state.detectors
        self._decider = Decider(config, state)
        self._monitor, self._sign = config.monitor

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
        return self._detectors.suspicious()

    @property
    def snapshot_steps(self) -> list[int]:
        return self._state.snapshots.steps

    def lr_factor(self, rate: float) -> float:
        """What to multiply by in the coming update, for which the loop has set `rate`."""
        overrides = self.overrides
        if overrides.cancelled_lr_jump > 1 and self.stats.lr.ends_jump(rate):
            return overrides.lr_factor * overrides.cancelled_lr_jump
        return overrides.lr_factor

    def observe(self, seen: Observation) -> list[Command]:
        if self.findings:
            self.findings = []
        if seen.facts and "lost_snapshots" in seen.facts:
            if seen.kind == "failed":
                lost_snapshots.roll_back_further(seen, self._state, self._decider)
                return self._decider.take_commands()
            lost_snapshots.forget(self._state, seen.facts["lost_snapshots"])
        if self._run.stop_reason is not None or seen.kind == "aside":
            return []
        self._run.latest_metrics.update(seen.metrics)
        if seen.kind == "step":
            self._observe_step(seen, "steer" in seen.facts and self._obey(seen))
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
        stored = read_state(state).operator_policies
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
            self.config = config
            self._operator_policies = None if config is self._configured else stored
            operator_commands.use_policies(self._state, config)
            self._detectors = self._state.detectors

    def _observe_step(self, seen: Observation, skipped: bool) -> None:
        run, detectors, stats, facts = self._run, self._detectors, self.stats, seen.facts
        outcomes, decisions = self._state.outcomes, run.decisions
        stats.lr.add(seen)
        if self.overrides.cancelled_lr_jump != stats.lr.jump:  # that jump is over
            self.overrides.cancelled_lr_jump = 1.0
        memory = detectors.memory() if facts and facts.get("snapshot") else None
        skipped = skipped or self._consult(detectors.seeing["step"], seen)
        if not skipped and outcomes.pending and (trial := outcomes.trial):
            skipped = trial.waiting and detectors.suspicious() and self._wait_out(trial, seen)
        if not skipped and stats.loss_stats.add(seen):
            skipped = self._consult(detectors.seeing["window"], seen)
        if not skipped and facts and "sampled" in facts:
            skipped = self._consult(detectors.seeing["sample"], seen)
        if outcomes.pending:
            self._decider.record_outcomes(outcomes.follow(seen, skipped), seen)
        if skipped or detectors.suspicious():
            return
        run.healthy_steps += 1
        self.overrides.advance(seen.metrics.get("grad_norm", math.nan))
        if run.healthy_steps - run.healthy_at_fault == self.config.renew_after:
            for chain in detectors.chains.values():
                chain.renew_limits()
        snapshots = self._state.snapshots
        calm = run.decisions == decisions and not self._decider.has_records
        if memory is not None and calm and snapshots.add(seen.step - 1, run.healthy_steps, memory):
            self._decider.emit(RetainSnapshots(snapshots.keys), SaveSnapshot(seen.step - 1))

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
                finding = detector.check(seen)
            except Exception as error:  # a faulty detector must not end the run
                self._detectors.switch_off(detector)
                cause = f"{type(error).__name__}: {error}"
                warning = f"the detector {detector.name} failed ({cause}) and is now off"
                self._decider.emit(Warn(warning))
                continue
            if finding is None:
                continue
            if "rank" in seen.facts:
                finding.evidence.setdefault("rank", seen.facts["rank"])
                finding.message += f" (on rank {seen.facts['rank']})"
            if finding.new_baseline and not self._left_to_others(finding):
                self.stats.loss_stats.accept(seen.metrics.get("loss", math.nan))
            if finding.detector in self._run.muted:
                answered = True
                continue
            self.findings.append(finding)
            if not answered and self._answer(detector, finding, seen):
                if not self.config.dry_run:
                    return True
                answered = True  # the update goes ahead, so the other detectors must see it
        return False

    def _left_to_others(self, finding: Finding) -> bool:
        """Whether its policies only alert, while another detector's could repair the same rise."""
        chains = self._detectors.chains
        return not chains[finding.detector].intervenes and any(
            detector.fatal and "level" in detector.evidence and chains[name].intervenes
            for name, detector in self._detectors.by_name.items()
        )

    def _answer(self, detector: Detector, finding: Finding, seen: Observation) -> bool:
        """Finds the policy for a finding and has it decided. Returns whether to skip the update."""
        outcomes, decider = self._state.outcomes, self._decider
        if outcomes.concerns_trial(detector, finding, seen):
            failed = outcomes.answer(detector, finding, seen)
            decider.record_outcomes([failed] if failed else [], seen)
            return failed is not None
        chain, metrics = self._detectors.chains[finding.detector], self._run.latest_metrics
        circumstances = self._circumstances(finding, seen)
        inputs = chain.metrics_tested(metrics) | circumstances
        choice = chain.choose(seen.step, circumstances | finding.evidence, metrics)
        if isinstance(choice, int):
            policy = self.config.policies[choice]
            return decider.decide(detector, finding, seen, policy.do, policy.trial, choice, inputs)
        actions: tuple[Action, ...]
        if detector.fatal and choice is NoPolicy.SPENT:
            finding.message += ", and its policies are spent"
            actions = (Stop(),) if seen.kind == "oom" else (Rollback(), Stop())
        elif detector.blocks_update and seen.kind == "step":
            actions = (SkipStep(),)
        else:
            return False
        return decider.decide(detector, finding, seen, actions, guard_inputs=inputs)

    def _circumstances(self, finding: Finding, seen: Observation) -> dict[str, Any]:
        """What any guard can test besides the finding's evidence and the metrics."""
        stats, relapses = self.stats, self._run.relapses(seen.step)
        jump = stats.lr.jump_behind(finding.onset or seen.step, relapses > 0)
        return {
            "step": seen.step,
            "learned": stats.loss_stats.learned,
            "relapses": relapses,
            "lr_jump": jump / self.overrides.cancelled_lr_jump if stats.rate_was_working else 1.0,
        }

    def _wait_out(self, trial: Any, seen: Observation) -> bool:
        """Skips a batch on which the restored weights do badly too, or gives the rollback up."""
        if seen.step >= trial.until or not self.stats.loss_stats.windows:
            self._decider.record_outcomes([self._state.outcomes.give_in(trial)], seen)
            return True
        self._detectors.recall(self._state.snapshots.entries[-1].memory)
        message = "the restored weights do as badly on this batch"
        advice = ["Look at the data from here on, and at whether the loss has changed."]
        finding = Finding(trial.detector, seen.step, message, {"level": trial.normal}, advice)
        finding.normal_loss = trial.normal
        detector = self._detectors.by_name[trial.detector]
        return self._decider.decide(detector, finding, seen, (SkipStep(),))
