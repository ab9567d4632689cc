"""Copying training state to host memory, and placing such a copy like the live state again."""

import copy
from typing import Any

import torch
from torch import Tensor

from autopilot.torch_utils import compat
from autopilot.torch_utils.subclasses import copy_data, map_plain, plain_tensors, same_form
from autopilot.torch_utils.tree import children, rebuild

_SCALARS = (int, float, bool, str, type(None))


def host_copy(tree: Any, reuse: Any = None) -> Any:
    """A deep copy in host memory, written into the tensors of `reuse` wherever they fit.

    A DTensor becomes this rank's shard. Other subclasses, and memory formats, are kept.
    """
    copier = _Copier()
    with torch.no_grad():
        copied = copier.mirror(tree, reuse)
        copier.run()
    return copied


class _Copier:
    """Allocates the host's side of a copy, and then fills all of it with one wait per device."""

    def __init__(self) -> None:
        self._targets: list[Tensor] = []
        self._sources: list[Tensor] = []

    def mirror(self, item: Any, old: Any) -> Any:
        if isinstance(item, Tensor):
            spares = iter(plain_tensors(old) if isinstance(old, Tensor) else ())
            return map_plain(lambda source: self._target(source, next(spares, None)), item)
        if type(item) in _SCALARS:
            return item
        if (parts := _parts(item)) is None:
            return copy.deepcopy(item)
        olds = _parts(old) or {}
        return rebuild(item, {key: self.mirror(part, olds.get(key)) for key, part in parts.items()})

    def run(self) -> None:
        if self._targets:
            compat.foreach_copy_(self._targets, self._sources, non_blocking=True)
            for device in {source.device for source in self._sources if not source.is_cpu}:
                torch.accelerator.synchronize(device)

    def _target(self, source: Tensor, spare: Tensor | None) -> Tensor:
        if source.layout != torch.strided or source.is_quantized:
            return source.detach().to("cpu", copy=True)
        if spare is None or spare.layout != torch.strided or _format(spare) != _format(source):
            spare = torch.empty_like(source.detach(), device="cpu")
        self._targets.append(spare)
        self._sources.append(source)
        return spare


def placed_like(live: Any, saved: Any) -> Any:
    """A deep copy of `saved` whose tensors are on the devices, and sharded, as `live`'s are."""
    if isinstance(saved, Tensor):
        if compat.is_dtensor(live) and same_form(live, saved):
            target = torch.empty_like(live)
            copy_data(target, saved)
            return target
        return moved_to((live if isinstance(live, Tensor) else saved).device, saved)
    if (parts := _parts(saved)) is None:
        return copy.deepcopy(saved)
    lives = _parts(live) or {}
    return rebuild(saved, {key: placed_like(lives.get(key), part) for key, part in parts.items()})


def restored_into(live: Any, saved: Any) -> Any:
    """Like `placed_like`, but a tensor is written into `live` where it fits. Returns the result."""
    if isinstance(saved, Tensor) and isinstance(live, Tensor) and same_form(live, saved):
        copy_data(live, saved)
        return live
    return placed_like(live, saved)


def moved_to(device: torch.device, tensor: Tensor) -> Tensor:
    """A copy of `tensor` on `device`, of the same subclass."""
    return map_plain(lambda plain: plain.detach().to(device, copy=True), tensor)


def _parts(item: Any) -> Any:
    # Other containers are copied whole, since a shallow copy of one may share its contents.
    return children(item) if isinstance(item, dict | list | tuple) else None


def _format(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.stride()
