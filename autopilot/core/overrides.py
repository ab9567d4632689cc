"""The settings of the run that actions turn. They hold through rollbacks."""

import math

from autopilot.core.stateful import Stateful

_AUTO_CLIP_AFTER = 10
_AUTO_CLIP_MEMORY = 100


class Overrides(Stateful):
    """A change takes effect from the next update."""

    def __init__(self, clip_norm: float | str | None) -> None:
        self.lr_scale = 1.0
        self.loans: list[list[float]] = []  # changes to give back: factor, steps, healthy so far
        self.undone_jump = 1.0
        self.auto_clip = clip_norm == "auto"
        self.clip_base = None if isinstance(clip_norm, str) else clip_norm
        self.clip_scale = 1.0
        self.norms_seen = 0
        self.log_norm = 0.0
        self.log_norm_deviation = 0.0
        self.micro_batch: int | None = None  # most rows in one forward pass
        self.dropout_scale = 1.0
        self.dropout_floor = 0.0
        self.weight_decay_scale = 1.0

    @property
    def lr_factor(self) -> float:
        """What the loop's own rate is multiplied by."""
        factor = self.lr_scale / self.undone_jump
        for loan, steps, healthy in self.loans:
            factor *= loan ** min(1.0, 2.0 - healthy / steps)
        return factor

    @property
    def clip_norm(self) -> float | None:
        return None if self.clip_base is None else self.clip_base * self.clip_scale

    def repay(self) -> None:
        """Counts a healthy step: a loan is held for its `steps`, then eased out over as many."""
        self.loans = [[f, steps, done + 1] for f, steps, done in self.loans if done + 1 < 2 * steps]

    def follow(self, grad_norm: float) -> None:
        """`clip_norm: auto`: three mean deviations above the usual norm, and at least twice it."""
        if not 0.0 < grad_norm < math.inf:
            return
        self.norms_seen += 1
        weight = 1.0 / min(self.norms_seen, _AUTO_CLIP_MEMORY)
        # An outlier counts as the clip norm, so that it cannot loosen the clip by much.
        distance = math.log(min(grad_norm, self.clip_base or math.inf)) - self.log_norm
        self.log_norm += weight * distance
        if self.norms_seen > 1:
            self.log_norm_deviation += weight * (abs(distance) - self.log_norm_deviation)
        if self.norms_seen >= _AUTO_CLIP_AFTER:
            margin = max(3 * self.log_norm_deviation, math.log(2))
            self.clip_base = math.exp(min(self.log_norm + margin, 700.0))
