"""Recognising out-of-memory errors, and saying when a smaller micro-batch cannot help."""

import gc
import traceback
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autopilot._torch import private

# The backends raise a plain RuntimeError with one of these in its message.
_MESSAGES = (
    "DefaultCPUAllocator: can't allocate memory",
    "DefaultCPUAllocator: not enough memory",
    "std::bad_alloc",
    "CUDA out of memory",
    "CUDA error: out of memory",
    "CUDA driver error: out of memory",
    "CUDA_ERROR_OUT_OF_MEMORY",
    "Triton Error [CUDA]: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "CUFFT_ALLOC_FAILED",
    "CUSOLVER_STATUS_ALLOC_FAILED",
    "CUSPARSE_STATUS_ALLOC_FAILED",
    "HIP out of memory",
    "HIP error: out of memory",
    "hipErrorOutOfMemory",
    "HIPBLAS_STATUS_ALLOC_FAILED",
    "miopenStatusAllocFailed",
    "MPS backend out of memory",
    "XPU out of memory",
    "UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` is a failed allocation, on any backend."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if not isinstance(error, RuntimeError):
        return False
    text = str(error)
    # Triton puts the code and the name of a HIP error between these two.
    from_triton = "Triton Error [HIP]" in text and "out of memory" in text
    return from_triton or any(message in text for message in _MESSAGES)


@dataclass(frozen=True, slots=True)
class OomInfo:
    """A failed allocation as text only, since the exception would keep the step's tensors alive."""

    kind: type[Exception]
    text: str
    rows: int | None
    phase: str = "batch"
    obstacle: str | None = None  # why a smaller micro-batch cannot help
    stranded: bool = False  # the other ranks wait in a collective that this one cannot join

    @staticmethod
    def kind_of(error: BaseException) -> type[Exception]:
        """The type with which to raise `error` again, so that the user's handler catches it."""
        kinds = (torch.OutOfMemoryError, MemoryError)
        return next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)

    def facts(self) -> dict[str, Any]:
        """The facts of the `oom` observation."""
        facts = {"rows": self.rows, "phase": self.phase, "error": self.text[:300]}
        special = {"obstacle": self.obstacle, "stranded": self.stranded}
        return facts | {name: value for name, value in special.items() if value}


def free_memory() -> None:
    """Gives back what a failed pass has left behind."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def obstacle_to_halving(rows: int | None, stranded: bool = False) -> str | None:
    """Why a micro-batch of `rows` cannot be retried in halves, in words. None where it can."""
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


_IN_VALIDATION = "Memory ran out in validation, with the model in evaluation mode"


def validation_advice(error: BaseException) -> str:
    """Says whether the pass that failed was building a graph, as far as its frames show."""
    in_model = False
    for frame, _ in traceback.walk_tb(error.__traceback__):
        in_model = in_model or frame.f_code.co_name == private.MODULE_CALL_FRAME
        values = frame.f_locals.values() if in_model else ()
        if any(isinstance(value, Tensor) and value.grad_fn is not None for value in values):
            return (
                f"{_IN_VALIDATION} but gradients on, which keeps every activation: run the "
                "validation under torch.no_grad()."
            )
    return (
        f"{_IN_VALIDATION}: make sure that it runs under torch.no_grad(), or use smaller batches."
    )
