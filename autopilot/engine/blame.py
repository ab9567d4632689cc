"""Has a detector's suspicion tested on a snapshot, and reports whether the weights are to blame."""

import math
from typing import TYPE_CHECKING

from autopilot.engine.commands import Inform, RunTest
from autopilot.engine.investigation import Conclusion, Investigation, typical
from autopilot.engine.snapshot_index import SnapshotEntry
from autopilot.engine.thresholds import (
    DEEPEST_CUT,
    DIED,
    FAR,
    FIRST_CUT,
    MOVING_AFTER,
    OPENING_STEPS,
    RATE_ROSE,
    RESTART_SHARE,
)
from autopilot.records import Finding, Observation, Suspicion

if TYPE_CHECKING:
    from autopilot.engine.decisions import Decider
    from autopilot.engine.state import EngineState


class Investigator:
    """Runs one investigation at a time. Only this and a deliberate change move the baseline."""

    def __init__(self, state: "EngineState", decider: "Decider") -> None:
        self._state, self._decider = state, decider

    def suspect(self, suspicion: Suspicion, step: int) -> None:
        """Opens an investigation. If one is open, a suspicion that will not come again waits."""
        state, stats = self._state, self._state.stats.loss_stats
        if state.investigation is not None:
            if suspicion.routine or suspicion.against == "best" or math.isnan(suspicion.level):
                state.investigation.next_suspicion = suspicion
            return
        metrics = state.progress.latest_metrics
        proven = stats.proven_rate if stats.learned else math.nan
        state.investigation = investigation = Investigation(
            suspicion,
            rate_rise=metrics.get("lr", math.nan) / proven if proven > 0 else 1.0,
            relapse=state.progress.relapses(step) > 0,
            moving_objective=stats.shifts >= MOVING_AFTER,
            noise_known=bool(stats.windows),
        )
        if stats.windows and not (stats.signed or suspicion.routine):
            best = min(stats.windows, key=lambda window: window.loss)
            investigation.alive_step, investigation.alive_norm = best.first_step, best.grad_norm
        if entry := self._snapshot_to_test(investigation):
            investigation.snapshot, investigation.snapshot_updates = entry.step, entry.updates
            no_better = not (entry.updates or stats.learned)
            investigation.unproven = no_better or suspicion.against == "first"
            earlier = state.snapshots.previous(entry)
            if earlier and not self._held_back_since(earlier.step):
                investigation.reference = earlier.step
                investigation.reference_updates = entry.updates - earlier.updates

    def _snapshot_to_test(self, investigation: Investigation) -> SnapshotEntry | None:
        """The one that a rollback would go to."""
        state, suspicion = self._state, investigation.suspicion
        snapshots, healthy_steps = state.snapshots, state.progress.healthy_steps
        if suspicion.against == "before_shift":
            return snapshots.before_shift()
        if suspicion.against == "first":
            return snapshots.target(0, healthy_steps)
        crept_up = investigation.rate_rise >= RATE_ROSE and state.stats.lr.recent_jump == 1
        if (
            state.progress.latest_metrics.get("grad_norm", math.nan)
            < DIED * investigation.alive_norm
        ):
            return snapshots.target(investigation.alive_step, healthy_steps)
        if suspicion.against == "best" or crept_up:
            return snapshots.lowest_loss(healthy_steps)
        onset = max(suspicion.onset, state.progress.last_rollback_step)
        entry = snapshots.target(onset, healthy_steps)
        fresh = entry and investigation.relapse and entry.step >= state.progress.last_rollback_step
        return state.as_good_and_older(entry) if entry and fresh else entry

    def _held_back_since(self, step: int) -> bool:
        """Whether frozen weights or a tighter clip have made the pace since `step` too slow."""
        stats = self._state.stats.loss_stats
        clip_norm = self._state.progress.latest_metrics.get("clip_norm", math.nan)
        clips = (window.clip_norm for window in stats.windows if window.last_step > step)
        return step < stats.unfrozen_step or any(RATE_ROSE * clip < clip_norm for clip in clips)

    def add_step(self, investigation: Investigation, seen: Observation) -> None:
        """Asks for the step's test, or draws the conclusion where none is wanted."""
        investigation.add_step(seen)
        if investigation.wants_test and not investigation.awaiting:
            investigation.awaiting = True
            paired = investigation.pairing
            self._state.emit(RunTest(investigation.snapshot, investigation.reference, paired))
        else:
            self._conclude(investigation, seen)

    def add_test(self, seen: Observation) -> None:
        state = self._state
        if state.investigation is None:
            return
        if seen.facts.get("tracked_write"):  # the script's habit, such as a decay, is the cause
            self._decider.start_again(seen)
        else:
            state.investigation.add_test(seen.facts, state.stats.loss_stats.steps_kept)
            self._conclude(state.investigation, seen)

    def _conclude(self, investigation: Investigation, seen: Observation) -> None:
        state, suspicion = self._state, investigation.suspicion
        conclusion = investigation.conclude()
        if conclusion is None:
            return
        state.investigation = None
        if conclusion != "passed" and not self._is_warm_restart(investigation, conclusion):
            self._report(investigation, conclusion, seen)
            return
        if suspicion.remark and investigation.rises[-1] < suspicion.least:
            state.emit(Inform(suspicion.remark))
        if investigation.next_suspicion:
            self.suspect(investigation.next_suspicion, seen.step)

    def _is_warm_restart(self, investigation: Investigation, conclusion: Conclusion) -> bool:
        """A restart of the schedule is meant to make the weights worse for a while."""
        stats = self._state.stats
        if conclusion not in ("weights", "untested") or investigation.corrupted:
            return False
        gain = stats.loss_stats.start - investigation.suspicion.level
        return stats.lr.restarting and investigation.rise < RESTART_SHARE * gain

    def _report(self, investigation: Investigation, cause: Conclusion, seen: Observation) -> None:
        state, suspicion = self._state, investigation.suspicion
        loss_stats, snapshots = state.stats.loss_stats, state.snapshots
        detector = state.detectors.by_name.get(suspicion.detector)
        if detector is None:  # the config has changed at a resume
            return
        if cause == "data" and state.progress.damaging_mistake:  # it falsifies the gradients
            cause = "unknown"
        finding = _finding_of(state, investigation, cause, seen)
        detector.move_baseline()  # so that it reports once; a rollback brings the old one back
        if not finding.lasting:
            serious = finding.rise > suspicion.serious and suspicion.against != "first"
            snapshots.note_shift(investigation.snapshot if serious else snapshots.shift_step)
            if not serious:
                return
            loss_stats.move_baseline(suspicion.level + finding.rise)
            state.detectors.move_baseline()
        decisions = state.progress.decisions
        self._decider.respond(detector, finding, seen)
        unanswered = state.progress.decisions == decisions
        if cause == "data" and unanswered and loss_stats.shifts <= MOVING_AFTER:
            state.emit(Inform(f"{finding.message}. The data has changed, so nothing is done."))


