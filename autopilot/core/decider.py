"""Turns a finding and the actions chosen for it into a decision, with its commands."""

from collections.abc import Iterable, Sequence
from typing import Any

from autopilot.core.actions.base import Action, ActionContext
from autopilot.core.commands import (
    Command,
    RestoreSnapshot,
    RetainSnapshots,
    RunAction,
    SaveSnapshot,
    SkipUpdate,
    WriteRecord,
)
from autopilot.core.config.model import Config
from autopilot.core.config.policy import Trial
from autopilot.core.detectors.base import Detector
from autopilot.core.engine_state import EngineState
from autopilot.core.outcome_tracker import Judged
from autopilot.core.outcomes import BeforeTrial, PendingOutcome
from autopilot.core.records import Decision, Finding, Observation, Outcome, Verdict
from autopilot.core.restorer import SnapshotRestorer


class Decider:
    """Makes decisions and outcomes, and collects the commands that follow from them."""

    def __init__(self, config: Config, state: EngineState) -> None:
        self._dry_run = config.dry_run
        self._state = state
        self._commands: list[Command] = []

    @property
    def has_records(self) -> bool:
        """Whether the present observation has led to a decision or an outcome."""
        return any(isinstance(command, WriteRecord) for command in self._commands)

    def emit(self, *commands: Command) -> None:
        self._commands += commands

    def take_commands(self) -> list[Command]:
        if not self._commands:
            return []
        snapshots = self._state.snapshots
        if "trial" in snapshots.named and self._state.outcomes.trial is None:
            snapshots.named.discard("trial")
            self._commands.append(RetainSnapshots(snapshots.keys))
        elif any(isinstance(command, RestoreSnapshot) for command in self._commands):
            self._commands.append(RetainSnapshots(snapshots.keys))
        commands, self._commands = self._commands, []
        return commands

    def decide(
        self,
        detector: Detector,
        finding: Finding,
        seen: Observation,
        actions: Sequence[Action],
        trial: Trial | None = None,
        policy: int | None = None,
        guard_inputs: dict[str, Any] | None = None,
    ) -> bool:
        """Plans the actions and records the decision. Returns whether to skip the update."""
        state, run = self._state, self._state.run
        run.decisions += 1
        decision = Decision(
            run.decisions,
            seen.step,
            finding.detector,
            [action.name for action in actions],
            finding.message,
            dict(finding.evidence),
            finding.advice,
            time=seen.time,
            intervention=any(action.intervenes for action in actions),
            dry_run=self._dry_run,
            policy=policy,
            guard_inputs=guard_inputs or {},
        )
        pending = PendingOutcome.begin(
            decision, finding, seen, state.stats.loss_stats, detector.wants_progress, trial
        )
        if trial and not seen.facts.get("damaged"):  # a damaged state is none to go back to
            pending.before_trial = self._before_trial(seen)
            pending.normal -= finding.pace * trial.steps
        restorer = SnapshotRestorer(state, decision, finding, seen)
        context = ActionContext(decision, seen, state.overrides, state.stats, restorer)
        context.skip_update = detector.blocks_update
        for action in actions:
            if not decision.gave_up:  # with nothing to go back to, the rest would be moot
                decision.changes.append(action.plan(context))
            restorer.commands.append(RunAction(action, decision))
        decision.gave_up = context.stop and (decision.gave_up or detector.fatal)
        decision.effects = state.overrides.in_force()
        if context.mute or (self._dry_run and context.stop):
            run.muted.append(finding.detector)
        if self._dry_run:
            self.emit(WriteRecord(decision))
            return context.skip_update
        if decision.restored_step is not None:
            pending.note_rollback(decision.restored_step)
        if decision.intervention:
            run.healthy_at_fault = run.healthy_steps
            self.record_outcomes(state.outcomes.supersede(pending, finding.message), seen)
        self.emit(WriteRecord(decision))
        if pending.before_trial:
            state.snapshots.named.add("trial")
            self.emit(SaveSnapshot("trial"))
        self.emit(*restorer.commands, *[SkipUpdate()] * context.skip_update)
        if context.stop:
            self._stop(decision, seen)
        elif decision.intervention:
            state.outcomes.pending.append(pending)
        return context.skip_update

    def record_outcomes(self, judged: Iterable[Judged], seen: Observation) -> None:
        """Records each verdict, and undoes the trials that have failed."""
        for pending, verdict, message, undo in judged:
            outcome = Outcome(pending.decision, seen.step, verdict, message, time=seen.time)
            self.emit(WriteRecord(outcome))
            if undo and pending.before_trial:
                outcome.message += "; the intervention was undone"
                outcome.restored_step = pending.before_trial.step
                self._undo(pending.before_trial)
                self.emit(RestoreSnapshot("trial", pending.decision), SkipUpdate())

    def _stop(self, decision: Decision, seen: Observation) -> None:
        run = self._state.run
        run.stop_reason = f"{decision.detector} at step {seen.step}: {decision.message}"
        run.gave_up = decision.gave_up
        self.record_outcomes(self._state.outcomes.finish(), seen)
        saved = decision.restored_step is not None and not decision.gave_up
        verdict: Verdict = "recovered" if saved else "no_effect"
        message = " and ".join(decision.changes)
        self.emit(WriteRecord(Outcome(decision.id, seen.step, verdict, message, time=seen.time)))

    def _before_trial(self, seen: Observation) -> BeforeTrial:
        state = self._state
        return BeforeTrial(
            seen.updates_done,
            state.detectors.memory(),
            state.overrides.store(),
            state.run.relapses(seen.step),
        )

    def _undo(self, before: BeforeTrial) -> None:
        state = self._state
        state.rewind_to(before.step, before.memory)
        micro_batch = state.overrides.micro_batch  # memory has not grown back meanwhile
        state.overrides.load(before.overrides)
        state.overrides.micro_batch = micro_batch
        state.run.rollbacks = before.rollbacks
