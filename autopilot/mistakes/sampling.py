"""Picks a few of a model's tensors to stand for all of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

from autopilot.mistakes.lazy import private, torch

if TYPE_CHECKING:
    from autopilot.state.objects import TrainingObjects

T = TypeVar("T")

MAX_TENSORS = 8
_MAX_ROWS, _MAX_COLUMNS = 64, 4096


def spread(items: Sequence[T], count: int = MAX_TENSORS) -> list[T]:
    """At most `count` items, evenly spaced."""
    return list(items[:: -(-len(items) // count) or 1])


def table_of(tensor: torch.Tensor) -> torch.Tensor:
    """A float32 copy of a batch's first rows, each thinned to a few thousand values."""
    rows = private.local(tensor).detach()[:_MAX_ROWS]
    rows = rows.reshape(len(rows), -1)
    # An odd stride does not keep to one channel of an interleaved image.
    return rows[:, :: rows.shape[1] // _MAX_COLUMNS | 1].to(torch.float32, copy=True)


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
