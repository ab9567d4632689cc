"""Finds out whether the weights or the data are to blame for a rise, by tests on a snapshot.

A detector's `Suspicion` opens an `Investigation`, which gathers the tests and draws a conclusion.
The `Investigator` asks the live run for those tests, and turns the conclusion into a finding.
"""

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from autopilot.engine.baseline import WINDOW, median, moments
from autopilot.engine.commands import Inform, RunTest
from autopilot.engine.serialization import Stored
from autopilot.engine.snapshot_index import SnapshotEntry
from autopilot.records import Facts, Finding, Observation, Suspicion

if TYPE_CHECKING:
    from autopilot.engine.decisions import Decider
    from autopilot.engine.state import EngineState

Cause = Literal["weights", "data", "unknown"]

FAR = 5.0  # times the usual distance; the onsets of healthy rises stay below about 3


@dataclass(frozen=True, slots=True)
class GradientTest(Stored):
    """One gradient test: today's weights against a snapshot's, on the batch in hand."""

    rise: float  # the batch's loss above the level before the trouble; NaN with no loss
    slope: float  # gradient · (weights - snapshot): at most this much lower is the snapshot's loss
    moved: float  # the distance from the snapshot, over what the run usually covers
    outside: bool  # the weights' memory was corrupted between two updates


def attribute(tests: list[GradientTest], serious: float) -> Cause:
    """The cause of a rise. `serious` is one that would undo a large part of what was learned."""
    if jumped(tests, serious):
        return "weights"
    rise = known_median([test.rise for test in tests])
    slope = known_median([test.slope for test in tests])
    if math.isnan(slope):
        return "unknown"
    if _rose_first(tests[0], serious) or not slope > rise / 4:
        return "data"
    return "weights" if slope > rise / 2 else "unknown"


def confirm(gains: list[float], rise: float) -> Cause:
    """The cause by the paired test, from how much lower the snapshot's loss was on each batch."""
    wins = sum(gain > 0 for gain in gains) / len(gains)
    if wins <= 0.5:
        return "data"
    return "weights" if wins >= 0.75 and not median(gains) < rise / 4 else "unknown"


def jumped(tests: list[GradientTest], serious: float) -> bool:
    """Whether the weights went unusually far from the snapshot, and not by following new data.

    It also shows a dead network, which has no gradient to point back to the snapshot.
    """
    # New data can set off long updates, so after it only a far greater distance is damage.
    far = 10 * FAR if tests and _rose_first(tests[0], serious) else FAR
    for test in tests:
        if test.slope < (0.0 if math.isnan(test.rise) else -0.25 * abs(test.rise)):
            return False  # the move has lowered this batch's loss
        if test.moved >= far:
            return True
    return False


def known_median(values: list[float]) -> float:
    return median([value for value in values if not math.isnan(value)])


def _rose_first(first: GradientTest, serious: float) -> bool:
    """Whether the loss was already far up while the weights had neither moved nor got worse."""
    return first.rise > serious and first.moved < FAR / 2 and first.slope < first.rise / 4


RATE_ROSE = 3.0  # times the highest rate at which the run has done well
_PAIRED_BATCHES = 4
_BLOW_UP = 10.0  # times a serious rise
_DIED = 0.25  # of the gradient's norm at a lower loss; harder data makes it larger, not smaller
_OVERSHOOT = 0.05  # a slope of this share of the first loss says that the weights have gone too far

Conclusion = Cause | Literal["passed", "untested"]


