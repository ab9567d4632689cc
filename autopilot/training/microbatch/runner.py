"""Running the forward and backward pass over a batch, whole or as micro-batches."""

import contextlib
import traceback
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from autopilot.core.errors import AutopilotError
from autopilot.training.distributed.ddp import DdpReduction
from autopilot.training.microbatch.oom import (
    OomInfo,
    free_memory,
    is_out_of_memory,
    obstacle_to_halving,
)
from autopilot.training.microbatch.splitting import Piece, count_rows
from autopilot.training.objects import TrainingObjects

LossFn = Callable[[Any], Tensor]


class MicroBatchRunner:
    """Accumulates a batch's gradients in parts, so that they equal those of the whole batch."""

    def __init__(self, objects: TrainingObjects, ranks: int) -> None:
        self._objects = objects
        self._reduction = DdpReduction(objects.ddp) if objects.ddp else None
        syncs = any(isinstance(module, nn.SyncBatchNorm) for module in objects.model.modules())
        # Then every rank must run the same number of passes, so none can split its batch.
        self.pass_has_collectives = ranks > 1 and (objects.sharded or not objects.ddp or syncs)

    def run(self, loss_fn: LossFn, pieces: list[Piece], whole: bool) -> Tensor | OomInfo:
        """Leaves the pieces' gradients in place, and returns their loss or the lack of memory.

        `whole` says that the one piece is the batch itself.
        """
        reduction = self._reduction
        size = pieces[0].rows
        if reduction:
            reduction.begin_step()
        try:
            total = None
            with reduction.no_sync() if reduction and not whole else contextlib.nullcontext():
                for piece, size, share in pieces:  # noqa: B007 (`size` is read on failure)
                    loss = self._backward(loss_fn(piece), share)
                    total = loss if total is None else total + loss
            if reduction and not whole:
                reduction.reduce_now()
            assert total is not None
            return total
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            kind, text = OomInfo.kind_of(error), str(error)
            code = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
        free_memory()
        stranded = self.pass_has_collectives or bool(
            reduction and not reduction.complete_after_failure(code, was_syncing=whole)
        )
        rows = size or count_rows(pieces[0].part)
        return OomInfo(kind, text, rows, "batch", obstacle_to_halving(rows, stranded), stranded)

    def _backward(self, loss: Any, share: float) -> Tensor:
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise AutopilotError(f"loss_fn must return the loss as one tensor; got {got}")
        if share != 1:
            loss = loss * share
        scaler = self._objects.scaler
        (scaler.scale(loss) if scaler else loss).backward()
        detached: Tensor = loss.detach()
        return detached
