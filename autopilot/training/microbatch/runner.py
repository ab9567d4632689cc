"""Forward and backward over a batch, in as many parts as memory needs."""

import contextlib
import gc
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from autopilot.core.errors import AutopilotError
from autopilot.training.distributed.ddp import Reduction
from autopilot.training.microbatch.splitting import count_rows, split
from autopilot.training.objects import TrainingObjects

LossFn = Callable[[Any], Tensor]
Weight = Callable[[Any], Any] | None

_OUT_OF_MEMORY = (
    "DefaultCPUAllocator: can't allocate memory",
    "DefaultCPUAllocator: not enough memory",
    "std::bad_alloc",
    "CUDA out of memory",
    "CUDA error: out of memory",
    "HIP out of memory",
    "MPS backend out of memory",
    "XPU out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "CUFFT_ALLOC_FAILED",
    "CUSPARSE_STATUS_ALLOC_FAILED",
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY)
    )


@dataclass(frozen=True, slots=True)
class OomInfo:
    """An allocation failure as text only: the exception would keep the step's tensors alive."""

    kind: type[Exception]
    text: str
    rows: int | None
    phase: str = "batch"
    obstacle: str | None = None  # why a smaller micro-batch cannot help
    stranded: bool = False  # the other ranks wait in a collective that this one cannot join

    @staticmethod
    def kind_of(error: BaseException) -> type[Exception]:
        kinds = (torch.OutOfMemoryError, MemoryError)
        return next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)

    def facts(self) -> dict[str, Any]:
        facts = {"rows": self.rows, "phase": self.phase, "error": self.text[:300]}
        special = {"obstacle": self.obstacle, "stranded": self.stranded}
        return facts | {name: value for name, value in special.items() if value}


class MicroBatchRunner:
    def __init__(self, objects: TrainingObjects, ranks: int, warn: Callable[[str], None]) -> None:
        self._objects = objects
        self._warn = warn
        self._reduction = Reduction(objects.ddp) if objects.ddp else None
        self._collective = ranks > 1 and (
            objects.sharded or not objects.ddp or _syncs(objects.model)
        )
        batch_norm = nn.modules.batchnorm._BatchNorm
        self._has_batch_norm = any(isinstance(m, batch_norm) for m in objects.model.modules())

    def run(
        self, loss_fn: LossFn, batch: Any, most: int | None, weight: Weight
    ) -> Tensor | OomInfo:
        """Leaves the batch's gradients in place and returns its loss, detached."""
        rows = count_rows(batch) if most else None
        pieces = [(batch, rows, 1.0)]
        if rows and most and rows > most and not self._collective:
            pieces = self.pieces(batch, rows, most, weight)
        whole = pieces[0][0] is batch
        reduction = self._reduction
        size = rows
        if reduction:
            reduction.begin()
        try:
            total = None
            with reduction.postponed() if reduction and not whole else contextlib.nullcontext():
                for piece, size, share in pieces:  # noqa: B007 (`size` is read on failure)
                    loss = self._backward(loss_fn(piece), share)
                    total = loss if total is None else total + loss
            if reduction and not whole:
                reduction.catch_up()
            assert total is not None
            return total
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            kind, text = OomInfo.kind_of(error), str(error)
            places = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
        free_memory()
        stranded = self._collective or bool(reduction and not reduction.rescue(places, whole))
        size = min(size, most) if size and most else count_rows(batch)
        return OomInfo(kind, text, size, "batch", obstacle_to_halving(size, stranded), stranded)

    def pieces(
        self, batch: Any, rows: int, most: int, weight: Weight
    ) -> list[tuple[Any, int | None, float]]:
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
        # A part with no weight, all padding say, has a mean of 0/0 and nothing to teach.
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


def _syncs(model: nn.Module) -> bool:
    return any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())


def free_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def obstacle_to_halving(rows: int | None, stranded: bool = False) -> str | None:
    if stranded:
        return (
            "The other ranks wait inside a collective that cannot be retried (sharded weights, "
            "SyncBatchNorm, find_unused_parameters, static_graph, or a DDP wrapper that was not "
            "given to wrap): restart with a smaller batch."
        )
    if rows is None:
        return (
            "This batch cannot be split: it has no tensors or lists that share a first dimension."
        )
    if rows == 1:
        return (
            "The micro-batch is already of size 1, a single row: use shorter inputs, a smaller "
            "model or activation checkpointing."
        )
    return None
