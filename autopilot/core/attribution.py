"""Says whether the weights or the data are to blame for a rise, from tests against a snapshot."""

import math
from typing import Literal, NamedTuple

from autopilot.core.loss_stats import median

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
