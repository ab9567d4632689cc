"""What the engine does when the user changes the weights, the data or the loss on purpose."""

import math

from autopilot.core.commands import Inform, RetainSnapshots, SaveSnapshot
from autopilot.core.decider import Decider
from autopilot.core.engine_state import EngineState
from autopilot.core.records import Facts, Observation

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
