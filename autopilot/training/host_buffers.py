"""The blocks of host memory that hold our copies of the state, and the one budget over them."""

import contextlib
import ctypes
import math
import mmap
import os
import sys
import threading
import weakref
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 64
_SLACK = 1.25  # a spare buffer serves a copy that is this much smaller
_LINUX = sys.platform == "linux"
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device of the process

# Where a tensor lies in a buffer: its offset in bytes, shape, strides and dtype.
Extent = tuple[int, tuple[int, ...], tuple[int, ...], torch.dtype]

# Every tensor of `tensor_at`, by id, so that a snapshot is never taken for a copy of the script's.
MAPPED_TENSORS: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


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
    """One block of memory, pinned if copies come from a CUDA device.

    It is mapped directly. torch's pinned allocator would round each tensor up to a power of two
    and never give it back, and private pages would be duplicated for each forked loader worker.
    Other processes of this user can map a `shareable` one through `path`.
    """

    def __init__(self, size: int, device: torch.device, shareable: bool) -> None:
        self.size = size
        self.path: str | None = None
        descriptor = -1
        if shareable:  # unlike a file in /dev/shm, this is freed even after a SIGKILL
            descriptor = open_memory_file("autopilot-snapshot")
            weakref.finalize(self, os.close, descriptor)
            os.ftruncate(descriptor, size)
            self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
        self._memory = mmap.mmap(descriptor, size)
        self.address = tensor_at(self._memory, (0, (1,), (1,), torch.uint8)).data_ptr()
        self._tensors: dict[int, tuple[Extent, Tensor]] = {}
        self.pinned = self._pin(device)

    def tensor(self, extent: Extent) -> Tensor:
        known = self._tensors.get(extent[0])
        if known is None or known[0] != extent:
            known = self._tensors[extent[0]] = extent, tensor_at(self._memory, extent)
        return known[1]

    def _pin(self, device: torch.device) -> bool:
        backend: Any = getattr(torch, device.type, None)
        if not hasattr(backend, "cudart"):
            return False
        with backend.device(device):
            failed = int(backend.cudart().cudaHostRegister(self.address, self.size, _PORTABLE))
        if failed:
            # CUDA reports the error once more at the next launch, which must not be the user's.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=device)
            return False
        arguments = backend, device, self.address, self._memory, os.getpid()
        weakref.finalize(self, _unpin, *arguments).atexit = False
        return True


def _unpin(backend: Any, device: torch.device, address: int, _memory: mmap.mmap, pid: int) -> None:
    if os.getpid() == pid:  # a forked worker must not touch CUDA
        with contextlib.suppress(RuntimeError), backend.device(device):
            backend.cudart().cudaHostUnregister(address)


class HostBudget:
    """Lends buffers, and keeps the total of those lent and those spare within `limit` bytes."""

    def __init__(self, limit: float, device: torch.device) -> None:
        self.limit = limit
        self.shareable = False
        self.lent = 0
        self._device = device
        self._spares: list[HostBuffer] | None = []  # None once closed
        self._lock = threading.Lock()  # the checkpoint's thread gives its buffer back

    def take(self, size: int) -> HostBuffer | None:
        """A buffer of at least `size` bytes, or None if there is no room for it."""
        size = max(size, 1)
        with self._lock:
            if self._spares is None:
                return None
            buffer = self._take_spare(self._spares, size)
            if buffer is None:
                if self.lent + size > self.limit:
                    return None
                self._spares.clear()  # so that spares never raise the peak
                try:
                    buffer = HostBuffer(size, self._device, self.shareable)
                except (OSError, RuntimeError):  # the system has less than the budget
                    return None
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

    @staticmethod
    def _take_spare(spares: list[HostBuffer], size: int) -> HostBuffer | None:
        fitting = [spare for spare in spares if size <= spare.size <= size * _SLACK]
        if best := min(fitting, key=lambda spare: spare.size, default=None):
            spares.remove(best)
        return best
