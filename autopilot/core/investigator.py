"""Opens an investigation for a suspicion, asks for its tests, and words its conclusion."""

import math

from autopilot.core.attribution import FAR, known_median
from autopilot.core.commands import RunTest
from autopilot.core.engine_state import EngineState
from autopilot.core.investigation import RATE_ROSE, Conclusion, Investigation
from autopilot.core.records import Finding, Observation, Suspicion
from autopilot.core.snapshot_index import SnapshotEntry

_MOVING_AFTER = 2  # lasting changes of the data, after which a rise needs a second witness


def suspect(state: EngineState, suspicion: Suspicion, step: int) -> None:
    """Opens an investigation. Beside an open one, a suspicion that will not come again waits."""
    after_cut = state.run.relapses(step) > 0
    if suspicion.only_after_cut and not after_cut:
        return
    if state.investigation is not None:
        if suspicion.kind != "rise" or suspicion.against_best:
            state.investigation.next_suspicion = suspicion
        return
    stats = state.stats.loss_stats
    rate = state.run.latest_metrics.get("lr", math.nan)
    rate_rise = rate / stats.proven_rate if stats.learned and stats.proven_rate > 0 else 1.0
    state.investigation = investigation = Investigation(suspicion, rate_rise, after_cut)
    crept_up = rate_rise >= RATE_ROSE and state.stats.lr.recent_jump == 1
    if entry := _snapshot_to_test(state, suspicion, suspicion.against_best or crept_up):
        investigation.snapshot, investigation.snapshot_updates = entry.step, entry.updates
        earlier = state.snapshots.previous(entry)
        if earlier and earlier.step >= stats.unfrozen_step:  # else fewer weights were moving then
            investigation.reference = earlier.step
            investigation.reference_updates = entry.updates - earlier.updates


def _snapshot_to_test(state: EngineState, suspicion: Suspicion, best: bool) -> SnapshotEntry | None:
    """The one that a rollback would go to."""
    snapshots, run = state.snapshots, state.run
    if suspicion.kind == "harmful_data":
        return snapshots.before_shift()
    if suspicion.one_batch:
        return snapshots.target(0, run.healthy_steps)
    if best:
        return snapshots.lowest_loss(run.healthy_steps)
    return snapshots.target(max(suspicion.onset, run.rollback_step), run.healthy_steps)


def next_test(investigation: Investigation) -> RunTest:
    investigation.awaiting = True
    return RunTest(investigation.snapshot, investigation.reference, investigation.confirming)


def conclude(state: EngineState, investigation: Investigation) -> Conclusion | None:
    conclusion = investigation.conclude(state.stats.loss_stats.shifts >= _MOVING_AFTER)
    # A warm restart is meant to make the weights worse for a while.
    stats = state.stats
    keeps_some = investigation.rise < 0.75 * (
        stats.loss_stats.start - investigation.suspicion.level
    )
    if conclusion in ("weights", "untested") and stats.lr.restarting and keeps_some:
        return conclusion if investigation.outside else "passed"
    return conclusion


def finding_of(
    state: EngineState, investigation: Investigation, cause: Conclusion, seen: Observation
) -> Finding:
    """What the suspecting detector reports, now that the cause is as clear as it will get."""
    suspicion, rise = investigation.suspicion, investigation.rise
    measured = {
        "slope": investigation.slope,
        "moved": investigation.moved,
        "paired_gain": known_median(investigation.gains),
    }
    lasting = cause in ("weights", "untested")
    outside = investigation.outside
    opening = not investigation.snapshot_updates and investigation.snapshot is not None
    evidence = {
        "cause": cause,
        "lasting": lasting,
        "unprovoked": outside or suspicion.kind == "harmful_data",
        "overdriven": lasting and opening and not outside and suspicion.kind != "harmful_data",
        "lr_rise": investigation.rate_rise,
        "level": suspicion.level,
        "height": rise,
        **suspicion.evidence,
        **{name: value for name, value in measured.items() if not math.isnan(value)},
    }
    message = suspicion.message
    if suspicion.kind == "rise" and not math.isnan(rise):
        message = f"the loss rose from {suspicion.level:.4g} to about {suspicion.level + rise:.4g}"
    if investigation.tests:
        evidence["tested_snapshot"] = investigation.snapshot
        message += f"; {_in_words(investigation, cause)}"
    elif cause == "unknown":
        message += "; no snapshot could be tested"
    return Finding(
        suspicion.detector,
        seen.step,
        message,
        evidence,
        [_advice(state, investigation, cause, bool(evidence["overdriven"]))],
        onset=suspicion.onset,
        normal_loss=None if math.isnan(suspicion.level) else suspicion.level,
        rise=rise,
        lasting=lasting,
        better_snapshot=investigation.snapshot if cause == "weights" else None,
    )


def _in_words(investigation: Investigation, cause: Conclusion) -> str:
    """What was measured."""
    older = f"the weights of step {investigation.snapshot}"
    slope, gain, moved = investigation.slope, known_median(investigation.gains), investigation.moved
    if gain == math.inf:
        words = f"{older} have a finite loss on the same batches"
    elif investigation.gains:
        words = f"on the same {len(investigation.gains)} batches, {older} have a loss "
        words += f"{abs(gain):.3g} {'lower' if gain > 0 else 'higher'}"
    elif cause != "weights":
        words = f"by the gradient, {older} would lower it by at most {max(slope, 0):.3g}"
    elif slope > 0:
        words = f"the gradient points back to {older}, with a slope of {slope:.3g}"
    else:
        words = f"{older} were sound"
    if cause == "weights" and moved >= FAR:
        usual = "the run usually moves" if investigation.reference is not None else "is usual"
        words += f"; the weights are {moved:,.0f} times as far from those as {usual}"
    return words


def _advice(
    state: EngineState, investigation: Investigation, cause: Conclusion, overdriven: bool
) -> str:
    lr = state.stats.lr
    if cause == "data":
        return "If the data or the loss was not meant to change here, look at them."
    if investigation.suspicion.kind == "harmful_data":
        return f"Look for wrong labels in the data that came after step {investigation.snapshot}."
    if investigation.outside:
        return "Something other than the optimizer wrote the weights: look for writes to `.data`."
    if lr.recent_jump > 1:
        jump = f"{lr.recent_jump:,.0f}-fold at step {lr.jump_step}"
        return f"The loop raised the rate {jump}: check the schedule."
    if investigation.rate_rise >= RATE_ROSE:
        return f"The rate has grown {investigation.rate_rise:,.0f}-fold: check the schedule."
    if overdriven:
        return "It came with the first updates: lower the rate, or add a warm-up."
    return "The cause is unknown. If it returns, lower the rate or clip more tightly."
