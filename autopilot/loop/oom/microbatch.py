"""Runs a batch whole or as micro-batches, which it plans only where they give the same update."""

import contextlib
import traceback
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from autopilot._torch.batch_rows import (
    Piece,
    Weight,
    count_rows,
    obstacle_to_splitting,
    row_size,
    shares_of,
    split,
    wider_padding,
)
from autopilot._torch.out_of_memory import is_out_of_memory
from autopilot._torch.tensors import tensors_in
from autopilot.distributed.ddp import DdpReduction
from autopilot.errors import AutopilotError
from autopilot.loop.controller import Controller
from autopilot.loop.oom import errors
from autopilot.loop.oom.additivity import Additivity, Kind, SharedLoss, measure_additivity
from autopilot.loop.oom.errors import OomInfo, free_memory
from autopilot.loop.oom.recovery import CallRecovery, is_retry_due
from autopilot.state.objects import TrainingObjects

LossFn = Callable[[Any], Tensor]


class MicroBatchRunner:
    """Accumulates a batch's gradients in parts, so that they equal those of the whole batch."""

    def __init__(self, objects: TrainingObjects, ranks: int, memory: CallRecovery) -> None:
        self._objects, self._memory = objects, memory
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
                    with self._memory.in_retry_loop():
                        loss = self._backward(loss_fn(piece), share)
                    if total is None and not whole:
                        self._objects.backend.own_gradients(self._objects.optimized())
                        loss = loss.clone()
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
        return OomInfo(kind, text, rows, "batch", errors.STRANDED if stranded else None, stranded)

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


_REASONS: dict[Kind, str] = {
    "related": (
        "its loss does not add up over rows, as a contrastive or pairwise loss does not, and a "
        "smaller batch would train another model"
    ),
    "batch_norm": "BatchNorm takes its statistics over all rows",
    "other_mean": (
        "its loss is a mean over something other than rows, such as tokens, and no `weight=` "
        "counts those in a part"
    ),
    "raises": "its loss fails on a part of the rows ({detail})",
    "too_large": "not even two rows fit",
    "no_signal": "its loss is zero or not finite, and so cannot be shown to add up over rows",
}


class MicroBatchLimit:
    """The most rows for one pass of a batch, which must not outlast the need for it.

    Shorter rows than those that ran out of memory get a higher limit. In a single process a whole
    batch is also tried again now and then, since a failure costs only that pass.
    """

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._failed_at = self._since = controller.steps
        self._roomy = 0  # the entries of the largest batch that is let through whole

    def of(self, batch: Any) -> int | None:
        controller = self._controller
        if (most := controller.micro_batch) is None or not (rows := count_rows(batch)):
            return most
        size, steps = row_size(batch), controller.steps
        is_due = is_retry_due(steps - self._since) and steps != self._failed_at
        if is_due and controller.ranks.size == 1:
            self._roomy = max(self._roomy, rows * size)
        if 0 < rows * size <= self._roomy:
            return rows
        failed_size = controller.engine.overrides.row_size
        return max(1, most * failed_size // size) if size and failed_size else most

    def falls_back(self) -> bool:
        """After a failure: whether it was a whole batch's, which the limit in force will mend."""
        roomy, self._roomy, self._failed_at = self._roomy, 0, self._controller.steps
        if not roomy:
            self._since = self._failed_at
        return roomy > 0


class SplitPlanner:
    """Measures each loss function, in each mode of the model, on the first batch to be split.

    It measures again on a batch whose rows are over twice as uneven as in any measured before.
    """

    def __init__(self, controller: Controller, memory: CallRecovery) -> None:
        self._objects, self._memory = controller.objects, memory
        self.limit = MicroBatchLimit(controller)
        self._measured: dict[Hashable, tuple[Additivity, list[int]]] = {}

    def next_remedy(self, oom: OomInfo, batch: Any, loss: SharedLoss, weight: Weight) -> OomInfo:
        """Returns `oom` as `thriftier`, with an `obstacle`, or with neither for a halving."""
        rows = oom.rows and min(oom.rows, self.limit.of(batch) or oom.rows)
        oom = replace(oom, rows=rows, row_size=row_size(batch))
        if (why := self._obstacle(batch, loss, weight, rows)) is None:
            return oom
        if self._memory.descend():
            return replace(oom, thriftier=True)
        return replace(oom, obstacle=f"{why} {self._memory.refusal or errors.SHRINK}")

    def _obstacle(
        self, batch: Any, loss: SharedLoss, weight: Weight, rows: int | None
    ) -> str | None:
        if not rows:
            return "This batch cannot be split: nothing in it shares a first dimension."
        if rows == 1:
            return "The micro-batch is already of size 1."
        if why := obstacle_to_splitting(batch):
            return why
        if (found := self._measure(batch, loss, weight, (rows + 1) // 2)).adds_up:
            return None
        return f"The batch is not split, since {_REASONS[found.kind].format(detail=found.detail)}."

    def pieces(self, batch: Any, loss: SharedLoss, weight: Weight, most: int | None) -> list[Piece]:
        """The passes to make: parts of at most `most` rows, or else the whole batch."""
        if most is None:
            return [Piece(batch, None, 1.0)]
        rows = count_rows(batch)
        if not rows or rows <= most or obstacle_to_splitting(batch):
            return [Piece(batch, rows, 1.0)]
        found = self._measure(batch, loss, weight, most)
        if not found.adds_up:
            return [Piece(batch, rows, 1.0)]
        parts = split(batch, rows, most)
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
        wider = wider_padding(batch, covered)
        if found.kind == "no_signal" or (found.adds_up and wider):
            again = measure_additivity(self._objects, loss, batch, most, weight)
            if again.kind != "no_signal":  # a bad batch takes nothing from what is known
                found = again
                self._measured[key] = found, wider or covered
        return found


def _code_of(function: Any) -> Hashable:
    """What stays the same when a loop makes its lambda or partial anew at each step."""
    if isinstance(function, partial):
        return tuple(_code_of(part) for part in (function.func, *function.args) if callable(part))
    code: Hashable = getattr(function, "__code__", None)
    return code or type(function).__qualname__
