"""Finds out whether the weights or the data are to blame for a rise, by a test on a snapshot.

A detector's `Suspicion` opens an `Investigation`, which measures one thing on each batch: how much
better the snapshot is. The `Investigator` asks the live run for that, and reports the conclusion.
"""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from autopilot.engine.baseline import WINDOW, median, moments
from autopilot.engine.commands import Inform, RunTest
from autopilot.engine.serialization import Stored
from autopilot.engine.snapshot_index import SnapshotEntry
from autopilot.engine.thresholds import (
    BLOW_UP,
    DEEPEST_CUT,
    DIED,
    EXPLAINED,
    FAR,
    FIRST_CUT,
    LASTING_CUT,
    MOVING_AFTER,
    OPENING_STEPS,
    PAIRED_BATCHES,
    RATE_ROSE,
    RESTART_SHARE,
    USUAL_TRAVEL,
    WILD,
)
from autopilot.records import Facts, Finding, Observation, Suspicion

if TYPE_CHECKING:
    from autopilot.engine.decisions import Decider
    from autopilot.engine.state import EngineState

Conclusion = Literal["weights", "data", "unknown", "untested", "passed"]


@dataclass(frozen=True, slots=True)
class GradientTest(Stored):
    """Today's weights against a snapshot's, by the gradient of the batch in hand."""

    rise: float  # the batch's loss above the level before the trouble; NaN with no loss
    slope: float  # gradient · (weights - snapshot)
    moved: float  # the distance from the snapshot, over what the run usually covers

    @property
    def gain(self) -> float:
        """How much lower the snapshot's loss would be, if the loss is a parabola around it."""
        return self.slope / 2


def _typical(values: list[float]) -> float:
    """The mean without the extremes: one odd batch decides nothing, but every second one does."""
    known = sorted(value for value in values if not math.isnan(value))
    return moments(known[1:-1] or known)[0]


def _move_helped(tests: list[GradientTest]) -> bool:
    """Whether the snapshot is clearly worse. Far from it, a wrecked model's slopes are noise."""
    gain, spread, _ = moments([test.gain for test in tests])
    rise = _typical([abs(test.rise) for test in tests])
    return gain + spread / math.sqrt(len(tests)) < (-EXPLAINED / 2 * rise if rise > 0 else 0.0)


