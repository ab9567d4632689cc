"""Computes the gradients of a loss without touching any `.grad`."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autopilot._torch.graph import graph_nodes
from autopilot.diagnostics.sandbox import stash_gradients
from autopilot.diagnostics.tensor_stats import TensorStats, chunk_stats, read_stats


def gradients(loss: Tensor, parameters: Sequence[Tensor]) -> list[Tensor | None]:
    """The gradient of `loss` for each parameter, leaving every `.grad` alone."""
    if not parameters or not loss.requires_grad:
        return [None] * len(parameters)
    nodes = list(graph_nodes(loss))
    if not any(map(_is_reentrant_checkpoint, nodes)):
        return list(torch.autograd.grad(loss, parameters, allow_unused=True))
    # Reentrant checkpointing works only with backward().
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    with ExitStack() as undo:
        stash_gradients((*parameters, *leaves), undo)
        loss.backward()
        return [parameter.grad for parameter in parameters]


def gradient_stats(
    loss: Tensor, parameters: Mapping[str, Tensor], divisor: float
) -> dict[str, TensorStats]:
    """The statistics of each parameter's gradient, over `divisor`.

    Each gradient is measured and freed as it arrives: the device may have no room for a second set.
    """
    rows: dict[str, list[Tensor]] = {}

    def measure_and_free(name: str, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or gradient.layout != torch.strided:
            return None
        rows[name] = chunk_stats(gradient)
        return gradient.new_zeros(()).expand_as(gradient)

    with ExitStack() as hooks:
        # Under reentrant checkpointing a gradient arrives in parts, which must add up first.
        if loss.requires_grad and not any(map(_is_reentrant_checkpoint, graph_nodes(loss))):
            for name, parameter in parameters.items():
                hooks.enter_context(parameter.register_hook(partial(measure_and_free, name)))
        found = zip(parameters, gradients(loss, list(parameters.values())), strict=True)
    ordered = {name: rows.get(name) or chunk_stats(g) for name, g in found if g is not None}
    return read_stats(ordered, divisor)


def _is_reentrant_checkpoint(node: Any) -> bool:
    return bool(node.name() == "CheckpointFunctionBackward")
