"""Helpers that walk an autograd graph and compute gradients without touching `.grad`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.autograd.graph import Node

from autopilot.diagnostics.preserve import stash_gradients


def graph_nodes(tensor: Tensor) -> Iterator[Node]:
    """Yields each node of the autograd graph that produced `tensor`."""
    seen: set[Node] = set()
    pending: list[Node | None] = [tensor.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(following for following, _ in node.next_functions)
            yield node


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