@dataclass(slots=True)
class Investigation(Stored):
    """The losses and test results gathered for a suspicion.

    A rise is judged once, by the gradient tests at its onset. Where they blame the weights but
    nothing unusual has happened to those, the rise must also be serious and last, since a healthy
    run mends its own blips. Where there is a loss function, the paired test has the last word.
    """

    suspicion: Suspicion
    rate_rise: float  # the rate in use, over the highest at which the run has done well
    after_cut: bool  # a rollback came shortly before
    snapshot: int | None = None  # the step of the snapshot that is tested
    reference: int | None = None  # an earlier one, whose distance from it gives the usual pace
    reference_updates: int = 0  # between those two
    snapshot_updates: int = 0  # the updates that made the snapshot's weights
    rises: list[float] = field(default_factory=list)  # each step's loss above the normal one
    tests: list[GradientTest] = field(default_factory=list)
    gains: list[float] = field(default_factory=list)  # from paired tests
    can_pair: bool = False
    confirming: bool = False  # the gradient tests are done, and paired ones are wanted
    blow_ups: int = 0  # batches with a huge loss that the first weights would not have had
    died: bool = False  # the loss rose and the gradient vanished, which falsifies the gradient test
    awaiting: bool = False  # a test has been asked for and has not come
    next_suspicion: Suspicion | None = None  # to look into if this one passes

    @property
    def wants_test(self) -> bool:
        return self.confirming or len(self.rises) <= self.suspicion.patience

    @property
    def rise(self) -> float:
        """How far above normal the loss has lately been."""
        latest = max(self.suspicion.patience // 2 + 1, len(self.rises) // 4)
        return known_median(self.rises[-latest:])

    @property
    def jumped(self) -> bool:
        return jumped(self.tests, self.suspicion.serious)

    @property
    def outside(self) -> bool:
        """Whether the weights' memory was seen to be corrupted."""
        return any(test.outside for test in self.tests)

    @property
    def slope(self) -> float:
        return known_median([test.slope for test in self.tests])

    @property
    def moved(self) -> float:
        return max((test.moved for test in self.tests), default=math.nan)

    def add_step(self, loss: float) -> None:
        self.rises.append(loss - self.suspicion.level if math.isfinite(loss) else math.nan)

    def add_test(self, facts: Facts, updates: int) -> None:
        """`updates` counts those kept so far. A test that could not be run has no facts."""
        self.awaiting, self.can_pair = False, facts.get("can_pair", False)
        if "paired_gain" in facts:
            self.gains.append(facts["paired_gain"])
        if self.confirming or "distance" not in facts:
            return
        since = updates - self.snapshot_updates
        if usual := facts.get("reference_distance"):
            moved = facts["distance"] / usual / max(since / max(self.reference_updates, 1), 1.0)
        else:  # with no pace to go by, twice the weights' own size in a window is far
            moved = facts.get("relative_distance", math.nan) * FAR / 2 / max(since / WINDOW, 1.0)
        outside = facts.get("outside_write", False)
        test = GradientTest(self.rises[-1], facts.get("slope", math.nan), moved, outside)
        self.tests.append(test)
        if updates - len(self.rises) >= WINDOW:  # so that `serious` allows for the loss's noise
            self.blow_ups += test.slope > test.rise > _BLOW_UP * self.suspicion.serious

    def conclude(self, moving_objective: bool) -> Conclusion | None:
        """The conclusion, or None while it is too early for one."""
        if not self.confirming:
            conclusion = self._by_gradients(moving_objective)
            pairs = self.can_pair and not self._overdriven() and self.suspicion.kind != "absurd"
            self.confirming = pairs and conclusion in ("weights", "unknown")
            return None if self.confirming else conclusion
        if len(self.gains) >= (2 if self.jumped else _PAIRED_BATCHES):
            cause = confirm(self.gains, self.rise)
            # The paired test alone blames no weights: the gradients or a known cause must agree.
            sure = self._by_gradients(moving_objective) == "weights" or self._has_known_cause()
            return "unknown" if cause == "weights" and not sure else cause
        overdue = len(self.rises) > self.suspicion.patience + self.suspicion.long_steps + WINDOW
        if overdue or self.awaiting or not self.can_pair:
            return self._by_gradients(moving_objective)
        return None

    def _by_gradients(self, moving_objective: bool) -> Conclusion | None:
        suspicion, steps, rise = self.suspicion, len(self.rises), self.rise
        if self.blow_ups > 1 and self._overdriven():
            return "weights"
        calm = steps >= 2 and all(each < suspicion.least / 2 for each in self.rises[-2:])
        if suspicion.kind == "rise" and calm and not self.jumped:
            return "passed"
        if suspicion.kind == "opening" and self.moved < FAR / (5 if self.after_cut else 3):
            return "passed"
        if steps < suspicion.patience:
            return None
        if self.awaiting:  # a recorded curve, with nobody to run the tests
            return "untested" if suspicion.kind == "rise" and self._serious() else "passed"
        if self._overdriven():
            return "weights"
        if suspicion.kind == "absurd":  # whatever the loss says: a saturated network's can be low
            return "weights" if self.jumped else "passed"
        if suspicion.kind == "not_finite":
            return "weights" if self.jumped else "unknown" if self.can_pair else "passed"
        if suspicion.kind == "harmful_data":
            points_back = all(test.slope > 0 for test in self.tests) and self.slope > rise / 10
            sound_again = suspicion.least < rise < suspicion.serious
            return "weights" if points_back and sound_again else "passed"
        if suspicion.kind == "opening":
            return "passed"
        if rise < suspicion.least:  # slow damage shows in the weights before it does in the loss
            return None if self.jumped and steps < suspicion.long_steps else "passed"
        cause = attribute(self.tests, suspicion.serious)
        if cause == "data" and self.died and self._serious() and not moving_objective:
            return "weights" if self.after_cut else "unknown"
        if cause == "unknown" and self.rate_rise >= RATE_ROSE:
            return "weights"
        if cause == "data" or (cause == "weights" and self._has_known_cause()):
            return cause
        if not self._serious():
            return "passed"
        if moving_objective or cause == "unknown":
            return "data" if moving_objective else cause
        return "weights" if steps >= suspicion.long_steps else None

    def _has_known_cause(self) -> bool:
        """Whether something has happened that can explain worse weights."""
        explained = self.jumped or self.died or self.rate_rise >= RATE_ROSE
        return explained or self.suspicion.kind == "not_finite"

    def _serious(self) -> bool:
        suspicion = self.suspicion
        if not self.rise > suspicion.serious or not suspicion.one_batch:
            return self.rise > suspicion.serious
        # One batch may have been lucky, so the later ones must stand clear of it.
        known = [rise for rise in self.rises if not math.isnan(rise)]
        return self.rise > 3 * moments(known)[1] or (
            not self.tests and min(known) > 2 * suspicion.level
        )

    def _overdriven(self) -> bool:
        """Whether the first updates have thrown the first weights away, to no good end."""
        suspicion = self.suspicion
        if not suspicion.one_batch or self.outside:
            return False
        if self.blow_ups > 1:  # normalised layers keep the typical weight and loss in bounds
            return True
        if suspicion.kind == "rise":  # a blow-up from which the loss came down over a dead network
            return self.moved >= 4 * FAR
        overshoots = self.slope > _OVERSHOOT * abs(suspicion.level)
        no_better = self.rise > -suspicion.least
        if self.after_cut:  # the rate has been too high once already, so less will do
            return self.moved >= FAR / 5 and (overshoots or (no_better and self.moved >= FAR / 2))
        if overshoots and no_better:
            return self.moved >= FAR / 2
        return self.moved >= FAR and (overshoots or no_better)


_FIRST_UPDATES = 4 * WINDOW  # the opening, and the time that it takes to test it


def _finding_of(
    state: "EngineState", investigation: Investigation, cause: Conclusion, seen: Observation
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
    opening = from_the_start and state.stats.loss_stats.steps_kept <= _FIRST_UPDATES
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
    elif investigation.died and cause != "data":
        words = "the gradient has all but vanished, as in a network whose units have died"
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
    state: "EngineState", investigation: Investigation, cause: Conclusion, overdriven: bool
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
    if investigation.died:
        return "Units die after a large update: lower the rate, or clip. Or look for blank inputs."
    return "The cause is unknown. If it returns, lower the rate or clip more tightly."


_MOVING_AFTER = 2  # changes of the data, after which the objective counts as a moving one
_RESTART_SHARE = 0.75  # of the run's gain, which a warm restart may undo


class Investigator:
    """Runs one investigation at a time. Only this and a deliberate change move the baseline."""

    def __init__(self, state: "EngineState", decider: "Decider") -> None:
        self._state, self._decider = state, decider

    def suspect(self, suspicion: Suspicion, step: int) -> None:
        """Opens an investigation. If one is open, a suspicion that will not come again waits."""
        state = self._state
        after_cut = state.progress.relapses(step) > 0
        if suspicion.only_after_cut and not after_cut:
            return
        if state.investigation is not None:
            if suspicion.kind != "rise" or suspicion.against_best:
                state.investigation.next_suspicion = suspicion
            return
        stats = state.stats.loss_stats
        rate = state.progress.latest_metrics.get("lr", math.nan)
        rate_rise = rate / stats.proven_rate if stats.learned and stats.proven_rate > 0 else 1.0
        state.investigation = investigation = Investigation(suspicion, rate_rise, after_cut)
        crept_up = rate_rise >= RATE_ROSE and state.stats.lr.recent_jump == 1
        against_best = suspicion.against_best or crept_up
        alive = min(stats.windows, key=lambda window: window.loss, default=None)
        norm = state.progress.latest_metrics.get("grad_norm", math.nan)
        rose = suspicion.kind == "rise" and not stats.signed
        if alive and rose and norm < _DIED * alive.grad_norm:
            investigation.died, against_best = True, False
            suspicion = replace(suspicion, onset=min(suspicion.onset, alive.first_step))
        if entry := _snapshot_to_test(state, suspicion, against_best):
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
        conclusion = investigation.conclude(state.stats.loss_stats.shifts >= _MOVING_AFTER)
        if conclusion is None:
            return
        state.investigation = None
        if conclusion != "passed" and not self._is_warm_restart(investigation, conclusion):
            self._report(investigation, conclusion, seen)
            return
        if suspicion.remark and investigation.rises[-1] < suspicion.least:
            self._state.emit(Inform(suspicion.remark))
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
        if cause == "data" and state.progress.damaging_mistake:  # it falsifies the gradients
            cause = "unknown"
        finding = _finding_of(state, investigation, cause, seen)
        detector.move_baseline()  # so that it reports once; a rollback brings the old one back
        if not finding.lasting:
            serious = finding.rise > suspicion.serious and not suspicion.one_batch
            snapshots.note_shift(investigation.snapshot if serious else snapshots.shift_step)
            if not serious:
                return
            loss_stats.move_baseline(suspicion.level + finding.rise)
            state.detectors.move_baseline()
        decisions = state.progress.decisions
        self._decider.respond(detector, finding, seen)
        unanswered = state.progress.decisions == decisions
        if cause == "data" and unanswered and loss_stats.shifts <= _MOVING_AFTER:
            note = f"{finding.message}. The data has changed, so nothing is done."
            self._state.emit(Inform(note))


def _snapshot_to_test(
    state: "EngineState", suspicion: Suspicion, best: bool
) -> SnapshotEntry | None:
    """The one that a rollback would go to."""
    snapshots, progress = state.snapshots, state.progress
    if suspicion.kind == "harmful_data":
        return snapshots.before_shift()
    if suspicion.one_batch:
        return snapshots.target(0, progress.healthy_steps)
    if best:
        return snapshots.lowest_loss(progress.healthy_steps)
    return snapshots.target(
        max(suspicion.onset, progress.last_rollback_step), progress.healthy_steps
    )


def _held_back_since(state: "EngineState", step: int) -> bool:
    """Whether frozen weights or a tighter clip have made the run's pace since `step` too slow."""
    stats = state.stats.loss_stats
    clip_norm = state.progress.latest_metrics.get("clip_norm", math.nan)
    tighter = (each.last_step > step and 3 * each.clip_norm < clip_norm for each in stats.windows)
    return step < stats.unfrozen_step or any(tighter)
