"""Runs a batch whole or as micro-batches, which it plans only where they give the same update."""

import contextlib
import traceback
from collections.abc import Callable, Hashable
from functools import partial
from itertools import zip_longest
from typing import Any

from torch import Tensor, nn

from autopilot._torch.batch_rows import (
    Piece,
    Weight,
    count_rows,
    obstacle_to_splitting,
    shares_of,
    split,
    unevenness,
)
from autopilot._torch.tensors import tensors_in
from autopilot.distributed.ddp import DdpReduction
from autopilot.errors import AutopilotError
from autopilot.loop.oom.additivity import (
    Additivity,
    Kind,
    SharedLoss,
    measure_additivity,
)
from autopilot.loop.oom.errors import OomInfo, free_memory, is_out_of_memory, obstacle_to_halving
from autopilot.state.objects import TrainingObjects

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


_KEEP_BATCH = (
    "Accumulating smaller batches would train another model too. To keep the batch, use "
    "activation checkpointing, mixed precision or shorter inputs."
)
_REASONS: dict[Kind, str] = {
    "related": (
        "The batch is not split, since its loss does not add up over rows: they affect each "
        f"other, as in a contrastive or pairwise loss, or a tensor is not by row. {_KEEP_BATCH}"
    ),
    "batch_norm": (
        "The batch is not split, since BatchNorm takes its statistics over all rows. "
        f"{_KEEP_BATCH} With BatchNorm in eval mode, or GroupNorm, it can be split."
    ),
    "other_mean": (
        "The batch is not split, since its loss is a mean over something other than rows, such "
        "as tokens or class weights. Pass `weight=`, a function that counts those in a part; "
        "under the Trainer, sum the loss and divide it by num_items_in_batch."
    ),
    "raises": (
        "The batch is not split, since its loss fails on a part of the rows ({detail}). If a "
        "tensor in it is only by chance as long as the batch, keep that out of the batch. "
        "Otherwise use activation checkpointing, mixed precision or shorter inputs."
    ),
    "too_large": (
        "Not even two rows fit, so it cannot be shown that the loss adds up over rows: use "
        "shorter inputs, a smaller model or activation checkpointing."
    ),
    "no_signal": (
        "The batch is not split, since its loss is zero or not finite, and so cannot be shown to "
        "add up over rows. Look for bad data, or use a smaller batch."
    ),
}


class SplitPlanner:
    """Measures each loss function, in each mode of the model, on the first batch to be split.

    It measures again on a batch whose rows are over twice as uneven as in any measured before.
    """

    def __init__(self, objects: TrainingObjects, warn: Callable[[str], None]) -> None:
        self._objects, self._warn = objects, warn
        self._measured: dict[Hashable, tuple[Additivity, list[int]]] = {}
        self._began_split = True  # until a batch comes with no limit on its rows

    def obstacle(self, batch: Any, loss: SharedLoss, weight: Weight, most: int) -> str | None:
        """Why `batch` must not be split into parts of `most` rows, with advice. None if it may."""
        if why := obstacle_to_splitting(batch):
            return why
        found = self._measure(batch, loss, weight, most)
        return None if found.adds_up else _REASONS[found.kind].format(detail=found.detail)

    def pieces(self, batch: Any, loss: SharedLoss, weight: Weight, most: int | None) -> list[Piece]:
        """The passes to make: parts of at most `most` rows, or else the whole batch."""
        if most is None:
            self._began_split = False
            return [Piece(batch, None, 1.0)]
        rows = count_rows(batch)
        if not rows or rows <= most or obstacle_to_splitting(batch):
            return [Piece(batch, rows, 1.0)]
        found = self._measure(batch, loss, weight, most)
        if not found.adds_up:
            if not self._began_split or found.kind == "other_mean":  # which `weight` mends
                return [Piece(batch, rows, 1.0)]
            self._warn(  # the whole batch is known not to fit, and the run has trained this way
                "this run was resumed with its batches split, and stays so, although their loss "
                "is not shown to add up over rows: its updates may differ from the whole batch's"
            )
        least = 2 if found.kind == "batch_norm" and most > 1 else 1  # it rejects a single row
        parts = split(batch, rows, most, least)
        if len(parts) == 1:
            return [Piece(batch, rows, 1.0)]
        shares = [1.0] * len(parts) if found.kind == "sum" else shares_of(parts, weight)
        # A part with no share, such as one of only padding, has a mean of 0/0 and is left out.
        return [Piece(*part, share) for part, share in zip(parts, shares, strict=True) if share]

    def _measure(self, batch: Any, loss: SharedLoss, weight: Weight, most: int) -> Additivity:
        rows = count_rows(batch)
        # One more is split where a stray tensor happens to be as long as this batch.
        split_tensors = sum(tensor.shape[:1] == (rows,) for tensor in tensors_in(batch))
        modes = bytes(module.training for module in self._objects.model.modules())
        key = _code_of(loss), _code_of(weight), split_tensors, modes
        found, covered = self._measured.get(key, (Additivity("no_signal"), []))
        spreads = list(zip_longest(unevenness(batch, rows or 1), covered, fillvalue=0))
        is_new = any(now > 2 * before for now, before in spreads)
        if found.kind == "no_signal" or (found.adds_up and is_new):
            again = measure_additivity(self._objects, loss, batch, most, weight)
            if again.kind != "no_signal":  # a bad batch takes nothing from what is known
                found = again
                self._measured[key] = found, list(map(max, spreads))
        return found


def _code_of(function: Any) -> Hashable:
    """What stays the same when a loop makes its lambda or partial anew at each step."""
    if isinstance(function, partial):
        return tuple(_code_of(part) for part in (function.func, *function.args) if callable(part))
    code: Hashable = getattr(function, "__code__", None)
    return code or type(function).__qualname__
