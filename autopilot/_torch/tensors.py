"""Reaching the tensors in containers and subclasses, and working on large ones in chunks.

A DTensor holds a shard, and a quantized tensor holds codes and scales. Few operators work on such
a tensor, and copying it through its apparent values would round them again. So it is checked,
copied and restored through the plain tensors inside it.

A container is a mapping, a dataclass, a list or a tuple, named or not. Anything else is a leaf.
"""

import contextlib
import copy
import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autopilot._torch.private import (
    PLAIN_TYPES,
    flatten,
    foreach_norm,
    inner_tensors,
    local,
    with_inner_tensors,
)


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


@contextlib.contextmanager
def without_gradients(parameters: Iterable[Tensor]) -> Iterator[None]:
    """A context in which these parameters begin with no `.grad`. Theirs come back after it."""
    hidden = [(parameter, parameter.grad) for parameter in parameters]
    try:
        for parameter, _ in hidden:
            parameter.grad = None
        yield
    finally:
        for parameter, gradient in hidden:
            parameter.grad = gradient


KeyPath = tuple[Any, ...]

SCALARS = frozenset({int, float, bool, str, type(None)})


def children(value: Any) -> Mapping[Any, Any] | None:
    """A container's parts by key, field name or index. It is None for a leaf."""
    if type(value) in SCALARS:
        return None
    if isinstance(value, (dict, Mapping)):
        return value
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def rebuild(container: Any, parts: Mapping[Any, Any]) -> Any:
    """A new container of the same kind that holds `parts`, which has the keys of `children`."""
    if type(container) is dict:
        return {**container, **parts}
    if isinstance(container, Mapping):
        if not isinstance(container, MutableMapping):
            return dict(parts)
        mapping = copy.copy(container)  # keeps a BatchEncoding's type and a state dict's metadata
        for key, part in parts.items():
            mapping[key] = part
        return mapping
    if isinstance(container, list | tuple):
        kind = type(container)
        return kind(*parts.values()) if is_named_tuple(container) else kind([*parts.values()])
    record = copy.copy(container)
    for name, part in parts.items():
        object.__setattr__(record, name, part)  # it may be frozen
    return record


def is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def map_tensors(change: Callable[[Tensor], Any], tree: Any) -> Any:
    """A copy of the containers, with `change(tensor)` in place of each tensor."""
    if isinstance(tree, Tensor):
        return change(tree)
    if (parts := children(tree)) is None:
        return tree
    return rebuild(tree, {key: map_tensors(change, part) for key, part in parts.items()})


def tensors_in(tree: Any) -> list[Tensor]:
    """Every tensor in `tree`, in order."""
    found: list[Tensor] = []
    for item in tree if type(tree) is list else [tree]:
        if isinstance(item, Tensor):
            found.append(item)
        elif parts := item if type(item) is dict else children(item):
            found += tensors_in([*parts.values()])
    return found


def tensors_with_paths(tree: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Tensor]]:
    """Every tensor in `tree`, with the keys that lead to it."""
    if isinstance(tree, Tensor):
        yield path, tree
    elif parts := children(tree):
        for key, part in parts.items():
            yield from tensors_with_paths(part, (*path, key))


def named_tensors(tree: Any, name: str = "batch") -> Iterator[tuple[str, Tensor]]:
    """Every tensor or numeric array, with the expression that reaches it: `batch['x'][0]`."""
    if isinstance(tree, Tensor):
        yield name, tree
    elif isinstance(tree, np.ndarray) and tree.dtype.kind in "biufc":
        with contextlib.suppress(TypeError):  # torch has no long double
            yield name, torch.from_numpy(tree.astype(tree.dtype.newbyteorder("=")))
    elif parts := children(tree):
        by_field = not isinstance(tree, Mapping)
        for key, part in parts.items():
            suffix = f".{key}" if by_field and isinstance(key, str) else f"[{key!r}]"
            yield from named_tensors(part, name + suffix)


def size_of(tensors: Iterable[Tensor]) -> int:
    """The bytes that this rank holds of these tensors."""
    return sum(t.numel() * t.element_size() for tensor in tensors for t in plain_tensors(tensor))


CHUNK_ELEMENTS = 1 << 21  # 8 MB of float32


