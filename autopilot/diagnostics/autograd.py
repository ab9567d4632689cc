"""Computes the gradients of a loss without touching any `.grad`."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from autopilot.diagnostics.preserve import stash_gradients
from autopilot.torch_utils.graph import graph_nodes


def gradients(loss: Tensor, parameters: Sequence[Tensor]) -> list[Tensor | None]:
    """The gradient of `loss` for each parameter, leaving every `.grad` alone."""
    if not parameters or not loss.requires_grad:
        return [None] * len(parameters)
    nodes = list(graph_nodes(loss))
    if not any(node.name() == "CheckpointFunctionBackward" for node in nodes):
        return list(torch.autograd.grad(loss, parameters, allow_unused=True))
    # Reentrant checkpointing works only with backward().
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    with ExitStack() as undo:
        stash_gradients((*parameters, *leaves), undo)
        loss.backward()
        return [parameter.grad for parameter in parameters]
