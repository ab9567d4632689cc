"""The test for damage: how much better is a snapshot, on the batches that follow a rise?

The gradient estimates that, and a loss function measures it. The only other witness is how far the
weights have `moved`.
"""

import math
from dataclasses import dataclass, field
from typing import Literal

from autopilot.engine.baseline import WINDOW, median, moments
from autopilot.engine.serialization import Stored
from autopilot.engine.thresholds import (
    BLOW_UP,
    DIED,
    EXPLAINED,
    FAR,
    FAR_AFTER_SHIFT,
    PAIRED_BATCHES,
    RATE_ROSE,
    USUAL_TRAVEL,
)
from autopilot.records import Facts, Observation, Suspicion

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


def typical(values: list[float]) -> float:
    """The mean without the extremes: one odd batch decides nothing, but every second one does."""
    known = sorted(value for value in values if not math.isnan(value))
    return moments(known[1:-1] or known)[0]


def _move_helped(tests: list[GradientTest]) -> bool:
    """Whether the snapshot is clearly worse. Far from it, a wrecked model's slopes are noise."""
    gain, spread, _ = moments([test.gain for test in tests])
    rise = typical([abs(test.rise) for test in tests])
    return gain + spread / math.sqrt(len(tests)) < (-EXPLAINED / 2 * rise if rise > 0 else 0.0)


@dataclass(slots=True)
class Investigation(Stored):
    """The losses and the test results that have been gathered for a suspicion.

    The gradient is tested only at the onset, since a run soon adapts to new data. Before a
    serious rise is put down to anything, a loss function measures what the gradient estimated.
    """

    suspicion: Suspicion
    rate_rise: float  # the rate in use, over the highest at which the run has done well
    relapse: bool  # a rollback came shortly before
    moving_objective: bool  # as in a GAN, where an older snapshot is often better
    noise_known: bool  # so `serious` allows for it
    unproven: bool = False  # the first weights are tested, and the run has not yet outdone them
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
        return typical(self.rises[-(self.suspicion.patience // 2 + 1) :])

    @property
    def gain(self) -> float:
        """How much lower the snapshot's loss is: measured, or else estimated. NaN if neither."""
        if self.paired_gains:
            return typical(self.paired_gains)
        return math.nan if self.died else typical([test.gain for test in self.tests])

    @property
    def share(self) -> float:
        """How much of the rise that explains, on the batches that were tested."""
        rise = self.rise if self.paired_gains else typical([test.rise for test in self.tests])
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
        if self._first_weights_wrecked() or (self._has_blow_up() and self._blow_up_confirmed()):
            return "weights"
        conclusion = self._judge()
        # A measurement overrules the estimate: what spoils the weights may spoil the gradient.
        doubtful = conclusion == "data" and self._serious() and not self.moving_objective
        self.pairing = self.pairing or doubtful or conclusion in ("weights", "unknown")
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
        if calm and not (thrown or self._has_blow_up()):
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
        if not self.paired_gains and self._data_came_first():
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
        far = FAR_AFTER_SHIFT if self._data_came_first() else FAR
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
        # The more signs there are that the move was wasted, the shorter it may be.
        no_better, worse = self.rise > -suspicion.least, self.rise > suspicion.least
        signs = (no_better, worse, self.gain > suspicion.least / 2, self.relapse)
        count = sum(signs) if self.noise_known else any(signs)  # Adam's first updates overshoot
        return self.moved * count >= FAR and not _move_helped(self.tests)

    def _has_blow_up(self) -> bool:
        """Whether a batch had a huge loss that the snapshot would not have had.

        Damage may show on only a few batches. A run that has done well gets the benefit of the
        doubt, so they count only at the start, or after a rollback.
        """
        in_doubt = self.relapse or self.unproven
        if not (in_doubt and self.noise_known) or self.moving_objective or self._data_came_first():
            return False
        huge = BLOW_UP * self.suspicion.serious
        return any(test.rise > huge and test.gain > EXPLAINED * test.rise for test in self.tests)

    def _blow_up_confirmed(self) -> bool:
        """Whether it is more than one odd batch: it follows a rollback, or the others agree."""
        others = sorted(test.gain for test in self.tests)[:-1]
        return self.relapse or moments(others)[0] > self.suspicion.serious

    def _serious(self) -> bool:
        suspicion = self.suspicion
        if not self.rise > suspicion.serious or suspicion.against != "first":
            return self.rise > suspicion.serious
        # The level is one batch's, which may have been lucky: the later ones must stand clear.
        known = [rise for rise in self.rises if not math.isnan(rise)]
        usual = typical(known) if self.tests else min(known)
        return self.rise > 3 * moments(known)[1] or usual > 2 * suspicion.level
