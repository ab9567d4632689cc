"""Words the conclusion of an investigation as a finding, with what was measured as evidence."""

import math

from autopilot.core.attribution import FAR, known_median
from autopilot.core.engine_state import EngineState
from autopilot.core.investigation import RATE_ROSE, Conclusion, Investigation
from autopilot.core.loss_stats import WINDOW
from autopilot.core.records import Finding, Observation

_FIRST_UPDATES = 4 * WINDOW  # the opening, and the time that it takes to test it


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
    from_the_start = investigation.snapshot is not None and not investigation.snapshot_updates
    opening = from_the_start and state.stats.loss_stats.kept <= _FIRST_UPDATES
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
        then, now = (state.stats.loss_stats.sign * (suspicion.level + by) for by in (0.0, rise))
        message = f"the loss {'fell' if now < then else 'rose'} from {then:.4g} to about {now:.4g}"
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
        unprovoked=bool(evidence["unprovoked"]),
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
        words += f"{abs(gain):.3g} {'better' if gain > 0 else 'worse'}"
    elif cause != "weights":
        words = f"by the gradient, {older} would improve it by at most {max(slope, 0):.3g}"
    elif slope > 0:
        words = f"the gradient points back to {older}, with a slope of {slope:.3g}"
    else:
        words = f"the gradient neither favours {older} nor today's"
    if cause == "weights" and moved >= FAR and investigation.reference is None:
        words += "; the typical weight has moved from those by more than its own size"
    elif cause == "weights" and moved >= FAR:
        words += f"; the weights are {moved:,.0f} times as far from those as the run usually moves"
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
        return "The weights' memory was corrupted: check the hardware and any custom kernels."
    if lr.recent_jump > 1:
        jump = f"{lr.recent_jump:,.0f}-fold at step {lr.jump_step}"
        return f"The loop raised the rate {jump}: check the schedule."
    if investigation.rate_rise >= RATE_ROSE:
        return f"The rate has grown {investigation.rate_rise:,.0f}-fold: check the schedule."
    if overdriven:
        return "It came with the first updates: lower the rate, or add a warm-up."
    return "The cause is unknown. If it returns, lower the rate or clip more tightly."