def _finding_of(
    state: "EngineState", investigation: Investigation, cause: Conclusion, seen: Observation
) -> Finding:
    """What the suspecting detector reports, now that the cause is as clear as it will get."""
    suspicion, rise, stats = investigation.suspicion, investigation.rise, state.stats.loss_stats
    measured = {
        "slope": typical([test.slope for test in investigation.tests]),
        "moved": investigation.moved,
        "paired_gain": investigation.gain if investigation.paired_gains else math.nan,
    }
    lasting = cause in ("weights", "untested")
    unprovoked = investigation.unprovoked
    from_the_start = investigation.snapshot is not None and not investigation.snapshot_updates
    opening = from_the_start and stats.steps_kept <= 2 * OPENING_STEPS  # a test takes time too
    overdriven = lasting and opening and not unprovoked
    evidence = {
        "cause": cause,
        "lasting": lasting,
        "unprovoked": unprovoked,
        "overdriven": overdriven,
        "lr_rise": investigation.rate_rise,
        "level": suspicion.level,
        "height": rise,
        **suspicion.evidence,
        **{name: value for name, value in measured.items() if not math.isnan(value)},
    }
    if overdriven:
        evidence["factor"] = _first_cut(investigation.moved, state.stats.lr.rising_steps > 0)
    # Units die unseen, so the snapshot may be dead too, unless it was measured to be better.
    died_unseen = investigation.died and not investigation.paired_gains
    message = suspicion.message
    if not (suspicion.routine or math.isnan(rise)):
        message = _loss_in_words(investigation, stats.sign)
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
        [_advice(state, investigation, cause, overdriven)],
        onset=min(suspicion.onset, investigation.alive_step) if died_unseen else suspicion.onset,
        normal_loss=None if math.isnan(suspicion.level) else suspicion.level,
        rise=rise,
        lasting=lasting,
        unprovoked=unprovoked,
        better_snapshot=investigation.snapshot if cause == "weights" and not died_unseen else None,
    )


