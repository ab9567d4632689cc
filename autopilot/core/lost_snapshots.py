"""What the engine does when the live run no longer has a snapshot that the index lists."""

from collections.abc import Collection

from autopilot.core.actions.recovery import Rollback, Stop
from autopilot.core.decider import Decider
from autopilot.core.detectors.base import Detector
from autopilot.core.engine_state import EngineState
from autopilot.core.records import Finding, Observation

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
