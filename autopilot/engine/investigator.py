"""Takes each suspicion through its tests to a conclusion, and has that acted on."""

import math

from autopilot.engine import decisions as deliberate_changes
from autopilot.engine.baseline import WINDOW
from autopilot.engine.blame import FAR, RATE_ROSE, Conclusion, Investigation, known_median
from autopilot.engine.commands import Inform, RunTest
from autopilot.engine.decisions import Decider, Responder
from autopilot.engine.snapshots import SnapshotEntry
from autopilot.engine.state import EngineState
from autopilot.records import Finding, Observation, Suspicion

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


_MOVING_AFTER = 2  # changes of the data, after which the objective counts as a moving one
_RESTART_SHARE = 0.75  # of the run's gain, which a warm restart may undo


class Investigator:
    """Runs one investigation at a time. Only this and a deliberate change move the baseline."""

    def __init__(self, state: EngineState, decider: Decider, responder: Responder) -> None:
        self._state, self._decider, self._responder = state, decider, responder

    def suspect(self, suspicion: Suspicion, step: int) -> None:
        """Opens an investigation. If one is open, a suspicion that will not come again waits."""
        state = self._state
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
            if earlier and not _held_back_since(state, earlier.step):
                investigation.reference = earlier.step
                investigation.reference_updates = entry.updates - earlier.updates

    def add_step(self, investigation: Investigation, seen: Observation) -> None:
        """Asks for the step's test, or draws the conclusion where none is wanted."""
        investigation.add_step(seen.minimized_loss)
        if investigation.wants_test and not investigation.awaiting:
            investigation.awaiting = True
            paired = investigation.confirming
            self._decider.emit(RunTest(investigation.snapshot, investigation.reference, paired))
        else:
            self._conclude(investigation, seen)

    def add_test(self, seen: Observation) -> None:
        state = self._state
        if state.investigation is None:
            return
        if seen.facts.get("tracked_write"):  # the script's habit, such as a decay, is the cause
            deliberate_changes.start_again(seen, state, self._decider)
        else:
            state.investigation.add_test(seen.facts, state.stats.loss_stats.kept)
            self._conclude(state.investigation, seen)

    def _conclude(self, investigation: Investigation, seen: Observation) -> None:
        state, suspicion = self._state, investigation.suspicion
        conclusion = investigation.conclude(state.stats.loss_stats.shifts >= _MOVING_AFTER)
        if conclusion is None:
            return
        state.investigation = None
        if conclusion != "passed" and not self._is_warm_restart(investigation, conclusion):
            self._report(investigation, conclusion, seen)
            return
        if suspicion.remark and investigation.rises[-1] < suspicion.least:
            self._decider.emit(Inform(suspicion.remark))
        if investigation.next_suspicion:
            self.suspect(investigation.next_suspicion, seen.step)

    def _is_warm_restart(self, investigation: Investigation, conclusion: Conclusion) -> bool:
        """A restart of the schedule is meant to make the weights worse for a while."""
        stats = self._state.stats
        if conclusion not in ("weights", "untested") or investigation.outside:
            return False
        gain = stats.loss_stats.start - investigation.suspicion.level
        return stats.lr.restarting and investigation.rise < _RESTART_SHARE * gain

    def _report(self, investigation: Investigation, cause: Conclusion, seen: Observation) -> None:
        state, suspicion = self._state, investigation.suspicion
        loss_stats, snapshots = state.stats.loss_stats, state.snapshots
        detector = state.detectors.by_name.get(suspicion.detector)
        if detector is None:  # the config has changed at a resume
            return
        if cause == "data" and state.run.damaging_mistake:  # the gradients were not the batch's own
            cause = "unknown"
        finding = finding_of(state, investigation, cause, seen)
        detector.move_baseline()  # so that it reports once; a rollback brings the old one back
        if not finding.lasting:
            serious = finding.rise > suspicion.serious and not suspicion.one_batch
            snapshots.note_shift(investigation.snapshot if serious else snapshots.shift_step)
            if not serious:
                return
            loss_stats.move_baseline(suspicion.level + finding.rise)
            state.detectors.move_baseline()
        decisions = state.run.decisions
        self._responder.respond(detector, finding, seen)
        unanswered = state.run.decisions == decisions
        if cause == "data" and unanswered and loss_stats.shifts <= _MOVING_AFTER:
            note = f"{finding.message}. The data has changed, so nothing is done."
            self._decider.emit(Inform(note))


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


def _held_back_since(state: EngineState, step: int) -> bool:
    """Whether frozen weights or a tighter clip have made the run's pace since `step` too slow."""
    stats = state.stats.loss_stats
    clip_norm = state.run.latest_metrics.get("clip_norm", math.nan)
    tighter = (each.last_step > step and 3 * each.clip_norm < clip_norm for each in stats.windows)
    return step < stats.unfrozen_step or any(tighter)
