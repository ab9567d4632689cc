"""Picks a few of a model's tensors to stand for all of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

from autopilot.mistakes.lazy import private, torch

if TYPE_CHECKING:
    from autopilot.state.objects import TrainingObjects

T = TypeVar("T")

MAX_TENSORS = 8


def spread(items: Sequence[T], count: int = MAX_TENSORS) -> list[T]:
    """At most `count` items, evenly spaced."""
    return list(items[:: -(-len(items) // count) or 1])


def is_dense(tensor: torch.Tensor | None) -> bool:
    """Whether this rank holds ordinary floating-point values of the tensor."""
    if tensor is None:
        return False
    part = private.local(tensor)
    plain = type(part) in (torch.Tensor, torch.nn.Parameter) and part.layout == torch.strided
    return plain and part.is_floating_point() and part.numel() > 0 and not part.is_meta


def optimized_parameters(objects: TrainingObjects) -> dict[str, torch.Tensor]:
    """The parameters that the optimizer holds and that need a gradient, by name."""
    held = {id(parameter) for parameter in objects.optimized()}
    return {
        n: p for n, p in objects.named_parameters().items() if id(p) in held and p.requires_grad
    }


def norms(tensors: Iterable[torch.Tensor | None]) -> torch.Tensor:
    """The norm of each of these dense tensors, left on the device. There must be one at least."""
    parts = [private.local(tensor).detach() for tensor in tensors if tensor is not None]
    return torch.stack([norm.to(parts[0].device).float() for norm in private.foreach_norm(parts)])
