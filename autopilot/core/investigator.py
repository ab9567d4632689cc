"""Takes each suspicion through its tests to a conclusion, and has that acted on."""

import math

from autopilot.core import deliberate_changes
from autopilot.core.commands import Inform, RunTest
from autopilot.core.conclusions import finding_of
from autopilot.core.decider import Decider
from autopilot.core.engine_state import EngineState
from autopilot.core.investigation import RATE_ROSE, Conclusion, Investigation
from autopilot.core.records import Observation, Suspicion
from autopilot.core.responder import Responder
from autopilot.core.snapshot_index import SnapshotEntry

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
