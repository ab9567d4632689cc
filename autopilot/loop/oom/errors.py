"""Handling out-of-memory errors, and saying why nothing can help."""

import gc
import traceback
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autopilot._torch import private


@dataclass(frozen=True, slots=True)
class OomInfo:
    """A failed allocation as text only, since the exception would keep the step's tensors alive."""

    kind: type[Exception]
    text: str
    rows: int | None
    phase: str = "batch"
    obstacle: str | None = None  # why nothing can help
    stranded: bool = False  # the other ranks wait in a collective that this one cannot join
    row_size: int = 0  # the entries in one row of the batch
    thriftier: bool = False  # the batch cannot be split, but its calls can keep less

    @staticmethod
    def kind_of(error: BaseException) -> type[Exception]:
        """The type with which to raise `error` again, so that the user's handler catches it."""
        kinds = (torch.OutOfMemoryError, MemoryError)
        return next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)

    def facts(self) -> dict[str, Any]:
        """The facts of the `oom` observation."""
        facts = {"rows": self.rows, "phase": self.phase, "error": self.text[:300]}
        optional = ("obstacle", "stranded", "row_size", "thriftier")
        return facts | {name: value for name in optional if (value := getattr(self, name))}


def free_memory() -> None:
    """Gives back what a failed pass has left behind."""
    gc.collect()
    if torch.cuda.is_initialized():
        # Freeing needs a context, which must not be opened on a GPU that the job does not use.
        used = filter(torch.cuda.memory_reserved, range(torch.cuda.device_count()))
        with torch.accelerator.device_index(next(used, None)):
            torch.cuda.empty_cache()


def without_tensors(error: Exception) -> Exception:
    """Frees the failed pass's activations, which the frames of its traceback hold."""
    error.add_note("It was raised at:\n" + "".join(traceback.format_tb(error.__traceback__)))
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


# What to tell the user. None of it advises accumulation, which is wrong for some losses.
SHRINK = "Use shorter inputs, mixed precision, a smaller model or a larger device."
NOTHING_FITS = f"The model's call does not fit even with recomputation. {SHRINK}"
NOT_THE_MODEL = (
    "It does not fit although the model's call keeps next to nothing, so the loss or other code "
    f"takes the memory: compute that in chunks. {SHRINK}"
)
OUTSIDE_THE_MODEL = (
    "It ran out outside the model's call and its backward pass. If that was in the loss, "
    f"pilot.step or a trainer can try again. {SHRINK}"
)
NOT_REPEATABLE = (
    "The model's call cannot be made again, since it changes its arguments or is inside a "
    f"checkpoint of yours. {SHRINK}"
)
STRANDED = (
    "The other ranks wait inside a collective that cannot be retried (sharded weights, "
    "SyncBatchNorm, some settings of DDP, or a DDP wrapper that was not given to wrap): restart "
    "with activation checkpointing, mixed precision or shorter inputs."
)
NO_POLICY = "No policy halves the batch."
_IN_VALIDATION = "Memory ran out in validation, with the model in evaluation mode"
IN_VALIDATION = (
    "Memory ran out in validation, in a call whose rows cannot be run apart or do not fit even "
    "alone: use smaller batches or shorter inputs there."
)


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
