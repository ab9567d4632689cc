"""Copying tensors to host memory and back, and the one budget over the memory that takes."""

import contextlib
import copy
import ctypes
import math
import mmap
import os
import sys
import threading
import time
import weakref
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from autopilot._torch import private
from autopilot._torch.tensors import (
    SCALARS,
    children,
    copy_data,
    map_plain,
    plain_tensors,
    rebuild,
    same_form,
    tensors_in,
    zip_chunks,
)

_ALIGNMENT = 64
_SLACK = 1.25  # a spare buffer serves a copy that is this much smaller
_LINUX = sys.platform == "linux"
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC

# Where a tensor lies in a buffer: its offset in bytes, shape, strides and dtype.
Extent = tuple[int, tuple[int, ...], tuple[int, ...], torch.dtype]

# Every tensor of `tensor_at`, by id, so that a snapshot is never taken for a copy of the script's.
MAPPED_TENSORS: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def open_memory_file(name: str) -> int:
    """The descriptor of a new file that lives in memory only. Raises OSError off Linux."""
    # Not `os.memfd_create`, which conda's builds of Python lack.
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None) if _LINUX else None
    if create is None:
        raise OSError("this system has no memfd_create")
    descriptor: int = create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def tensor_at(memory: mmap.mmap, extent: Extent) -> Tensor:
    """A dense tensor inside `memory`, with a storage of its own that keeps the memory alive."""
    if torch.is_inference_mode_enabled():  # a later copy may be made outside a validation
        with torch.inference_mode(False):
            return tensor_at(memory, extent)
    offset, shape, strides, dtype = extent
    flat = torch.frombuffer(memory, dtype=dtype, count=math.prod(shape), offset=offset)
    MAPPED_TENSORS[id(flat)] = flat.set_(flat.untyped_storage(), 0, shape, strides)
    return flat


class HostBuffer:
    """One block of memory, which other processes of this user can map if it is `shareable`.

    It is mapped directly. torch's pinned allocator would round its size up to a power of two and
    never give it back, and private pages would be duplicated for each forked loader worker.
    """

    def __init__(self, size: int, shareable: bool = False) -> None:
        self.size = size
        self.path: str | None = None
        self.pinned = False
        descriptor = -1
        if shareable:  # unlike a file in /dev/shm, this is freed even after a SIGKILL
            descriptor = open_memory_file("autopilot-snapshot")
            weakref.finalize(self, os.close, descriptor)
            os.ftruncate(descriptor, size)
            self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
        self._memory = mmap.mmap(descriptor, size)
        self._bytes = tensor_at(self._memory, (0, (size,), (1,), torch.uint8))
        self.address = self._bytes.data_ptr()
        self._tensors: dict[int, tuple[Extent, Tensor]] = {}

    def tensor(self, extent: Extent) -> Tensor:
        known = self._tensors.get(extent[0])
        if known is None or known[0] != extent:
            known = self._tensors[extent[0]] = extent, tensor_at(self._memory, extent)
        return known[1]

    def touch(self) -> None:
        """Has the system provide every page now, and not in the course of the first copy."""
        self._bytes[:: mmap.PAGESIZE].zero_()

    def pin(self, device: torch.device) -> None:
        """Pins it for every CUDA device. If that is refused, copies are only slower."""
        with _selected(device):
            try:
                private.pin_memory(self.address, self.size)
            except RuntimeError:
                # CUDA reports the error once more at the next launch, which must not be the user's.
                with contextlib.suppress(RuntimeError):
                    torch.ones(1, device=device)
                return
        self.pinned = True
        arguments = device, self.address, self._memory, os.getpid()
        weakref.finalize(self, _unpin, *arguments).atexit = False


def _unpin(device: torch.device, address: int, _memory: mmap.mmap, pid: int) -> None:
    if os.getpid() == pid:  # a forked worker must not touch CUDA
        with contextlib.suppress(RuntimeError, AssertionError), _selected(device):
            private.unpin_memory(address)


