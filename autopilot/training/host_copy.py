"""Copying training state to host memory, and placing such a copy like the live state again."""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from autopilot.torch_utils import compat
from autopilot.torch_utils.chunks import zip_chunks
from autopilot.torch_utils.subclasses import copy_data, map_plain, plain_tensors, same_form
from autopilot.torch_utils.tree import children, rebuild, tensors_in
from autopilot.training.host_buffers import HostBuffer, aligned

_SCALARS = (int, float, bool, str, type(None))


def host_copy(tree: Any, buffer: HostBuffer | None = None) -> Any:
    """A deep copy in host memory: in `buffer`, which must have `bytes_needed`, if one is given.

    A DTensor becomes this rank's shard. Other subclasses, and memory formats, are kept.
    """
    return HostCopy(buffer).of(tree)


def bytes_needed(tree: Any) -> int:
    """The size of a buffer that holds a copy of `tree`."""
    return sum([aligned(plain.nbytes) for plain in _dense_parts(tensors_in(tree))])


class HostCopy:
    """One copy to the host, of which a part can be begun early. It waits once for each device."""

    def __init__(self, buffer: HostBuffer | None) -> None:
        self.buffer = buffer
        self._used = 0
        self._targets: list[Tensor] = []
        self._sources: list[Tensor] = []
        # By the source's id: the source, its version when the copy began, and the target.
        self._begun: dict[int, tuple[Tensor, int, Tensor]] = {}
        self._streams: list[Any] = []

    @torch.no_grad()
    def begin(self, tensors: list[Tensor]) -> None:
        """Starts to copy `tensors` on a stream of their own, and does not wait for them."""
        if self.buffer is None or not self.buffer.pinned:
            return
        by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
        for source in _dense_parts(tensors):
            if not source.is_cpu and source.stride() == _dense_strides(source):
                by_device[source.device].append(source)
        for device, sources in by_device.items():
            backend: Any = torch.get_device_module(device)
            self._streams.append(stream := backend.Stream(device))
            stream.wait_stream(backend.current_stream(device))
            targets = [self._allocate(source) for source in sources]
            with backend.stream(stream):
                compat.foreach_copy_(targets, sources, non_blocking=True)
            for source, target in zip(sources, targets, strict=True):
                self._begun[id(source)] = source, compat.version(source), target

    def wait(self) -> None:
        """Waits for what `begin` has started."""
        while self._streams:
            self._streams.pop().synchronize()

    def has_room_for(self, tree: Any) -> bool:
        rest = (t for t in _dense_parts(tensors_in(tree)) if id(t) not in self._begun)
        needed = self._used + sum(aligned(tensor.nbytes) for tensor in rest)
        return self.buffer is None or needed <= self.buffer.size

    @torch.no_grad()
    def of(self, tree: Any) -> Any:
        """The finished copy of `tree`."""
        self.wait()
        copied = self._mirror(tree)
        if self._targets:
            compat.foreach_copy_(self._targets, self._sources, non_blocking=True)
            for device in {source.device for source in self._sources if not source.is_cpu}:
                torch.accelerator.synchronize(device)
        return copied

    def _mirror(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            return map_plain(self._target, item)
        if type(item) in _SCALARS:
            return item
        if type(item) is dict:  # an optimizer has one for each parameter
            return {key: self._mirror(part) for key, part in item.items()}
        if (parts := _parts(item)) is None:
            return copy.deepcopy(item)
        return rebuild(item, {key: self._mirror(part) for key, part in parts.items()})

    def _target(self, source: Tensor) -> Tensor:
        if not _is_dense(source):
            return source.detach().to("cpu", copy=True)
        if begun := self._begun.get(id(source)):
            _, version, target = begun
            if version == compat.version(source):
                return target
        else:
            target = self._allocate(source)
        if target.stride() == source.stride():
            self._targets.append(target)
            self._sources.append(source)
        else:  # the device would first make a contiguous copy of the whole
            for part, into in zip_chunks(source, target):
                into.copy_(part)
        return target

    def _allocate(self, source: Tensor) -> Tensor:
        shape, strides = source.shape, _dense_strides(source)
        if self.buffer is None:
            return torch.empty_strided(shape, strides, dtype=source.dtype, device="cpu")
        offset, self._used = self._used, self._used + aligned(source.nbytes)
        return self.buffer.tensor((offset, shape, strides, source.dtype))


def _is_dense(plain: Tensor) -> bool:
    return plain.layout == torch.strided and not plain.is_quantized and plain.numel() > 0


def _dense_parts(tensors: list[Tensor]) -> list[Tensor]:
    return [plain for tensor in tensors for plain in plain_tensors(tensor) if _is_dense(plain)]


def _dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The strides of a copy in the same memory format that has neither gaps nor overlaps."""
    if tensor.is_contiguous():
        return tensor.stride()
    like = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
    return torch.empty_like(like).stride()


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
