"""The first updates, which tell a rate that is too high from bad luck and from damage."""

import math
from typing import Any

from autopilot.core.stateful import Stateful

LOOK_STEP = 40  # by then, the units that large updates have killed are dead
_OVERSHOOT = 0.5  # of the loss
_WORKING_PACE = 5e-4  # of the loss, in one step
_SAME_LOSS = 0.15


class StartupStats(Stateful):
    """Follows a run until it has learned. A history does not say what optimizer made it, so
    there it knows nothing: `moved` is NaN, and neither `overshot` nor `gentle` is true."""

    constants = ("_root_size",)

    def __init__(self, setup: dict[str, Any]) -> None:
        # An adaptive optimizer moves each weight by about the rate, whatever the gradient.
        self._root_size = math.sqrt(setup.get("trainable", 0)) if setup.get("adaptive") else None
        self.moved = 0.0 if "trainable" in setup else math.nan  # the updates' total length
        self.overshot = False  # one of them was too long for the loss to follow
        self.pace = math.nan  # the share of the loss that the first one takes off, at a rate of 1
        self.first = math.nan  # the first loss
        self.peak = 0.0  # the highest since
        self.second_attempt = False  # an earlier one overshot, and was rolled back to the start
        self.sure_start = False  # both began at about the same loss, so that was not luck

    @property
    def gentle(self) -> bool:
        return self.moved == self.moved and not self.overshot

    def blew_up(self, ratio: float = 3.0) -> bool:
        return self.overshot and self.peak > ratio * self.first > 0

    def spoils(self, before: float, after: float) -> bool:
        """One rate trains and the other overshoots. A warm-up's first stair does neither."""
        return self.pace * before > _WORKING_PACE and self.pace * after > _OVERSHOOT / 2

    def add(self, metrics: dict[str, float], loss: float, norm: float) -> None:
        if math.isfinite(loss):
            if self.first != self.first:
                self.first = loss
            elif self.second_attempt and not self.peak:
                self.sure_start = abs(loss - self.first) < _SAME_LOSS * self.first
            self.peak = max(self.peak, loss)
        if norm < math.inf and self.moved == self.moved:
            length = self._root_size or min(norm, metrics.get("clip_norm", norm))
            if not self.pace > 0:
                self.pace = length * norm / (loss if loss > 0 else 1.0)
            length *= metrics.get("lr", math.nan)
            self.moved += length
            # To first order the loss falls by this product, and it has only so far to fall.
            if length * norm > _OVERSHOOT * max(loss, self.first) > 0:
                self.overshot = True
