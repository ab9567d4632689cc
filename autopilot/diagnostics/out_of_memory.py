"""Explains an out-of-memory error that struck in validation."""

import traceback

from torch import Tensor

from autopilot.torch_utils import compat

_IN_VALIDATION = "Memory ran out in validation, with the model in evaluation mode"


def validation_advice(error: BaseException) -> str:
    """Says whether the pass that failed was building a graph, as far as its frames show."""
    in_model = False
    for frame, _ in traceback.walk_tb(error.__traceback__):
        in_model = in_model or frame.f_code.co_name == compat.MODULE_CALL_FRAME
        values = frame.f_locals.values() if in_model else ()
        if any(isinstance(value, Tensor) and value.grad_fn is not None for value in values):
            return (
                f"{_IN_VALIDATION} but gradients on, which keeps every activation: run the "
                "validation under torch.no_grad()."
            )
    return (
        f"{_IN_VALIDATION}: make sure that it runs under torch.no_grad(), or use smaller batches."
    )
