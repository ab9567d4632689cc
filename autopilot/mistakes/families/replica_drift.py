"""A DDP model whose gradients are not averaged over the ranks."""

from __future__ import annotations

import math
from dataclasses import dataclass

from autopilot._torch.user_code import user_line
from autopilot.distributed.step_metrics import NORM_TOLERANCE
from autopilot.engine.registry import register
from autopilot.mistakes.base import (
    NEVER,
    RANK_UPDATES,
    LoopCheck,
    Measurement,
    Mistake,
    MistakeDetector,
    Values,
)
from autopilot.mistakes.lazy import replicas, torch

_MIN_UPDATES = 3


@dataclass
class NormsOnRank(Measurement):
    """One rank's gradient norm in each sampled update, to be compared with the other ranks'."""

    norms: list[float]


@dataclass
class NotAveraged(Measurement):
    """By what share the ranks' gradient norms differed, in each sampled update."""

    kind = "not_averaged"
    gaps: list[float]

    def judge(self) -> Mistake | None:
        gaps = [gap for gap in self.gaps if gap > NORM_TOLERANCE]
        if len(gaps) < _MIN_UPDATES:
            return None
        return Mistake(
            "DDP is not averaging the gradients, so each rank trains a model of its own: their "
            f"norms differ by up to {max(gaps):.1%}",
            "Call the DistributedDataParallel object itself, not its .module or a method of that.",
        )


class GradientSyncCheck(LoopCheck):
    """Compares the ranks' gradient norms, which are equal once DDP has averaged the gradients."""

    def setup(self) -> None:
        self._has_differed = False
        if self.loop.world_size == 1 or not replicas.replicas_should_agree(self.objects):
            self.wake_at = NEVER

    def gradients_differ(self, step: int) -> None:
        """The first time, that calls for a sample. It is too late to begin with the next update."""
        if not self._has_differed and step + 2 < self.wake_at < NEVER:
            self.wake_at = step + 2
        self._has_differed = True

    def start(self) -> None:
        self._norms: list[float] = []
        self._unsynced = False  # the last backward pass was under `no_sync`, as in local SGD

    def before_backward(self, loss: torch.Tensor) -> None:
        ddp = self.objects.ddp
        assert ddp is not None
        self._unsynced = not (ddp.require_backward_grad_sync and ddp.require_forward_param_sync)
        self.where = user_line()

    def after_read(self, values: Values) -> None:
        self._norms.append(math.nan if self._unsynced else self.loop.grad_norm)
        if self.updates == RANK_UPDATES:
            self.report(NormsOnRank(self._norms))
            self.sleep()

    def combine(self, by_rank: dict[int, NormsOnRank]) -> NotAveraged | None:
        by_update = zip(*(on_rank.norms for on_rank in by_rank.values()), strict=True)
        gaps = [1 - min(sizes) / max(sizes) for sizes in by_update if 0 < sum(sizes) < math.inf]
        return NotAveraged(gaps, where=by_rank[min(by_rank)].where) if any(gaps) else None


@register
class ReplicaDrift(MistakeDetector):
    """DDP does not average the gradients: the ranks' norms differed in three updates of six.

    Updates under `no_sync`, as in local SGD, and a DDP with a communication hook or with ignored
    parameters are left alone. One rank's copy of the weights going bad is `nan`'s to repair.
    """

    name = "replica_drift"
    checks = (GradientSyncCheck,)
    kinds = (NotAveraged,)
