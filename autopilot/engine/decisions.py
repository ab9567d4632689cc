"""Turns a finding into a decision: the policy that answers it, its actions and its snapshot."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from autopilot.config.model import Config
from autopilot.config.policy import Trial
from autopilot.engine.actions.base import Action, ActionContext
from autopilot.engine.actions.recovery import Rollback, SkipStep, Stop
from autopilot.engine.commands import (
    Command,
    Inform,
    RestoreSnapshot,
    RetainSnapshots,
    RunAction,
    SaveSnapshot,
    SkipUpdate,
    WriteRecord,
)
from autopilot.engine.detectors.base import Detector
from autopilot.engine.outcomes import BeforeTrial, Judged, PendingOutcome
from autopilot.engine.policy_chain import NoPolicy
from autopilot.engine.snapshots import SnapshotEntry
from autopilot.engine.state import EngineState
from autopilot.records import Decision, Facts, Finding, Observation, Outcome, Verdict

_AS_GOOD = 0.02  # of the run's gain


class SnapshotRestorer:
    """Takes the engine back to a snapshot, and lists the `commands` for the live run to follow."""

    def __init__(
        self, state: EngineState, decision: Decision, finding: Finding, seen: Observation
    ) -> None:
        self.commands: list[Command] = []
        self._state, self._decision, self._finding, self._seen = state, decision, finding, seen

    def roll_back(self, rewind_schedule: bool) -> int | None:
        entry = self._target()
        returned = self._state.run.note_rollback(self._finding.step, not self._finding.unprovoked)
        untested = self._finding.lasting and self._finding.better_snapshot is None
        if entry and returned and untested and "stop" not in self._decision.actions:
            entry = self._one_further_back(entry)
        if entry is None:
            return None
        if not self._decision.dry_run:
            self._state.rewind_to(entry.step, entry.memory)
        self.commands.append(RestoreSnapshot(entry.step, self._decision.id, rewind_schedule))
        return entry.step

    def restore_best(self) -> tuple[int, float] | None:
        state, run, step = self._state, self._state.run, self._seen.updates_done
        if run.best_step is None:
            return None
        self.commands.append(RestoreSnapshot("best", self._decision.id))
        # Later snapshots hold the weights that were just discarded, so no rollback may use them.
        if not self._decision.dry_run:
            state.snapshots.forget_after(run.best_step)
            state.investigation = None
            if not self._seen.facts.get("damaged") and "stop" not in self._decision.actions:
                state.snapshots.restart(state.snapshot_entry(step))
                self.commands.append(SaveSnapshot(step))
        return run.best_step, run.best_value

    def _target(self) -> SnapshotEntry | None:
        """The snapshot that tested better, else the newest from before the trouble began."""
        state, finding = self._state, self._finding
        snapshots, run, lr = state.snapshots, state.run, state.stats.lr
        if "stop" in self._decision.actions and finding.lasting:  # these weights are the last word
            return snapshots.lowest_loss(run.healthy_steps)
        # Trouble cannot be older than the last rollback, whatever a detector's window spans.
        onset = max(finding.onset or finding.step, run.rollback_step)
        if state.investigation:  # it began with the rise that was being looked into
            onset = min(onset, max(state.investigation.suspicion.onset, run.rollback_step))
        if tested := snapshots.find(finding.better_snapshot):
            onset = tested.step + 1
        if lr.jump_behind(finding.onset or finding.step, run.relapses(finding.step) > 0) > 1:
            onset = min(onset, lr.jump_step)
        return snapshots.target(onset, run.healthy_steps)

    def _one_further_back(self, entry: SnapshotEntry) -> SnapshotEntry:
        """Damage that returns may lie in the last target, so an equally good older one serves."""
        older = self._state.snapshots.previous(entry)
        little = self._state.stats.loss_stats.share_of_progress(entry.loss, _AS_GOOD)
        return older if older and older.loss < entry.loss + little else entry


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


class Responder:
    """Picks the actions for each finding, and hands them to the decider."""

    def __init__(self, config: Config, state: EngineState, decider: Decider) -> None:
        self.config = config
        self.findings: list[Finding] = []  # of the latest observation
        self._state, self._decider = state, decider

    def respond(self, detector: Detector, finding: Finding, seen: Observation) -> bool:
        """Completes a finding and has it answered. Returns whether to skip the update."""
        run = self._state.run
        if finding.detector in run.muted:
            return self.config.dry_run  # there, it stands for a stop
        if "rank" in seen.facts:
            finding.evidence.setdefault("rank", seen.facts["rank"])
            finding.message += f" (on rank {seen.facts['rank']})"
        if detector.names_a_mistake:
            run.mistakes += [finding.detector] * (finding.detector not in run.mistakes)
            run.damaging_mistake |= detector.causes_damage(finding)
        elif run.mistakes and (finding.lasting is not None or detector.wants_progress):
            named = " and ".join(run.mistakes)
            finding.advice.insert(0, f"First mend what {named} reported, which may be the cause.")
            finding.evidence.setdefault("known_mistakes", named)
        self.findings.append(finding)
        return self._answer(detector, finding, seen)

    def _answer(self, detector: Detector, finding: Finding, seen: Observation) -> bool:
        """Finds the policy for a finding and has it decided. Returns whether to skip the update."""
        outcomes, decider = self._state.outcomes, self._decider
        if (trial := outcomes.trial) and trial.wants_progress:
            if finding.lasting:  # a bold remedy has done damage, so it is undone at once
                decider.record_outcomes([outcomes.end_trial(trial, "worse", finding.message)], seen)
                return True
            if detector.wants_progress:
                return False
        chain, metrics = (
            self._state.detectors.chains[finding.detector],
            self._state.run.latest_metrics,
        )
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
        stats, relapses = self._state.stats, self._state.run.relapses(seen.step)
        jump = stats.lr.jump_behind(finding.onset or seen.step, relapses > 0)
        losses = stats.loss_stats
        # Before the loss has fallen, a jump may be the end of a warm-up from a useless rate.
        rate_worked = losses.learned or losses.best < 0.9 * losses.start
        return {
            "step": seen.step,
            "learned": losses.learned,
            "relapses": relapses,
            "mistake": self._state.run.damaging_mistake,
            "lr_jump": jump / self._state.overrides.cancelled_lr_jump if rate_worked else 1.0,
        }


_ADVICE = "Check that nothing else deletes files in the run folder, and that its disk is sound."


class _LostSnapshot(Detector):
    """Stands in the place of the detector in such a decision. It is never registered."""

    name = "lost_snapshot"


class _LostAtGivingUp(_LostSnapshot):
    """The same where the rollback was the last act of a run that gave up."""

    fatal = True


def forget(state: EngineState, steps: Collection[int]) -> None:
    snapshots = state.snapshots
    snapshots.entries = [entry for entry in snapshots.entries if entry.step not in steps]


def roll_back_further(seen: Observation, state: EngineState, decider: Decider) -> None:
    """Closes a rollback whose snapshot could not be read, and decides on one to the next."""
    facts, run = seen.facts, state.run
    forget(state, facts["lost_snapshots"])
    decider.record_outcomes(state.outcomes.action_failed(facts["decision"], facts["error"]), seen)
    detector = (_LostAtGivingUp if run.gave_up else _LostSnapshot)(None, state.stats)
    finding = Finding(detector.name, seen.step, facts["error"], advice=[_ADVICE])
    reason, rollbacks = run.stop_reason, run.rollbacks
    rollback = Rollback(rewind_schedule=facts.get("rewind_schedule", False))
    decider.decide(detector, finding, seen, (rollback, Stop()) if reason else (rollback,))
    run.stop_reason, run.rollbacks = reason or run.stop_reason, rollbacks  # it is the same fault


_WRITTEN = "the loop has changed the weights"


def accept(seen: Observation, state: EngineState, decider: Decider) -> None:
    """Answers a `change`. No rollback goes back past it.

    A write that leaves the weights about where they were, as a swap with their average for
    validation does, keeps the baseline and the best validation.
    """
    facts = seen.facts
    if "reason" in facts:
        start_again(seen, state, decider, facts["reason"] or "a change is expected")
    elif is_slight(facts):
        _bar_rollbacks(seen, state, decider)
    else:
        start_again(seen, state, decider)


def is_slight(facts: Facts) -> bool:
    """Whether a write has moved the weights little further than training usually does."""
    return facts.get("distance", math.inf) < 2 * facts.get("reference_distance", 0.0)


def start_again(
    seen: Observation, state: EngineState, decider: Decider, reason: str = _WRITTEN
) -> None:
    """From here on, nothing that came before says what is normal or best."""
    decider.record_outcomes(state.outcomes.finish(), seen)
    state.outcomes.pending.clear()
    state.detectors.start_again()
    state.run.forget_best()
    state.run.rollbacks = 0
    state.snapshots.named.discard("best")
    _bar_rollbacks(seen, state, decider)
    decider.emit(Inform(f"{reason}: the baseline starts again, and no rollback goes further back"))


def _bar_rollbacks(seen: Observation, state: EngineState, decider: Decider) -> None:
    snapshots, step = state.snapshots, seen.updates_done
    state.investigation = None
    if trial := state.outcomes.trial:
        trial.before_trial = None
    if seen.facts.get("snapshot"):
        snapshots.restart(state.snapshot_entry(step))
        decider.emit(RetainSnapshots(snapshots.keys), SaveSnapshot(step))
    else:
        snapshots.entries = []
        decider.emit(RetainSnapshots(snapshots.keys))
