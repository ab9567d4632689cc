"""Turns findings, operators' commands and deliberate changes into decisions and their commands."""

import copy
import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from autopilot.config.policy import Trial
from autopilot.config.steering import NARROWING, SteeringCommand
from autopilot.engine.actions import Action, ActionContext, Rollback, SkipStep, Stop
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
from autopilot.engine.policies import NoPolicy
from autopilot.engine.snapshot_index import SnapshotEntry
from autopilot.engine.state import EngineState
from autopilot.records import Decision, Facts, Finding, Observation, Outcome, Verdict

OPERATOR = "operator"  # the detector's name in an operator's decisions
_WRITTEN = "the loop has changed the weights"
_LOST_ADVICE = (
    "Check that nothing else deletes files in the run folder, and that its disk is sound."
)


class _LoadPolicies(Action):
    """Stands in a decision for the policies that the engine has just loaded."""

    name = "load_policies"
    intervenes = False

    def plan(self, context: ActionContext) -> str:
        return "loaded new policies"


class Decider:
    """Makes an engine's decisions and outcomes, and emits the commands that follow from them."""

    def __init__(self, state: EngineState) -> None:
        self.findings: list[Finding] = []  # of the latest observation
        self._state = state

    def respond(self, detector: Detector, finding: Finding, seen: Observation) -> bool:
        """Completes a finding and has it answered. Returns whether to skip the update."""
        progress = self._state.progress
        if finding.detector in progress.muted_detectors:
            return self._state.config.dry_run  # there, it stands for a stop
        if "rank" in seen.facts:
            finding.evidence.setdefault("rank", seen.facts["rank"])
            finding.message += f" (on rank {seen.facts['rank']})"
        self._cite_mistakes(detector, finding)
        if detector.names_a_mistake:
            progress.mistakes += [finding.detector] * (finding.detector not in progress.mistakes)
            progress.damaging_mistake |= detector.causes_damage(finding)
        self.findings.append(finding)
        return self._answer(detector, finding, seen)

    def _cite_mistakes(self, detector: Detector, finding: Finding) -> None:
        """Points a finding about the course of training to the mistakes named before it.

        One that explains the curve takes the place of advice that was guessed from the curve.
        """
        mistakes = self._state.progress.mistakes
        is_damage = finding.lasting is not None
        if not (mistakes and (is_damage or detector.wants_progress or detector.sees == ("eval",))):
            return
        named = " and ".join(mistakes)
        known = self._state.detectors.by_name
        explained = any(known[name].has_explained_the_curve() for name in mistakes if name in known)
        if explained and not (finding.lasting or detector.fatal or detector.names_a_mistake):
            finding.advice.clear()
        finding.advice.insert(0, f"First mend what {named} reported, which may be the cause.")
        finding.evidence.setdefault("known_mistakes", named)

    def _answer(self, detector: Detector, finding: Finding, seen: Observation) -> bool:
        """Finds the policy for a finding and has it decided. Returns whether to skip the update."""
        state, outcomes = self._state, self._state.outcomes
        if (trial := outcomes.trial) and trial.wants_progress:
            before = trial.before_trial
            lowered = before and state.overrides.lr_factor < before.overrides.lr_factor
            if finding.lasting and not lowered:  # a bold remedy has done damage, so it is undone
                self.record_outcomes([outcomes.end_trial(trial, "worse", finding.message)], seen)
                return True
            if detector.wants_progress:
                return False
        ladder, metrics = state.detectors.ladders[finding.detector], state.progress.latest_metrics
        circumstances = self._circumstances(finding, seen)
        decide = partial(
            self.decide,
            guard_inputs=ladder.metrics_tested(metrics) | circumstances,
            wants_progress=detector.wants_progress,
            blocks_update=detector.blocks_update,
            fatal=detector.fatal,
        )
        choice = ladder.choose(seen.step, circumstances | finding.evidence, metrics)
        if isinstance(choice, int):
            policy = state.config.policies[choice]
            if not state.config.dry_run:
                detector.note_policy(finding, policy)
            return decide(finding, seen, policy.do, policy.trial, policy=choice)
        if detector.fatal and choice is NoPolicy.SPENT:
            finding.message += ", and its policies are spent"
            return decide(finding, seen, (Stop(),) if seen.kind == "oom" else (Rollback(), Stop()))
        if detector.blocks_update and seen.kind == "step":
            return decide(finding, seen, (SkipStep(),))
        return False

    def _circumstances(self, finding: Finding, seen: Observation) -> dict[str, Any]:
        """What any guard can test besides the finding's evidence and the metrics."""
        stats, relapses = self._state.stats, self._state.progress.relapses(seen.step)
        jump = stats.lr.jump_behind(finding.onset or seen.step, relapses > 0)
        losses = stats.loss_stats
        # Before the loss has fallen, a jump may be the end of a warm-up from a useless rate.
        rate_worked = losses.learned or losses.best < 0.9 * losses.start
        return {
            "step": seen.step,
            "learned": losses.learned,
            "relapses": relapses,
            "mistake": self._state.progress.damaging_mistake,
            "lr_jump": jump / self._state.overrides.cancelled_lr_jump if rate_worked else 1.0,
        }

    def decide(
        self,
        finding: Finding,
        seen: Observation,
        actions: Sequence[Action],
        trial: Trial | None = None,
        *,
        policy: int | None = None,
        guard_inputs: dict[str, Any] | None = None,
        wants_progress: bool = False,
        blocks_update: bool = False,
        fatal: bool = False,
    ) -> bool:
        """Plans the actions and records the decision. Returns whether to skip the update.

        The three flags mean what they do on a `Detector`.
        """
        state, progress, dry_run = self._state, self._state.progress, self._state.config.dry_run
        progress.decisions += 1
        updates = state.stats.loss_stats.steps_kept
        if not trial and (steps := max(each.trial_steps(finding, updates) for each in actions)):
            trial = Trial(steps=steps)
        decision = Decision(
            progress.decisions,
            seen.step,
            finding.detector,
            [action.name for action in actions],
            finding.message,
            dict(finding.evidence),
            finding.advice,
            time=seen.time,
            intervention=any(action.intervenes for action in actions),
            dry_run=dry_run,
            policy=policy,
            guard_inputs=guard_inputs or {},
        )
        pending = PendingOutcome.begin(
            decision, finding, seen, state.stats.loss_stats, wants_progress, trial
        )
        if trial and not seen.facts.get("damaged"):  # a damaged state is none to go back to
            pending.before_trial = self._before_trial(seen)
            pending.normal -= finding.pace * trial.steps
        restorer = SnapshotRestorer(state, decision, finding, seen)
        context = ActionContext(decision, seen, state.overrides, state.stats, restorer)
        context.skip_update = blocks_update
        for action in actions:
            if not decision.gave_up:  # with nothing to go back to, the rest would be moot
                decision.changes.append(action.plan(context))
            restorer.commands.append(RunAction(action, decision))
        unmended = finding.lasting and decision.restored_step is not None
        decision.gave_up = context.stop and bool(decision.gave_up or fatal or unmended)
        decision.effects = state.overrides.in_force()
        if context.mute or (dry_run and context.stop):
            progress.muted_detectors.append(finding.detector)
        if dry_run:
            state.emit(WriteRecord(decision))
            return context.skip_update
        if decision.restored_step is not None:
            pending.note_rollback(decision.restored_step)
        if decision.intervention:
            progress.healthy_steps_at_last_fault = progress.healthy_steps
            self.record_outcomes(state.outcomes.supersede(pending, finding.message), seen)
        state.emit(WriteRecord(decision))
        if pending.before_trial:
            state.snapshots.named.add("trial")
            state.emit(SaveSnapshot("trial"))
        state.emit(*restorer.commands, *[SkipUpdate()] * context.skip_update)
        if context.stop:
            self._stop(decision, seen)
        elif decision.intervention and seen.kind not in ("data", "died"):  # no loss judges those
            state.outcomes.pending.append(pending)
        return context.skip_update

    def record_outcomes(self, judged: Iterable[Judged], seen: Observation) -> None:
        """Records each verdict, and undoes the trials that have failed."""
        for pending, verdict, message, undo in judged:
            outcome = Outcome(pending.decision, seen.step, verdict, message, time=seen.time)
            self._state.emit(WriteRecord(outcome))
            if undo and pending.before_trial:
                outcome.message += "; the intervention was undone"
                outcome.restored_step = pending.before_trial.step
                self._undo(pending.before_trial)
                self._state.emit(RestoreSnapshot("trial", pending.decision), SkipUpdate())

    def _stop(self, decision: Decision, seen: Observation) -> None:
        state, progress = self._state, self._state.progress
        progress.stop_reason = f"{decision.detector} at step {seen.step}: {decision.message}"
        progress.stopped_by_operator = decision.detector == OPERATOR
        progress.gave_up = decision.gave_up
        self.record_outcomes(state.outcomes.finish(), seen)
        saved = decision.restored_step is not None and not decision.gave_up
        verdict: Verdict = "recovered" if saved else "no_effect"
        message = " and ".join(decision.changes)
        state.emit(WriteRecord(Outcome(decision.id, seen.step, verdict, message, time=seen.time)))

    def _before_trial(self, seen: Observation) -> BeforeTrial:
        state = self._state
        return BeforeTrial(
            seen.updates_done,
            state.detectors.memory(),
            copy.deepcopy(state.overrides),
            state.progress.relapses(seen.step),
        )

    def _undo(self, before: BeforeTrial) -> None:
        state = self._state
        state.rewind_to(before.step, before.detectors)
        state.progress.rollbacks_in_a_row = before.rollbacks
        self._undo_overrides(before)

    def _undo_overrides(self, before: BeforeTrial) -> None:
        state = self._state
        before.overrides.keep_memory_remedies(state.overrides)
        before.overrides.configure_clip(state.config.clip_norm)  # a resume may lie in between
        state.overrides = before.overrides

    def _end_trial_at_change(self, seen: Observation) -> None:
        """The script's weights stand, but a setting that was not shown to help does not."""
        trial = self._state.outcomes.trial
        if trial is None or trial.undo_only_if_worse:
            return
        for judged in self._state.outcomes.cut_trial_short():
            if judged.undo and trial.before_trial:
                self._undo_overrides(trial.before_trial)
            self.record_outcomes([judged._replace(undo=False)], seen)

    def obey(self, seen: Observation) -> bool:
        """Decides on an operator's command. Returns whether the update in hand is to be skipped.

        It comes in the facts of a step, so every rank and every replay takes it at that step.
        """
        state, command = self._state, SteeringCommand.model_validate(seen.facts["steer"])
        if command.policies is not None:
            state.use_policies(command.policies)
        if command.id == NARROWING:  # no operator has decided anything
            return False
        actions = command.actions or (_LoadPolicies(),)
        message = f"a command came from {command.source}"
        if command.trial:
            message += f", on trial for {command.trial.steps:,} steps"
        if any(action.intervenes for action in actions) and self._keep_open_trial(seen):
            message += "; the trial that was open can no longer be undone"
        finding = Finding(OPERATOR, seen.step, message, {"command": command.id})
        # Its trial wants progress: it compares the loss before and after, and ends at any damage.
        skipped = self.decide(finding, seen, actions, command.trial, wants_progress=True)
        outcomes, windows = state.outcomes, state.stats.loss_stats.windows
        if (trial := outcomes.trial) and trial.decision == state.progress.decisions:
            trial.undo_only_if_worse = True
            if windows:  # a mean over more steps lags a falling loss, and so would hide a rise
                trial.before = min(trial.before, windows[-1].mean)
        else:  # it answers no fault, so there is nothing to recover from
            outcomes.pending = [
                p for p in outcomes.pending if p.decision != state.progress.decisions
            ]
        return skipped

    def _keep_open_trial(self, seen: Observation) -> bool:
        """Undoing an earlier trial would take a command back with it, so that trial stands."""
        trial = self._state.outcomes.trial
        if trial is None:
            return False
        trial.before_trial = None
        if trial.detector == OPERATOR:
            self._state.outcomes.pending.remove(trial)
            self.record_outcomes([Judged(trial, *trial.verdict())], seen)
        return True

    def action_failed(self, seen: Observation) -> None:
        failed = self._state.outcomes.action_failed(seen.facts["decision"], seen.facts["error"])
        self.record_outcomes(failed, seen)

    def roll_back_further(self, seen: Observation) -> None:
        """Closes a rollback whose snapshot could not be read, and decides on one to the next."""
        self.action_failed(seen)
        progress = self._state.progress
        before = copy.copy(progress)
        finding = Finding("lost_snapshot", seen.step, seen.facts["error"], advice=[_LOST_ADVICE])
        rollback = Rollback(rewind_schedule=seen.facts.get("rewind_schedule", False))
        actions = (rollback, Stop()) if before.stop_reason else (rollback,)
        self.decide(finding, seen, actions, fatal=before.gave_up)
        # It is the same fault, so it is no relapse and no new reason to stop.
        progress.rollbacks_in_a_row = before.rollbacks_in_a_row
        if before.stop_reason:
            progress.stop_reason = before.stop_reason
            progress.stopped_by_operator = before.stopped_by_operator

    def accept_change(self, seen: Observation) -> None:
        """Answers a deliberate change. No rollback goes back past it.

        A write that leaves the weights about where they were, as a swap with their average for
        validation does, keeps the baseline and the best validation.
        """
        if "reason" in seen.facts:
            self.start_again(seen, seen.facts["reason"] or "a change is expected")
        elif is_slight(seen.facts):
            self._end_trial_at_change(seen)
            self._bar_rollbacks(seen)
        else:
            self.start_again(seen)

    def start_again(self, seen: Observation, reason: str = _WRITTEN) -> None:
        """From here on, nothing that came before says what is normal or best."""
        state = self._state
        self._end_trial_at_change(seen)
        self.record_outcomes(state.outcomes.finish(), seen)
        state.outcomes.pending.clear()
        state.detectors.start_again()
        state.progress.forget_best()
        state.progress.rollbacks_in_a_row = 0
        state.snapshots.named.discard("best")
        self._bar_rollbacks(seen)
        remark = f"{reason}: the baseline starts again, and no rollback goes further back"
        state.emit(Inform(remark))

    def _bar_rollbacks(self, seen: Observation) -> None:
        state, snapshots, step = self._state, self._state.snapshots, seen.updates_done
        state.investigation = None
        if trial := state.outcomes.trial:
            trial.before_trial = None
        if seen.facts.get("snapshot"):
            snapshots.restart(state.snapshot_entry(step))
            state.emit(RetainSnapshots(snapshots.keys), SaveSnapshot(step))
        else:
            snapshots.entries = []
            state.emit(RetainSnapshots(snapshots.keys))


