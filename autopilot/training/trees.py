"""Nested dicts and lists of tensors: walking them, and copying them to the host."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from autopilot.training.objects import local

_ATOMS = (int, float, bool, str, type(None))


def leaves(tree: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    if isinstance(tree, Tensor):
        yield path, tree
    elif isinstance(tree, dict | list | tuple):
        for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(item, (*path, key))


def tensors_in(tree: Any, found: list[Tensor] | None = None) -> list[Tensor]:
    found = [] if found is None else found
    for item in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, dict | list | tuple):
            tensors_in(item, found)
    return found


def host_copy(tree: Any, reuse: Any = None) -> Any:
    """A deep copy in host memory, written into the tensors of `reuse` wherever they fit."""
    targets: list[Tensor] = []
    sources: list[Tensor] = []
    with torch.no_grad():
        copied = _mirror(tree, reuse, targets, sources)
        if targets:
            # Queued all at once, then awaited once for each device.
            torch._foreach_copy_(targets, sources, non_blocking=True)
            for device in {source.device for source in sources if not source.is_cpu}:
                torch.accelerator.synchronize(device)
    return copied


def _mirror(item: Any, old: Any, targets: list[Tensor], sources: list[Tensor]) -> Any:
    if isinstance(item, Tensor):
        item = local(item)
        if item.layout != torch.strided or item.is_quantized:
            return item.detach().to("cpu", copy=True)
        fits = type(old) is Tensor and old.shape == item.shape and old.dtype == item.dtype
        if not fits or old.layout != torch.strided:
            old = torch.empty(item.shape, dtype=item.dtype, device="cpu")
        targets.append(old)
        sources.append(item)
        return old
    if type(item) in _ATOMS:
        return item
    if isinstance(item, dict):
        before = old if isinstance(old, dict) else {}
        mirrored = copy.copy(item)  # keeps the kind of dict, and a state dict's `_metadata`
        for key, value in item.items():
            mirrored[key] = _mirror(value, before.get(key), targets, sources)
        return mirrored
    if type(item) in (list, tuple):
        same = type(old) is type(item) and len(old) == len(item)
        olds = old if same else [None] * len(item)
        return type(item)(_mirror(a, b, targets, sources) for a, b in zip(item, olds, strict=True))
    return copy.deepcopy(item)
