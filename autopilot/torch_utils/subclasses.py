"""Reaching the plain tensors behind a tensor subclass.

A DTensor holds a shard, and a quantized tensor holds codes and scales. Few operators work on such
a tensor, and copying it through its apparent values would round them again. So it is checked,
copied and restored through the plain tensors inside it.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from autopilot.torch_utils.compat import PLAIN_TYPES, inner_tensors, local, with_inner_tensors


def plain_tensors(tensor: Tensor) -> list[Tensor]:
    """The tensors that hold this rank's data of `tensor`. One on the meta device has none."""
    if type(tensor) in PLAIN_TYPES or (inner := inner_tensors(tensor := local(tensor))) is None:
        return [] if tensor.is_meta else [tensor]
    return [plain for part in inner.values() for plain in plain_tensors(part)]


def is_wrapper_subclass(tensor: Tensor) -> bool:
    """Whether this rank's data of `tensor` is in a subclass around other tensors."""
    return inner_tensors(local(tensor)) is not None


def map_plain(change: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """This rank's part of `tensor`, rebuilt with `change` applied to each of `plain_tensors`."""
    if type(tensor) in PLAIN_TYPES or (inner := inner_tensors(tensor := local(tensor))) is None:
        return tensor.detach() if tensor.is_meta else change(tensor)
    return with_inner_tensors(tensor, {key: map_plain(change, part) for key, part in inner.items()})


def same_form(one: Tensor, other: Tensor) -> bool:
    """Whether `copy_data` can copy between the two: they consist of tensors of the same shapes."""
    ones, others = plain_tensors(one), plain_tensors(other)
    return len(ones) == len(others) and all(
        a.shape == b.shape and a.layout == b.layout for a, b in zip(ones, others, strict=True)
    )


@torch.no_grad()
def copy_data(target: Tensor, source: Tensor) -> None:
    """Copies in place and bit for bit, whatever the two tensors' devices."""
    for mine, theirs in zip(plain_tensors(target), plain_tensors(source), strict=True):
        mine.copy_(theirs)