def _selected(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Streams, waits and pinning open a context on the current GPU, which may be another job's."""
    return torch.accelerator.device_index(device.index)


class HostBudget:
    """Lends buffers, and keeps the total of those lent and those spare within `limit` bytes."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.shareable = False
        self.pinned_for: torch.device | None = None
        self.lent = 0
        self.allocation_seconds = 0.0  # spent on new buffers so far
        self._spares: list[HostBuffer] | None = []  # oldest first, and None once closed
        self._passed_over = weakref.WeakSet[HostBuffer]()  # idle since the latest allocation
        self._lock = threading.Lock()  # the checkpoint's thread gives its buffer back

    def pin_for(self, devices: list[torch.device]) -> None:
        """New buffers are pinned if one of `devices` is CUDA's."""
        cuda = (d for d in devices if hasattr(getattr(torch, d.type, None), "cudart"))
        self.pinned_for = next(cuda, None)

    def take(self, size: int) -> HostBuffer | None:
        """A buffer of at least `size` bytes, or None if there is no room for it."""
        size = max(size, 1)
        with self._lock:
            if self._spares is None:
                return None
            buffer = self._take_spare(self._spares, size)
            if buffer is None and self.lent + size <= self.limit:
                began = time.perf_counter()
                buffer = self._allocate(self._spares, size)
                self.allocation_seconds += time.perf_counter() - began
            if buffer is not None:
                self.lent += buffer.size
            return buffer

    def give_back(self, buffer: HostBuffer) -> None:
        """The next copy may overwrite the buffer's tensors."""
        with self._lock:
            self.lent -= buffer.size
            if self._spares is not None:
                self._spares.append(buffer)

    def close(self) -> None:
        with self._lock:
            self._spares = None

    def _take_spare(self, spares: list[HostBuffer], size: int) -> HostBuffer | None:
        fitting = [spare for spare in spares if size <= spare.size <= size * _SLACK]
        if best := min(fitting, key=lambda spare: spare.size, default=None):
            spares.remove(best)
            self._passed_over.discard(best)
        return best

    def _allocate(self, spares: list[HostBuffer], size: int) -> HostBuffer | None:
        """Spares of other sizes stay while there is room, since the sizes take turns.

        One that has lain idle from one allocation to the next has been outgrown.
        """
        spares[:] = [spare for spare in spares if spare not in self._passed_over]
        while self.lent + sum(spare.size for spare in spares) + size > self.limit:
            del spares[0]
        self._passed_over.update(spares)
        try:
            buffer = HostBuffer(size, self.shareable)
            if self.pinned_for is not None:
                buffer.pin(self.pinned_for)
        except (OSError, RuntimeError):  # the system has less than the budget
            spares.clear()
            return None
        buffer.touch()
        return buffer


def host_copy(tree: Any, buffer: HostBuffer | None = None) -> Any:
    """A deep copy in host memory: in `buffer`, which must have `bytes_needed`, if one is given.

    A DTensor becomes this rank's shard. Other subclasses, and memory formats, are kept.
    """
    return HostCopy(buffer).of(tree)


def bytes_needed(tree: Any) -> int:
    """The size of a buffer that holds a copy of `tree`."""
    return sum([_aligned(plain.nbytes) for plain in _dense_parts(tensors_in(tree))])


class HostCopy:
    """One copy to the host, of which a part can be begun early. It waits once for each device."""

    def __init__(self, buffer: HostBuffer | None) -> None:
        self.buffer = buffer
        self._used = 0
        self._targets: list[Tensor] = []
        self._sources: list[Tensor] = []
        # By the source's id: the source, its version when the copy began, and the target.
        self._begun: dict[int, tuple[Tensor, int, Tensor]] = {}
        self._streams: list[torch.Stream] = []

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
            targets = [self._allocate(source) for source in sources]
            with _selected(device):
                self._streams.append(stream := torch.Stream(device))
                stream.wait_stream(torch.accelerator.current_stream(device))
                with stream:
                    private.foreach_copy_(targets, sources, non_blocking=True)
            for source, target in zip(sources, targets, strict=True):
                self._begun[id(source)] = source, private.version(source), target

    def wait(self) -> None:
        """Waits for what `begin` has started."""
        while self._streams:
            self._streams.pop().synchronize()

    def has_room_for(self, tree: Any) -> bool:
        rest = (t for t in _dense_parts(tensors_in(tree)) if id(t) not in self._begun)
        needed = self._used + sum(_aligned(tensor.nbytes) for tensor in rest)
        return self.buffer is None or needed <= self.buffer.size

    @torch.no_grad()
    def of(self, tree: Any) -> Any:
        """The finished copy of `tree`."""
        self.wait()
        copied = self._mirror(tree)
        if self._targets:
            private.foreach_copy_(self._targets, self._sources, non_blocking=True)
            for device in {source.device for source in self._sources if not source.is_cpu}:
                with _selected(device):
                    torch.accelerator.synchronize(device)
        return copied

    def _mirror(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            return map_plain(self._target, item)
        if type(item) in SCALARS:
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
            if version == private.version(source):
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
        offset, self._used = self._used, self._used + _aligned(source.nbytes)
        return self.buffer.tensor((offset, shape, strides, source.dtype))


def placed_like(live: Any, saved: Any) -> Any:
    """A deep copy of `saved` whose tensors are on the devices, and sharded, as `live`'s are."""
    if isinstance(saved, Tensor):
        if private.is_dtensor(live) and same_form(live, saved):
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


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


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