def _first_cut(moved: float, warmed_up: bool) -> float:
    """The factor for a rate that has wrecked the first weights. The distance grows with it."""
    if warmed_up:  # then a mere part of the rate was enough, and the distance says too little
        return DEEPEST_CUT
    return max(FIRST_CUT * FAR / moved, DEEPEST_CUT) if moved > FAR else FIRST_CUT


def _loss_in_words(investigation: Investigation, sign: float) -> str:
    level, rise = investigation.suspicion.level, investigation.rise
    peak = max(filter(math.isfinite, investigation.rises))
    then, now, worst = (sign * (level + by) for by in (0.0, rise, peak))
    if rise < investigation.suspicion.serious < peak:
        return f"on some batches the loss jumped from about {then:.4g} to as far as {worst:.4g}"
    return f"the loss {'fell' if now < then else 'rose'} from {then:.4g} to about {now:.4g}"


def _in_words(investigation: Investigation, cause: Conclusion) -> str:
    """What was measured."""
    older = f"the weights of step {investigation.snapshot}"
    gain, moved, batches = investigation.gain, investigation.moved, len(investigation.paired_gains)
    does = "better" if gain > 0 else "worse"
    if gain == math.inf:
        words = f"{older} have a finite loss on the same batches"
    elif batches:
        words = f"on the same {batches} batches, {older} have a loss {abs(gain):.3g} {does}"
    elif investigation.died:
        words = "the gradient has all but vanished, as in a network whose units have died"
    elif gain > 0 or (gain < 0 and cause != "weights"):
        words = f"the gradient suggests that {older} would do {does}"  # its size is too rough
    else:
        words = f"the gradient favours neither {older} nor today's"
    if cause == "weights" and moved >= FAR and investigation.reference is None:
        words += "; the typical weight has moved from those by more than its own size"
    elif cause == "weights" and moved >= FAR:
        words += f"; the weights are {moved:,.0f} times as far from those as the run usually moves"
    return words


def _advice(
    state: "EngineState", investigation: Investigation, cause: Conclusion, overdriven: bool
) -> str:
    lr = state.stats.lr
    if cause == "data":
        return "If the data or the loss was not meant to change here, look at them."
    if investigation.suspicion.against == "before_shift":
        return f"Look for wrong labels in the data that came after step {investigation.snapshot}."
    if investigation.corrupted:
        return "The weights' memory was corrupted: check the hardware and any custom kernels."
    if investigation.unprovoked:
        return "A lower rate made no difference: check what else the optimizer's step writes."
    if lr.recent_jump > 1:
        jump = f"{lr.recent_jump:,.0f}-fold at step {lr.jump_step}"
        return f"The loop raised the rate {jump}: check the schedule."
    if investigation.rate_rise >= RATE_ROSE:
        return f"The rate has grown {investigation.rate_rise:,.0f}-fold: check the schedule."
    if overdriven:
        return "It came with the first updates: lower the rate, or add a warm-up."
    if investigation.died:
        return "Units die after a large update: lower the rate, or clip. Or look for blank inputs."
    return "The cause is unknown. If it returns, lower the rate or clip more tightly."
