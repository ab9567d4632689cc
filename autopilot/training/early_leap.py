"""Tells one faulty update at the start of a run from a rate that is too high."""

import math
from typing import NamedTuple

from autopilot.core.attribution import FAR
from autopilot.core.loss_stats import WINDOW

_EARLY_STEPS = 2 * WINDOW  # in these, damage is put down to the rate, which is then cut hard
_LEAP = 10 * FAR


class _Update(NamedTuple):
    length: float
    rate: float
    grad_norm: float


class EarlyLeap:
    """Finds an update that is far longer than its rate and gradient explain, by the earlier ones.

    Only the first counts. One that comes again is the optimizer's way, as with RAdam.
    """

    def __init__(self) -> None:
        self._earlier: list[_Update] = []
        self._in_hand = (math.nan, math.nan)  # the rate and the norm of the update yet to be made
        self._found_at: int | None = None
        self._undone = False

    def add(self, step: int, last_length: float, rate: float, grad_norm: float) -> None:
        """Before update `step`, with how far the one before it moved the weights."""
        if step > _EARLY_STEPS or self._found_at is not None:
            return
        last, self._in_hand = _Update(last_length, *self._in_hand), (rate, grad_norm)
        if not all(0 < value < math.inf for value in last):
            return
        explained = (
            one.length * max(last.rate / one.rate, 1.0) * max(last.grad_norm / one.grad_norm, 1.0)
            for one in self._earlier
        )
        if last.length > _LEAP * max(explained, default=math.inf):
            self._found_at = step
        self._earlier.append(last)

    def note_rollback(self) -> None:
        self._undone = self._found_at is not None

    def is_recent(self, step: int) -> bool:
        return self._found_at is not None and not self._undone and step <= self._found_at + WINDOW
