"""The changes that actions have made to the run's hyperparameters. A rollback leaves them."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from autopilot.engine.serialization import Stored

_AUTO_CLIP_AFTER = 10  # norms seen before `clip_norm: auto` begins to clip
_AUTO_CLIP_MEMORY = 100  # norms in its running average

ClipNorm = float | Literal["auto"] | None
Scalar = bool | int | float | str | None
GroupValue = Scalar | tuple[Scalar, ...]


@dataclass(frozen=True, slots=True)
class GroupOverride(Stored):
    """The change to one key of every parameter group: `value` replaces it, `scale` multiplies it.

    None, also as an item of a tuple, stands for the loop's own value. So `(None, 0.95)` sets Adam's
    second beta, and leaves the first to a scheduler that cycles it.
    """

    value: GroupValue = None
    scale: float = 1.0


@dataclass(slots=True)
class TemporaryScale(Stored):
    """A factor on the rate that is held for `steps` healthy steps, then eased out over as many."""

    factor: float
    steps: int
    elapsed: int = 0


@dataclass(frozen=True, slots=True)
class Recomputation(Stored):
    """How a call to the model is made to keep less memory. The defaults leave it as it is."""

    parts: int = 1  # of its rows, each of which is recomputed in the backward pass
    blocks: bool = False  # each block is recomputed
    stretches: int = 1  # of its saved tensors; the call is repeated up to each but the last
    offload: bool = False  # the saved tensors wait in host memory

    def describe(self) -> str:
        """What is done, and what it costs. A forward pass is about a third of a step."""
        ways = {
            f"recomputed the model's call in {self.parts} parts of its rows": self.parts > 1,
            "recomputed the model block by block": self.blocks,
            f"recomputed the model's call in {self.stretches} stretches": self.stretches > 1,
            "offloaded the saved tensors to the host": self.offload,
        }
        passes = (self.parts > 1) + self.blocks + (self.stretches - 1) / 2
        costs = {
            f"about {passes / 3:.0%} more time": passes > 0,
            "a copy of them each way": self.offload,
        }
        done, cost = (" and ".join(filter(table.get, table)) for table in (ways, costs))
        return f"{done}, which costs {cost}"


_UNCHANGED = GroupOverride()


@dataclass(slots=True)
class Overrides(Stored):
    """The changes in force to the parameter groups, the clip, the use of memory and dropout.

    A change takes effect from the next update.
    """

    # By parameter-group key. It is replaced and never edited, since the update in hand holds it.
    groups: dict[str, GroupOverride] = field(default_factory=dict)
    temporary_lr_scales: list[TemporaryScale] = field(default_factory=list)
    lr_cap: float | None = None  # on the loop's own rate, before any factor
    cancelled_lr_jump: float = 1.0  # a jump in the loop's own rate, which is divided out
    configured_clip_norm: ClipNorm = None
    clip_base: float | None = None
    clip_scale: float = 1.0
    auto_clip_count: int = 0
    auto_clip_log_mean: float = 0.0
    auto_clip_log_deviation: float = 0.0
    micro_batch: int | None = None  # the most rows in one forward pass
    row_size: int = 0  # the entries of each such row; shorter ones may be more
    recomputation: Recomputation | None = None  # the latest that the model's call has needed
    call_size: tuple[int, int] = (0, 0)  # of that call: its entries, and those of its longest row
    dropout_scale: float = 1.0
    dropout_floor: float = 0.0

    def set(self, key: str, value: GroupValue) -> None:
        """Replaces `key` in every parameter group, and drops any earlier change to it."""
        if key == "lr":
            raise ValueError("the rate can only be scaled: the detectors follow the loop's own")
        self.groups = self.groups | {key: GroupOverride(value)}

    def scale(self, key: str, factor: float) -> None:
        """Multiplies `key` in every parameter group, on top of any earlier change to it."""
        held = self.groups.get(key, _UNCHANGED)
        self.groups = self.groups | {key: replace(held, scale=held.scale * factor)}

    def scale_of(self, key: str) -> float:
        return self.groups.get(key, _UNCHANGED).scale

    def keep_memory_remedies(self, later: "Overrides") -> None:
        """For going back to earlier overrides: memory has not grown back."""
        self.micro_batch, self.row_size = later.micro_batch, later.row_size
        self.recomputation, self.call_size = later.recomputation, later.call_size

    def configure_clip(self, clip_norm: ClipNorm) -> None:
        """Where the user has configured another clip norm, theirs replaces the one in force."""
        if clip_norm != self.configured_clip_norm:
            self.configured_clip_norm, self.clip_scale = clip_norm, 1.0
            self.clip_base = None if isinstance(clip_norm, str) else clip_norm

    @property
    def lr_factor(self) -> float:
        """What the loop's own rate is multiplied by."""
        factor = self.groups.get("lr", _UNCHANGED).scale / self.cancelled_lr_jump
        for scale in self.temporary_lr_scales:
            factor *= scale.factor ** min(1.0, 2.0 - scale.elapsed / scale.steps)
        return factor

    @property
    def clip_norm(self) -> float | None:
        return None if self.clip_base is None else self.clip_base * self.clip_scale

    def capped(self, rate: float) -> float:
        return rate if self.lr_cap is None else min(rate, self.lr_cap)

    def in_force(self) -> dict[str, Any]:
        """The values in force, as `Decision.effects` records them."""
        effects: dict[str, Any] = {
            "lr_factor": self.lr_factor,
            "lr_cap": self.lr_cap,
            "clip_norm": self.clip_norm,
            "clip_scale": self.clip_scale,
            "micro_batch": self.micro_batch,
            "dropout_scale": self.dropout_scale,
            "weight_decay_scale": self.scale_of("weight_decay"),
        }
        if self.recomputation:
            effects["recomputation"] = self.recomputation.describe()
        for key, override in self.groups.items():
            if (value := override.value) is not None:
                effects[key] = list(value) if isinstance(value, tuple) else value
            if override.scale != 1 and key != "lr":  # which `lr_factor` includes
                effects[f"{key}_scale"] = override.scale
        return effects

    def advance(self, grad_norm: float) -> None:
        """Counts one healthy step, whose gradient had this norm."""
        for scale in self.temporary_lr_scales:
            scale.elapsed += 1
        self.temporary_lr_scales = [s for s in self.temporary_lr_scales if s.elapsed < 2 * s.steps]
        if self.configured_clip_norm == "auto" and 0.0 < grad_norm < math.inf:
            self._adapt_clip(grad_norm)

    def _adapt_clip(self, grad_norm: float) -> None:
        """Sets the clip three mean deviations above the usual norm, and to at least twice it."""
        self.auto_clip_count += 1
        weight = 1.0 / min(self.auto_clip_count, _AUTO_CLIP_MEMORY)
        # An outlier counts as the clip norm, so that it cannot loosen the clip by much.
        distance = math.log(min(grad_norm, self.clip_base or math.inf)) - self.auto_clip_log_mean
        self.auto_clip_log_mean += weight * distance
        if self.auto_clip_count > 1:
            self.auto_clip_log_deviation += weight * (abs(distance) - self.auto_clip_log_deviation)
        if self.auto_clip_count >= _AUTO_CLIP_AFTER:
            margin = max(3 * self.auto_clip_log_deviation, math.log(2))
            self.clip_base = math.exp(min(self.auto_clip_log_mean + margin, 700.0))