def chunks(tensor: Tensor) -> list[Tensor]:
    """Views that cover a strided tensor, of at most `CHUNK_ELEMENTS` each. None is empty."""
    if 0 < tensor.numel() <= CHUNK_ELEMENTS:
        return [tensor]
    return [chunk for (chunk,) in zip_chunks(tensor)]


def most_in_a_chunk(chunk: Tensor) -> int:
    """How many tensors of this one's size can be stacked into one chunk."""
    return CHUNK_ELEMENTS // chunk.numel()


def zip_chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The matching chunks of tensors of one shape, cut along the first one's memory order."""
    first = tensors[0]
    if first.numel() <= CHUNK_ELEMENTS:
        if first.numel():
            yield tensors
        return
    dim = max((d for d in range(first.ndim) if first.size(d) > 1), key=first.stride)
    rows = max(CHUNK_ELEMENTS // (first.numel() // first.size(dim)), 1)
    for parts in zip(*(tensor.detach().split(rows, dim) for tensor in tensors), strict=True):
        yield from zip_chunks(*parts)


def read_all(small: Sequence[Tensor]) -> list[Any]:
    """`tolist` of each of many small tensors, with one wait for each device, dtype and shape."""
    groups: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for index, tensor in enumerate(small):
        groups[tensor.device, tensor.dtype, tensor.shape].append(index)
    found: dict[int, Any] = {}
    for indices in groups.values():
        found.update(zip(indices, torch.stack([small[i] for i in indices]).tolist(), strict=True))
    return [found[index] for index in range(len(small))]


@torch.no_grad()
def extremes(tensor: Tensor) -> Tensor:
    """The least and the greatest value, on the device. Both are NaN if any value is."""
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    ends = torch.stack([end for chunk in chunks(real) for end in chunk.aminmax()])
    return ends if len(ends) == 2 else torch.stack(ends.aminmax())


_TINY = 1024  # elements; on a CPU, a call for a smaller tensor costs more than a copy of it
_JOINED = 1024  # tensors in one copy, which is then smaller than a chunk


def are_tiny(tensors: Sequence[Tensor]) -> bool:
    """Whether these tensors of one device and dtype are quicker measured by `joined_norms`."""
    on_cpu = tensors[0].is_cpu and tensors[0].element_size() >= 4  # 16 bits would round the sum
    sizes = list(map(Tensor.numel, tensors)) if on_cpu else [CHUNK_ELEMENTS]
    return sum(sizes) <= _TINY * len(sizes) and max(sizes) <= CHUNK_ELEMENTS


def joined_norms(tensors: list[Tensor]) -> list[Tensor]:
    """A few norms whose squares add up to the square of the whole."""
    starts = range(0, len(tensors), _JOINED)
    return [torch.linalg.vector_norm(flatten(tensors[at : at + _JOINED])) for at in starts]


def total_norm(tensors: list[Tensor], copies: list[int] | None = None) -> Tensor:
    """The norm over any mix of devices and dtypes. Each square is divided by its `copies`."""
    groups: dict[tuple[torch.device, torch.dtype, int], list[Tensor]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        groups[tensor.device, tensor.dtype, copies[index] if copies else 1].append(tensor)
    norms = []
    for (_, dtype, count), group in groups.items():
        wide = torch.float32 if dtype == torch.float16 else None  # its norm overflows easily
        parts = joined_norms(group) if are_tiny(group) else foreach_norm(group, 2, dtype=wide)
        each = torch.stack(parts)
        if each.device != tensors[0].device:  # which may have no float64
            each = each.float().to(tensors[0].device)
        norms.append(each if count == 1 else each / math.sqrt(count))
    norm: Tensor = torch.linalg.vector_norm(torch.cat(norms))
    return norm


@torch.no_grad()
def fine_norm(tensors: Iterable[Tensor]) -> float:
    """The norm in float32 or better. In bfloat16, a change of 0.3% would be rounded away."""
    parts = (chunk for tensor in tensors for chunk in chunks(tensor))
    norms = [
        torch.linalg.vector_norm(part, dtype=torch.promote_types(part.dtype, torch.float32))
        for part in parts
    ]
    return math.sqrt(sum(norm * norm for norm in read_all(norms)))
