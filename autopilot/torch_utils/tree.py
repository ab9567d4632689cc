"""Walking nested containers of tensors, such as batches, model outputs and state dicts.

A container is a mapping, a dataclass, a list or a tuple, named or not. Anything else is a leaf.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autopilot.torch_utils.subclasses import plain_tensors

KeyPath = tuple[Any, ...]

_SCALARS = frozenset({int, float, bool, str, type(None)})


def children(value: Any) -> Mapping[Any, Any] | None:
    """A container's parts by key, field name or index. It is None for a leaf."""
    if type(value) in _SCALARS:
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
    _collect([tree], found)
    return found


def _collect(items: Iterable[Any], found: list[Tensor]) -> None:
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif parts := item if type(item) is dict else children(item):
            _collect(parts.values(), found)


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
