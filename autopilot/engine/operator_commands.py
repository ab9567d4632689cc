"""Turns an operator's steering command into a decision, as a policy's actions would be.

A command arrives in the facts of a step, so every rank and every replay takes it at that step.
"""

from autopilot.config.model import Config
from autopilot.config.steering import NARROWING, SteeringCommand, fingerprint, with_policies
from autopilot.engine import state as engine_state
from autopilot.engine.actions.base import Action, ActionContext
from autopilot.engine.decisions import Decider
from autopilot.engine.detector_set import DetectorSet
from autopilot.engine.detectors.base import Detector
from autopilot.engine.outcomes import Judged
from autopilot.engine.state import EngineState
from autopilot.engine.stored_state import StoredPolicies
from autopilot.records import Finding, Observation

OPERATOR = "operator"


class _Operator(Detector):
    """Stands in the place of the detector in an operator's decisions. It is never registered."""

    name = OPERATOR
    wants_progress = True  # so a trial compares the loss before and after, and ends at any damage


class _LoadPolicies(Action):
    """Stands in a decision for the policies that the engine has just loaded."""

    name = "load_policies"
    intervenes = False

    def plan(self, context: ActionContext) -> str:
        return "loaded new policies"


def decide(
    command: SteeringCommand, seen: Observation, state: EngineState, decider: Decider
) -> bool:
    """Makes the command's decision. Returns whether the update in hand is to be skipped."""
    if command.id == NARROWING:  # no operator has decided anything
        return False
    actions = command.actions or (_LoadPolicies(),)
    message = f"a command came from {command.source}"
    if command.trial:
        message += f", on trial for {command.trial.steps:,} steps"
    if any(action.intervenes for action in actions) and _keep_open_trial(seen, state, decider):
        message += "; the trial that was open can no longer be undone"
    finding = Finding(OPERATOR, seen.step, message, {"command": command.id})
    skipped = decider.decide(_Operator(None, state.stats), finding, seen, actions, command.trial)
    outcomes, windows = state.outcomes, state.stats.loss_stats.windows
    if (trial := outcomes.trial) and trial.decision == state.run.decisions:
        trial.undo_only_if_worse = True
        if windows:  # a mean over more steps lags a falling loss, and so would hide a rise
            trial.before = min(trial.before, windows[-1].mean)
    else:  # it answers no fault, so there is nothing to recover from
        outcomes.pending = [p for p in outcomes.pending if p.decision != state.run.decisions]
    return skipped


def use_policies(state: EngineState, config: Config) -> None:
    """Replaces the detectors and policies. Statistics carry over, and limits start again."""
    stored = engine_state.store(state, lambda _: None)
    stored.policy_usage = {}
    state.detectors = DetectorSet(config, state.stats)
    engine_state.load(state, config, stored.model_dump())


def config_in_force(configured: Config, stored: StoredPolicies | None) -> Config:
    """The config with an operator's policies, unless the user has since edited their own."""
    if stored is None or stored.replaces != fingerprint(configured):
        return configured
    return with_policies(configured, stored.loaded)


def stopped_by_operator(stop_reason: str | None) -> bool:
    return stop_reason is not None and stop_reason.startswith(f"{OPERATOR} at step ")


def _keep_open_trial(seen: Observation, state: EngineState, decider: Decider) -> bool:
    """Undoing an earlier trial would take this command back with it, so that trial stands."""
    trial = state.outcomes.trial
    if trial is None:
        return False
    trial.before_trial = None
    if trial.detector == OPERATOR:
        state.outcomes.pending.remove(trial)
        decider.record_outcomes([Judged(trial, *trial.verdict())], seen)
    return True
