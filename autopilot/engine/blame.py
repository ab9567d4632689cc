"""Finds out whether the weights or the data are to blame for a rise, by tests on a snapshot."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from autopilot.engine.baseline import WINDOW, median, moments
from autopilot.records import Facts, Suspicion

Cause = Literal["weights", "data", "unknown"]

FAR = 5.0  # times the usual distance; the onsets of healthy rises stay below about 3


class Test(NamedTuple):
    """One gradient test: today's weights against a snapshot's, on the batch in hand."""

    rise: float  # the batch's loss above the level before the trouble; NaN with no loss
    slope: float  # gradient · (weights - snapshot): at most this much lower is the snapshot's loss
    moved: float  # the distance from the snapshot, over what the run usually covers
    outside: bool  # the weights' memory was corrupted between two updates


def attribute(tests: list[Test], serious: float) -> Cause:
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


def jumped(tests: list[Test], serious: float) -> bool:
    """Whether the weights went unusually far from the snapshot, and not by following new data.

    This is also the witness for a dead network, which has no gradient to point back.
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


def _rose_first(first: Test, serious: float) -> bool:
    """Whether the loss was already far up while the weights had neither moved nor got worse."""
    return first.rise > serious and first.moved < FAR / 2 and first.slope < first.rise / 4


RATE_ROSE = 3.0  # times the highest rate at which the run has done well
_PAIRED_BATCHES = 4
_OVERSHOOT = 0.05  # a slope of this share of the first loss says that the weights have gone too far

Conclusion = Cause | Literal["passed", "untested"]


@dataclass(slots=True)
class Investigation:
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
    tests: list[Test] = field(default_factory=list)
    gains: list[float] = field(default_factory=list)  # from paired tests
    can_pair: bool = False
    confirming: bool = False  # the gradient tests are done, and paired ones are wanted
    awaiting: bool = False  # a test has been asked for and has not come
    next_suspicion: Suspicion | None = None  # to look into if this one passes

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Investigation":
        """Undoes `dataclasses.asdict`, also after a trip through JSON."""
        investigation = cls(**values)
        investigation.suspicion = Suspicion(**values["suspicion"])
        if values["next_suspicion"]:
            investigation.next_suspicion = Suspicion(**values["next_suspicion"])
        investigation.tests = [Test(*test) for test in values["tests"]]
        investigation.rises, investigation.gains = list(values["rises"]), list(values["gains"])
        return investigation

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
        self.tests.append(Test(self.rises[-1], facts.get("slope", math.nan), moved, outside))

    def conclude(self, moving_objective: bool) -> Conclusion | None:
        """The conclusion, or None while it is too early for one."""
        if not self.confirming:
            conclusion = self._by_gradients(moving_objective)
            pairs = self.can_pair and not self._overdriven() and self.suspicion.kind != "absurd"
            self.confirming = pairs and conclusion in ("weights", "unknown")
            return None if self.confirming else conclusion
        if len(self.gains) >= (2 if self.jumped else _PAIRED_BATCHES):
            cause = confirm(self.gains, self.rise)
            # A slope that left the cause open, beside no other witness, is not acted on.
            sure = self._by_gradients(moving_objective) == "weights" or self._witnessed()
            return "unknown" if cause == "weights" and not sure else cause
        overdue = len(self.rises) > self.suspicion.patience + self.suspicion.long_steps + WINDOW
        if overdue or self.awaiting or not self.can_pair:
            return self._by_gradients(moving_objective)
        return None

    def _by_gradients(self, moving_objective: bool) -> Conclusion | None:
        suspicion, steps, rise = self.suspicion, len(self.rises), self.rise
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
        if cause == "unknown" and self.rate_rise >= RATE_ROSE:
            return "weights"
        if cause == "data" or (cause == "weights" and self._witnessed()):
            return cause
        if not self._serious():
            return "passed"
        if moving_objective or cause == "unknown":
            return "data" if moving_objective else cause
        return "weights" if steps >= suspicion.long_steps else None

    def _witnessed(self) -> bool:
        """Whether something has happened that can explain worse weights."""
        explained = self.jumped or self.rate_rise >= RATE_ROSE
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
        if suspicion.kind == "rise":  # a blow-up from which the loss came down over a dead network
            return self.moved >= 4 * FAR
        overshoots = self.slope > _OVERSHOOT * abs(suspicion.level)
        no_better = self.rise > -suspicion.least
        if self.after_cut:  # the rate has been too high once already, so less will do
            return self.moved >= FAR / 5 and (overshoots or (no_better and self.moved >= FAR / 2))
        if overshoots and no_better:
            return self.moved >= FAR / 2
        return self.moved >= FAR and (overshoots or no_better)