def is_slight(facts: Facts) -> bool:
    """Whether a write has moved the weights little further than training usually does."""
    return facts.get("distance", math.inf) < 2 * facts.get("reference_distance", 0.0)


class SnapshotRestorer:
    """Takes the engine back to a snapshot, and lists the `commands` for the live run to follow."""

    def __init__(
        self, state: EngineState, decision: Decision, finding: Finding, seen: Observation
    ) -> None:
        self.commands: list[Command] = []
        self._state, self._decision, self._finding, self._seen = state, decision, finding, seen

    def roll_back(self, rewind_schedule: bool) -> int | None:
        """Returns the step that the run goes back to, or None where there is no snapshot."""
        entry = self._target()
        returned = self._state.progress.note_rollback(
            self._finding.step, not self._finding.unprovoked
        )
        untested = self._finding.lasting and self._finding.better_snapshot is None
        if entry and returned and untested and "stop" not in self._decision.actions:
            entry = self._state.as_good_and_older(entry)
        if entry is None:
            return None
        if not self._decision.dry_run:
            self._state.rewind_to(entry.step, entry.detectors)
        self.commands.append(RestoreSnapshot(entry.step, self._decision.id, rewind_schedule))
        return entry.step

    def restore_best(self) -> tuple[int, float] | None:
        """Returns the step and value of the best validation, or None where there is none."""
        state, progress, step = self._state, self._state.progress, self._seen.updates_done
        if progress.best_step is None:
            return None
        self.commands.append(RestoreSnapshot("best", self._decision.id))
        # Later snapshots hold the weights that were just discarded, so no rollback may use them.
        if not self._decision.dry_run:
            state.snapshots.forget_after(progress.best_step)
            state.investigation = None
            if not self._seen.facts.get("damaged") and "stop" not in self._decision.actions:
                state.snapshots.restart(state.snapshot_entry(step))
                self.commands.append(SaveSnapshot(step))
        return progress.best_step, progress.best_value

    def _target(self) -> SnapshotEntry | None:
        """The snapshot that tested better, else the newest from before the trouble began."""
        state, finding = self._state, self._finding
        snapshots, progress, lr = state.snapshots, state.progress, state.stats.lr
        if "stop" in self._decision.actions and finding.lasting:  # these weights are the last word
            return snapshots.lowest_loss(progress.healthy_steps)
        # Trouble cannot be older than the last rollback, whatever a detector's window spans.
        onset = max(finding.onset or finding.step, progress.last_rollback_step)
        if state.investigation:  # it began with the rise that was being looked into
            onset = min(
                onset, max(state.investigation.suspicion.onset, progress.last_rollback_step)
            )
        if tested := snapshots.find(finding.better_snapshot):
            onset = tested.step + 1
        if lr.jump_behind(finding.onset or finding.step, progress.relapses(finding.step) > 0) > 1:
            onset = min(onset, lr.jump_step)
        return snapshots.target(onset, progress.healthy_steps)