@dataclass(slots=True)
class Investigation(Stored):
    """The losses and the test results that have been gathered for a suspicion.

    The gradient is tested only at the onset, since a run soon adapts to new data. Before the
    weights are blamed, the loss function measures what the gradient estimated, if there is one.
    """

    suspicion: Suspicion
    rate_rise: float  # the rate in use, over the highest at which the run has done well
    relapse: bool  # a rollback came shortly before
    moving_objective: bool  # as in a GAN, where an older snapshot is often better
    noise_known: bool  # so `serious` allows for it
    alive_step: int = 0  # where the window with the lowest loss began
    alive_norm: float = math.nan  # the gradient's norm in it
    snapshot: int | None = None  # the step of the snapshot that is tested
    snapshot_updates: int = 0  # the updates that made its weights
    reference: int | None = None  # an earlier one, whose distance from it gives the usual pace
    reference_updates: int = 0  # between those two
    rises: list[float] = field(default_factory=list)  # each step's loss above the normal one
    grad_norms: list[float] = field(default_factory=list)
    tests: list[GradientTest] = field(default_factory=list)
    paired_gains: list[float] = field(default_factory=list)
    corrupted: bool = False  # the weights' memory, between two updates
    can_pair: bool = False
    pairing: bool = False  # the gradient tests are done, and paired ones are wanted
    awaiting: bool = False  # a test has been asked for and has not come
    next_suspicion: Suspicion | None = None  # to look into if this one passes

    @property
    def wants_test(self) -> bool:
        return self.pairing or len(self.rises) <= self.suspicion.patience

    @property
    def rise(self) -> float:
        """How far above normal the loss has lately been."""
        return _typical(self.rises[-(self.suspicion.patience // 2 + 1) :])

    @property
    def gain(self) -> float:
        """How much lower the snapshot's loss is: measured, or else estimated. NaN if neither."""
        if self.paired_gains:
            return _typical(self.paired_gains)
        return math.nan if self.died else _typical([test.gain for test in self.tests])

    @property
    def share(self) -> float:
        """How much of the rise that explains, on the batches that were tested."""
        rise = self.rise if self.paired_gains else _typical([test.rise for test in self.tests])
        return self.gain / max(rise, self.suspicion.least, math.ulp(0.0))

    @property
    def died(self) -> bool:
        """Whether the gradient has vanished as the loss rose, so that it can estimate nothing."""
        return median(self.grad_norms) < DIED * self.alive_norm

    @property
    def moved(self) -> float:
        return max((test.moved for test in self.tests), default=math.nan)

    @property
    def unprovoked(self) -> bool:
        """Whether the updates are not to blame, so that a lower rate would not help."""
        despite_cut = self.relapse and self.rate_rise < 1 / RATE_ROSE and self.moved >= FAR
        return self.corrupted or self.suspicion.against == "before_shift" or despite_cut

    def add_step(self, seen: Observation) -> None:
        loss, norm = seen.minimized_loss, seen.metrics.get("grad_norm", math.nan)
        self.grad_norms += [norm] * math.isfinite(norm)
        self.rises.append(loss - self.suspicion.level if math.isfinite(loss) else math.nan)

    def add_test(self, facts: Facts, updates: int) -> None:
        """`updates` counts those kept so far. A test that could not be run has no facts."""
        self.awaiting = False
        self.can_pair = facts.get("can_pair", False)
        if self.pairing and "paired_gain" in facts:
            self.paired_gains.append(facts["paired_gain"])
        elif self.pairing:
            self.can_pair = False
        elif "distance" in facts:
            moved = self._moved(facts, updates - self.snapshot_updates)
            self.tests.append(GradientTest(self.rises[-1], facts.get("slope", math.nan), moved))
            self.corrupted |= facts.get("outside_write", False)

    def _moved(self, facts: Facts, updates: int) -> float:
        usual: float
        if usual := facts.get("reference_distance", 0.0):
            usual *= max(updates / max(self.reference_updates, 1), 1.0)
            return float(facts["distance"]) / usual
        usual = USUAL_TRAVEL * max(updates / WINDOW, 1.0)
        return float(facts.get("relative_distance", math.nan)) / usual

    def conclude(self) -> Conclusion | None:
        """The conclusion, or None while it is too early for one."""
        if self._first_weights_wrecked() or self._blow_ups() > (0 if self.relapse else 1):
            return "weights"
        conclusion = self._judge()
        self.pairing = self.pairing or conclusion in ("weights", "unknown")
        can_measure = self.can_pair and not self.awaiting
        if self.pairing and can_measure and len(self.paired_gains) < PAIRED_BATCHES:
            return None
        only_damage = self.suspicion.routine or math.isnan(self.rise)
        return "passed" if only_damage and conclusion not in ("weights", None) else conclusion

    def _judge(self) -> Conclusion | None:
        suspicion, steps, rise = self.suspicion, len(self.rises), self.rise
        if suspicion.routine and suspicion.against == "first":  # they are wrecked, or all is well
            return None if self.moved >= FAR / 3 and steps < suspicion.patience else "passed"
        thrown = self._thrown()
        calm = steps > 1 and all(each < suspicion.least / 2 for each in self.rises[-2:])
        if calm and not (thrown or self._blow_ups()):
            return "passed"
        if steps < suspicion.patience:
            return None
        if self.awaiting and not self.tests:  # a recorded curve, with nobody to run the tests
            return "untested" if self._serious() else "passed"
        if math.isnan(rise):  # there is no loss to go by
            return "weights" if thrown or self.gain == math.inf else "unknown"
        if rise < suspicion.least:  # slow damage shows in the weights before it does in the loss
            return None if thrown and steps < suspicion.long_steps else "passed"
        if thrown and not self.paired_gains:
            return "weights"
        if rise > suspicion.most or self.share < EXPLAINED / 2:
            return "data"
        if not thrown and self._data_came_first():
            return "data"
        # What is left may be a healthy run's blip, unless something has happened to explain it.
        explained = thrown or self.rate_rise >= RATE_ROSE or suspicion.against == "before_shift"
        if self.tests and (explained or (self.relapse and self.died and self._serious())):
            return "weights"
        if not self._serious():
            return "passed"
        if self.moving_objective:
            return "data"
        if steps < suspicion.long_steps:
            return None
        return "weights" if self.share > EXPLAINED else "unknown"

    def _thrown(self) -> bool:
        """Whether the weights went unusually far from the snapshot, and not by following new data.

        It also shows a dead network, which has no gradient to point back to the snapshot.
        """
        far = 2 * WILD if self._data_came_first() else FAR  # new data can set off long updates
        for index, test in enumerate(self.tests):
            if test.moved >= far:
                return not _move_helped(self.tests[index:])
            if _move_helped([test]):
                return False
        return False

    def _data_came_first(self) -> bool:
        """Whether the loss was already far up while the weights had neither moved nor got worse."""
        if not self.tests or self.died or self.suspicion.against == "best":  # not seen at the onset
            return False
        first = self.tests[0]
        unharmed = first.moved < FAR / 2 and first.gain < EXPLAINED / 2 * first.rise
        return unharmed and first.rise > self.suspicion.serious

    def _first_weights_wrecked(self) -> bool:
        """Whether the first updates have thrown the first weights away, to no good end.

        Those are too poor and too far off for a gradient or a batch to speak for them.
        """
        suspicion = self.suspicion
        if suspicion.against != "first" or len(self.rises) < suspicion.patience:
            return False
        if self.moved >= WILD and not suspicion.routine:  # a dead network's loss may come down
            return True
        # The more signs there are that the move was wasted, the shorter it may be.
        signs = (self.rise > -suspicion.least, self.gain > suspicion.least / 2, self.relapse)
        count = sum(signs) if self.noise_known else any(signs)  # Adam's first updates overshoot
        return self.moved * count >= FAR and not _move_helped(self.tests)

    def _blow_ups(self) -> int:
        """Counts the batches with a huge loss that the snapshot would not have had.

        Damage may show on only a few batches. A run that has done well gets the benefit of the
        doubt, so they count only at the start, or after a rollback.
        """
        if not (self.noise_known and (self.relapse or self.suspicion.against == "first")):
            return 0
        huge = BLOW_UP * self.suspicion.serious
        return sum(test.rise > huge and test.gain > EXPLAINED * test.rise for test in self.tests)

    def _serious(self) -> bool:
        suspicion = self.suspicion
        if not self.rise > suspicion.serious or suspicion.against != "first":
            return self.rise > suspicion.serious
        # The level is one batch's, which may have been lucky: the later ones must stand clear.
        known = [rise for rise in self.rises if not math.isnan(rise)]
        return self.rise > 3 * moments(known)[1] or (
            not self.tests and min(known) > 2 * suspicion.level
        )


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
        "slope": _typical([test.slope for test in investigation.tests]),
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
    if overdriven:  # the distance grows with the rate, but says nothing once the loss blows up
        measured_cut = FIRST_CUT * FAR / investigation.moved if suspicion.routine else 0.0
        evidence["factor"] = min(max(measured_cut, DEEPEST_CUT), LASTING_CUT)
    # Units die unseen, so the snapshot may be dead too, unless it was measured to be better.
    died_unseen = investigation.died and not investigation.paired_gains
    message = suspicion.message
    if not (suspicion.routine or math.isnan(rise)):
        then, now = (stats.sign * (suspicion.level + by) for by in (0.0, rise))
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
        [_advice(state, investigation, cause, overdriven)],
        onset=min(suspicion.onset, investigation.alive_step) if died_unseen else suspicion.onset,
        normal_loss=None if math.isnan(suspicion.level) else suspicion.level,
        rise=rise,
        lasting=lasting,
        unprovoked=unprovoked,
        better_snapshot=investigation.snapshot if cause == "weights" and not died_unseen else None,
    )


def _in_words(investigation: Investigation, cause: Conclusion) -> str:
    """What was measured."""
    older = f"the weights of step {investigation.snapshot}"
    gain, moved, batches = investigation.gain, investigation.moved, len(investigation.paired_gains)
    by = f"{abs(gain):.3g} {'better' if gain > 0 else 'worse'}"
    if gain == math.inf:
        words = f"{older} have a finite loss on the same batches"
    elif batches:
        words = f"on the same {batches} batches, {older} have a loss {by}"
    elif investigation.died:
        words = "the gradient has all but vanished, as in a network whose units have died"
    elif gain > 0 or (gain < 0 and cause != "weights"):
        words = f"by the gradient, {older} would have a loss about {by}"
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
