"""Measures whether DDP averages the gradients."""

import math

from torch import Tensor

from autopilot.distributed.replicas import replicas_should_agree
from autopilot.mistakes.base import NEVER, RANK_UPDATES, LoopCheck, Measurement, Values
from autopilot.mistakes.lookup import user_line


class GradientSyncCheck(LoopCheck):
    """Compares the ranks' gradient norms, which are equal once DDP has averaged the gradients."""

    detector = "replica_drift"

    def setup(self) -> None:
        if self.loop.world_size == 1 or not replicas_should_agree(self.objects):
            self.wake_at = NEVER

    def start(self) -> None:
        self._norms: list[float] = []
        self._unsynced = False  # the last backward pass was under `no_sync`, as in local SGD
        self._where: str | None = None

    def before_backward(self, loss: Tensor) -> None:
        ddp = self.objects.ddp
        assert ddp is not None
        self._unsynced = not (ddp.require_backward_grad_sync and ddp.require_forward_param_sync)
        self._where = user_line()

    def after_read(self, values: Values) -> None:
        self._norms.append(math.nan if self._unsynced else self.loop.grad_norm)
        if self.updates == RANK_UPDATES:
            self.report("not_averaged", norms=self._norms, where=self._where)
            self.sleep()

    def combine(self, by_rank: dict[int, Measurement]) -> Measurement | None:
        by_update = zip(*(measurement["norms"] for measurement in by_rank.values()), strict=True)
        gaps = [1 - min(norms) / max(norms) for norms in by_update if 0 < sum(norms) < math.inf]
        if not any(gaps):
            return None
        return {"kind": "not_averaged", "gaps": gaps, "where": by_rank[min(by_rank)]["where"]}
