"""Bounds on the factor by which decisions have multiplied a hyperparameter.

The exact factor depends on the rules, which say for instance which steps count as healthy. So the
audit keeps bounds that hold under any rules, and narrows them with each value that is observed.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

_HUGE = 1e4  # beyond the logarithm of any float, and unlike infinity safe to subtract
_TOLERANCE = 1e-9


class Interval(NamedTuple):
    """Bounds on the logarithm of a factor, so that multiplying factors is adding intervals."""

    low: float
    high: float

    @classmethod
    def around(cls, factor: float, margin: float = 0.0) -> "Interval":
        if not 1e-300 < factor < 1e300:  # it has underflowed or overflowed, and says nothing
            return cls(-_HUGE, _HUGE)
        return cls(math.log(factor) - margin, math.log(factor) + margin)

    def __neg__(self) -> "Interval":
        return Interval(-self.high, -self.low)

    def plus(self, other: "Interval") -> "Interval":
        return Interval(self.low + other.low, self.high + other.high)

    def hull(self, other: "Interval") -> "Interval":
        return Interval(min(self.low, other.low), max(self.high, other.high))

    def overlaps(self, other: "Interval") -> bool:
        return self.low <= other.high + _TOLERANCE and other.low <= self.high + _TOLERANCE

    def within(self, other: "Interval") -> "Interval":
        """The part of this interval in `other`, or else its end that is nearest to `other`."""
        return Interval(*(min(max(end, self.low), self.high) for end in other))

    def __str__(self) -> str:
        low, high = (f"{math.exp(min(end, 700.0)):.4g}" for end in self)
        return low if low == high else f"{low} to {high}"


UNCHANGED = Interval(0.0, 0.0)
ANY = Interval(-_HUGE, _HUGE)


@dataclass(slots=True)
class _Temporary:
    """A change that is held for `hold` healthy steps, then eased out over as many."""

    size: Interval
    hold: int
    most_elapsed: int  # reached if every step since was healthy
    now: Interval


@dataclass(slots=True)
class Multiplier:
    """The product of the permanent changes, the temporary ones and a cancelled jump in the rate."""

    permanent: Interval = UNCHANGED
    jump: Interval = UNCHANGED
    temporary: list[_Temporary] = field(default_factory=list)

    @property
    def bounds(self) -> Interval:
        total = self.permanent.plus(self.jump)
        for change in self.temporary:
            total = total.plus(change.now)
        return total

    def scale(self, size: Interval, hold: int | None = None, elapsed: int = 0) -> None:
        if hold:
            now = Interval(*(end * _share_left(elapsed, hold) for end in size))
            self.temporary.append(_Temporary(size, hold, elapsed, now))
        else:
            self.permanent = self.permanent.plus(size)

    def allow_a_step(self) -> None:
        """Widens the bounds for one more step that may have been healthy."""
        for change in self.temporary:
            change.most_elapsed += 1
            share = _share_left(change.most_elapsed, change.hold)
            change.now = Interval(
                min(change.now.low, max(change.size.low, 0.0) * share),
                max(change.now.high, min(change.size.high, 0.0) * share),
            )

    def observe(self, value: Interval) -> bool:
        """Narrows each part to what the observed product leaves of it. False if it cannot be."""
        total = self.bounds
        if not total.overlaps(value):
            return False

        def narrowed(part: Interval) -> Interval:
            others_low, others_high = total.low - part.low, total.high - part.high
            return part.within(Interval(value.low - others_high, value.high - others_low))

        self.permanent, self.jump = narrowed(self.permanent), narrowed(self.jump)
        for change in self.temporary:
            change.now = narrowed(change.now)
        self.temporary = [c for c in self.temporary if max(map(abs, c.now)) > _TOLERANCE / 100]
        return True


def _share_left(elapsed: int, hold: int) -> float:
    return min(1.0, max(0.0, 2.0 - elapsed / hold))
