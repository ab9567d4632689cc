"""Computes the gradients of an extra pass, and leaves every `.grad` alone."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from autopilot._torch.graph import graph_nodes, leaves
from autopilot._torch.tensors import without_gradients

T = TypeVar("T")


def gradients_of(loss: Tensor, parameters: Sequence[Tensor]) -> list[Tensor | None]:
    """The gradient of `loss` for each parameter."""
    if not parameters or not loss.requires_grad:
        return [None] * len(parameters)
    if not _has_reentrant_checkpoint(loss):
        return list(torch.autograd.grad(loss, parameters, allow_unused=True))
    with without_gradients([*parameters, *leaves(loss)]):
        loss.backward()  # such a checkpoint works in no other way
        return [parameter.grad for parameter in parameters]


def summarize_gradients(
    loss: Tensor, parameters: Sequence[Tensor], summarize: Callable[[Tensor], T]
) -> dict[int, T]:
    """A summary of each gradient, by its parameter's place.

    Each is freed as it arrives, since the device may have no room for a second set.
    """
    early: dict[int, T] = {}

    def summarize_and_free(place: int, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or gradient.layout != torch.strided:
            return None
        early[place] = summarize(gradient)
        return gradient.new_zeros(()).expand_as(gradient)

    with ExitStack() as hooks:
        # Under reentrant checkpointing a gradient arrives in parts, which must add up first.
        if not _has_reentrant_checkpoint(loss):
            for place, parameter in enumerate(parameters):
                hooks.enter_context(parameter.register_hook(partial(summarize_and_free, place)))
        found = enumerate(gradients_of(loss, parameters))
    return {i: early[i] if i in early else summarize(g) for i, g in found if g is not None}


def _has_reentrant_checkpoint(loss: Tensor) -> bool:
    return any(node.name() == "CheckpointFunctionBackward" for node in graph_nodes(loss))
