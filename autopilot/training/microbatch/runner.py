"""Running the forward and backward pass over a batch, whole or as micro-batches."""

import contextlib
import traceback
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from autopilot.core.errors import AutopilotError
from autopilot.torch_utils import compat
from autopilot.training.distributed.ddp import DdpReduction
from autopilot.training.microbatch.oom import (
    OomInfo,
    free_memory,
    is_out_of_memory,
    obstacle_to_halving,
)
from autopilot.training.microbatch.splitting import count_rows, obstacle_to_splitting, split
from autopilot.training.objects import TrainingObjects

LossFn = Callable[[Any], Tensor]
# Gives a part of a batch its share of the mean loss, such as its number of tokens.
Weight = Callable[[Any], Any] | None


class MicroBatchRunner:
    """Accumulates a batch's gradients in parts, so that they equal those of the whole batch."""

    def __init__(self, objects: TrainingObjects, ranks: int, warn: Callable[[str], None]) -> None:
        self._objects = objects
        self._warn = warn
        self._reduction = DdpReduction(objects.ddp) if objects.ddp else None
        modules = list(objects.model.modules())
        syncs = any(isinstance(module, nn.SyncBatchNorm) for module in modules)
        # Then every rank must run the same number of passes, so none can split its batch.
        self._pass_has_collectives = ranks > 1 and (objects.sharded or not objects.ddp or syncs)
        self._has_batch_norm = any(isinstance(module, compat.BatchNorm) for module in modules)

    def run(
        self, loss_fn: LossFn, batch: Any, most: int | None, weight: Weight
    ) -> Tensor | OomInfo:
        """Leaves the batch's gradients in place, and returns its loss or the lack of memory.

        `most` is the largest number of rows in one pass.
        """
        pieces = self.planned(batch, most, weight)
        whole = pieces[0][0] is batch
        reduction = self._reduction
        size = pieces[0][1]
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
        stranded = self._pass_has_collectives or bool(
            reduction and not reduction.complete_after_failure(code, was_syncing=whole)
        )
        size = min(size, most) if size and most else count_rows(batch)
        obstacle = obstacle_to_halving(size, stranded) or obstacle_to_splitting(batch)
        return OomInfo(kind, text, size, "batch", obstacle, stranded)

    def planned(
        self, batch: Any, most: int | None, weight: Weight
    ) -> list[tuple[Any, int | None, float]]:
        """The passes that `run` makes: the whole batch, or its `pieces`."""
        rows = count_rows(batch) if most else None
        if rows and most and rows > most and not self._pass_has_collectives:
            return self.pieces(batch, rows, most, weight)
        return [(batch, rows, 1.0)]

    def pieces(
        self, batch: Any, rows: int, most: int, weight: Weight
    ) -> list[tuple[Any, int | None, float]]:
        """The micro-batches, each with its number of rows and its share of the loss."""
        if obstacle_to_splitting(batch):
            return [(batch, rows, 1.0)]
        if self._has_batch_norm:
            self._warn(
                "BatchNorm now takes its statistics over each micro-batch, so updates are close "
                "to the full batch's but not equal"
            )
        pieces = split(batch, rows, most, least=2 if self._has_batch_norm and most > 1 else 1)
        weights = [float(weight(piece) if weight else size) for piece, size in pieces]
        if min(weights) < 0:
            raise AutopilotError(
                f"weight(part) returned {min(weights)}; a share cannot be negative"
            )
        total = sum(weights)
        if not total:
            weights, total = [size for _, size in pieces], rows
        # A part with no weight, such as one of only padding, has a mean of 0/0 and is left out.
        return [(p, size, w / total) for (p, size), w in zip(pieces, weights, strict=True) if w]

    def _backward(self, loss: Any, share: float) -> Tensor:
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise AutopilotError(f"loss_fn must return the mean loss as one tensor; got {got}")
        if share != 1:
            loss = loss * share
        scaler = self._objects.scaler
        (scaler.scale(loss) if scaler else loss).backward()
        detached: Tensor = loss.detach()
        return detached
