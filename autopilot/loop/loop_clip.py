"""Follows the loop's own clip, so that the gradient norm from before it is known."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from autopilot._torch import loop_hooks, private
from autopilot.distributed.layout import RankLayout
from autopilot.loop.hyperparams import HyperparamOverride
from autopilot.state.objects import TrainingObjects

_CLIP_EPSILON = 1e-6  # what torch adds to the norm before it divides by it


@dataclass(slots=True)
class ClipRecord:
    """What the loop's clip found in the gradients of one update, and what it did to them."""

    norms: list[Tensor]  # before the clip; their squares add up to the square of the whole
    gradient_ids: list[int]
    loss_scaled: bool  # the gradients still carried the GradScaler's scale
    limit: float | None  # set where one clip by the 2-norm took in all the gradients
    total_norm: Tensor | None  # what it compared with that limit, where that can be read here
    versions: list[int] = field(default_factory=list)  # of the gradients, after the clip

    def explains(self, gradients: list[Tensor]) -> bool:
        """Whether `gradients` are the measured ones times one known factor, so need no new walk."""
        return (
            self.total_norm is not None
            and list(map(id, gradients)) == self.gradient_ids
            and list(map(private.version, gradients)) == self.versions
        )

    def factor(self, total_norm: float) -> float:
        """What the clip multiplied the gradients by, given its `total_norm` as a number."""
        return min(1.0, (self.limit or 0.0) / (total_norm + _CLIP_EPSILON))


class LoopClip(loop_hooks.LoopListener):
    """Records each clip that the loop applies to this optimizer's gradients."""

    muted: tuple[str, ...] = ("after_backward",)  # many loops never clip

    def __init__(
        self,
        objects: TrainingObjects,
        layout: RankLayout,
        hyperparams: HyperparamOverride,
        warn: Callable[[str], None],
    ) -> None:
        self._objects, self._hyperparams, self._warn = objects, hyperparams, warn
        self._gradients = objects.backend.gradients(layout)
        self.record: ClipRecord | None = None  # of the clips since the last update
        self._clipping: list[Tensor] = []  # the gradients, while a clip of ours is under way

    def start(self) -> None:
        loop_hooks.subscribe(self)

    def stop(self) -> None:
        loop_hooks.unsubscribe(self)

    def take(self, gradients: list[Tensor]) -> ClipRecord | None:
        """The record of the update with these `gradients`, if the loop has clipped them."""
        record, self.record = self.record, None
        if record is None or len(gradients) == len(record.gradient_ids):
            return record
        # Some have been dropped since, or are another optimizer's and no part of this update.
        by_id = dict(zip(record.gradient_ids, record.norms, strict=False))
        ids = list(map(id, gradients))
        if len(record.norms) != len(record.gradient_ids) or not by_id.keys() >= set(ids):
            return None
        return ClipRecord([by_id[key] for key in ids], ids, record.loss_scaled, None, None)

    def after_backward(self, tensors: Sequence[Any], gradients: Sequence[Any]) -> None:
        if self.record is not None:  # it is out of date if this pass has added to the gradients
            ours = self._gradients.collect()
            self._gradients.release()
            record = self.record
            if [*map(id, ours), *map(_version, ours)] != record.gradient_ids + record.versions:
                self.record = None

    def before_clip(self, call: loop_hooks.ClipCall) -> float | None:
        ours = self._gradients.collect()
        try:
            ids = list(map(id, ours))
            clipped = set(map(id, map(self._objects.backend.gradient, call.parameters)))
            if clipped.isdisjoint(ids):
                return None
            if self.muted:
                loop_hooks.unmute(self)
            factor = self._hyperparams.clip_scale
            if self.record is None:
                self.record = self._new_record(call, ids, clipped.issuperset(ids), factor)
            else:  # a second clip, as of another parameter group
                self.record.limit = self.record.total_norm = None
            self._clipping = ours
            return factor
        finally:
            self._gradients.release()

    def after_clip(self, call: loop_hooks.ClipCall) -> None:
        if self._clipping and self.record is not None:
            version = private.version if self._gradients.plain else _version
            self.record.versions = list(map(version, self._clipping))
        self._clipping = []

    def failed(self, error: Exception) -> None:
        self.record, self._clipping = None, []
        self._warn(f"the loop's clip cannot be followed ({error}); norms are taken after it")

    def _new_record(
        self, call: loop_hooks.ClipCall, ids: list[int], whole: bool, factor: float
    ) -> ClipRecord:
        shared = whole and self._gradients.plain and all(map(call.norms.__contains__, ids))
        norms = list(map(call.norms.__getitem__, ids)) if shared else self._gradients.norms()
        limit = call.max_norm * factor if whole and call.max_norm is not None else None
        scaled = self._objects.backend.gradients_are_scaled()
        return ClipRecord(norms, ids, scaled, limit, call.total_norm if shared and limit else None)


def _version(gradient: Tensor) -> int:
    return private.version(private.local(gradient))
