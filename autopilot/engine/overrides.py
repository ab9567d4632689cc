"""The changes that actions have made to the run's hyperparameters. A rollback leaves them."""

import math
from typing import Literal, NamedTuple

from autopilot.engine.stored_state import StoredOverrides, StoredTemporaryScale

_AUTO_CLIP_AFTER = 10  # norms seen before `clip_norm: auto` begins to clip
_AUTO_CLIP_MEMORY = 100  # norms in its running average


class TemporaryScale(NamedTuple):
    """A factor on the rate that is held for `steps` healthy steps, then eased out over as many."""

    factor: float
    steps: int
    elapsed: int = 0


class Overrides:
    """The rate multiplier, clip norm, micro-batch size, dropout and weight decay in force.

    A change takes effect from the next update.
    """

    def __init__(self, clip_norm: float | Literal["auto"] | None) -> None:
        self._configured_clip_norm = clip_norm
        self.lr_scale = 1.0
        self.temporary_lr_scales: list[TemporaryScale] = []
        self.lr_cap: float | None = None  # on the loop's own rate, before any factor
        self.cancelled_lr_jump = 1.0  # a jump in the loop's own rate, which is divided out
        self.clip_base = None if isinstance(clip_norm, str) else clip_norm
        self.clip_scale = 1.0
        self.micro_batch: int | None = None  # the most rows in one forward pass
        self.dropout_scale = 1.0
        self.dropout_floor = 0.0
        self.weight_decay_scale = 1.0
        self._norms_seen = 0
        self._log_norm = 0.0
        self._log_norm_deviation = 0.0

    @property
    def lr_factor(self) -> float:
        """What the loop's own rate is multiplied by."""
        factor = self.lr_scale / self.cancelled_lr_jump
        for temporary, steps, elapsed in self.temporary_lr_scales:
            factor *= temporary ** min(1.0, 2.0 - elapsed / steps)
        return factor

    @property
    def clip_norm(self) -> float | None:
        return None if self.clip_base is None else self.clip_base * self.clip_scale

    def capped(self, rate: float) -> float:
        return rate if self.lr_cap is None else min(rate, self.lr_cap)

    def in_force(self) -> dict[str, float | None]:
        """The numbers in force, as `Decision.effects` records them."""
        return {
            "lr_factor": self.lr_factor,
            "lr_cap": self.lr_cap,
            "clip_norm": self.clip_norm,
            "clip_scale": self.clip_scale,
            "micro_batch": self.micro_batch,
            "dropout_scale": self.dropout_scale,
            "weight_decay_scale": self.weight_decay_scale,
        }

    def advance(self, grad_norm: float) -> None:
        """Counts one healthy step, whose gradient had this norm."""
        if self.temporary_lr_scales:
            self.temporary_lr_scales = [
                TemporaryScale(factor, steps, elapsed + 1)
                for factor, steps, elapsed in self.temporary_lr_scales
                if elapsed + 1 < 2 * steps
            ]
        if self._configured_clip_norm == "auto" and 0.0 < grad_norm < math.inf:
            self._adapt_clip(grad_norm)

    def _adapt_clip(self, grad_norm: float) -> None:
        """Sets the clip three mean deviations above the usual norm, and to at least twice it."""
        self._norms_seen += 1
        weight = 1.0 / min(self._norms_seen, _AUTO_CLIP_MEMORY)
        # An outlier counts as the clip norm, so that it cannot loosen the clip by much.
        distance = math.log(min(grad_norm, self.clip_base or math.inf)) - self._log_norm
        self._log_norm += weight * distance
        if self._norms_seen > 1:
            self._log_norm_deviation += weight * (abs(distance) - self._log_norm_deviation)
        if self._norms_seen >= _AUTO_CLIP_AFTER:
            margin = max(3 * self._log_norm_deviation, math.log(2))
            self.clip_base = math.exp(min(self._log_norm + margin, 700.0))

    def store(self) -> StoredOverrides:
        return StoredOverrides(
            lr_scale=self.lr_scale,
            temporary_lr_scales=[
                StoredTemporaryScale(factor=factor, steps=steps, elapsed=elapsed)
                for factor, steps, elapsed in self.temporary_lr_scales
            ],
            lr_cap=self.lr_cap,
            cancelled_lr_jump=self.cancelled_lr_jump,
            configured_clip_norm=self._configured_clip_norm,
            clip_base=self.clip_base,
            clip_scale=self.clip_scale,
            auto_clip_count=self._norms_seen,
            auto_clip_log_mean=self._log_norm,
            auto_clip_log_deviation=self._log_norm_deviation,
            micro_batch=self.micro_batch,
            dropout_scale=self.dropout_scale,
            dropout_floor=self.dropout_floor,
            weight_decay_scale=self.weight_decay_scale,
        )

    def load(self, stored: StoredOverrides) -> None:
        """Where the user has since configured another clip norm, theirs replaces the stored one."""
        self.lr_scale = stored.lr_scale
        self.temporary_lr_scales = [
            TemporaryScale(scale.factor, scale.steps, scale.elapsed)
            for scale in stored.temporary_lr_scales
        ]
        self.lr_cap, self.cancelled_lr_jump = stored.lr_cap, stored.cancelled_lr_jump
        if stored.configured_clip_norm == self._configured_clip_norm:
            self.clip_base, self.clip_scale = stored.clip_base, stored.clip_scale
        self._norms_seen = stored.auto_clip_count
        self._log_norm = stored.auto_clip_log_mean
        self._log_norm_deviation = stored.auto_clip_log_deviation
        self.micro_batch = stored.micro_batch
        self.dropout_scale, self.dropout_floor = stored.dropout_scale, stored.dropout_floor
        self.weight_decay_scale = stored.weight_decay_scale
