"""Counts the memory that tensors take on the CPU, and can fail as a device's allocator does."""

import math
import weakref
from typing import Any

import torch

from autopilot._torch import private
from autopilot._torch.tensors import tensors_in
from benchmarks.out_of_memory.jobs import Job, train


class Allocations(private.DispatchMode):
    """A dispatch mode that follows what operators allocate, in backward passes too."""

    def __init__(self, capacity: float = math.inf) -> None:
        super().__init__()
        self.capacity, self.allocated, self.peak = capacity, 0, 0
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tensors_in(result) if private.returns_new_tensors(func) else ():
            if (storage := tensor.untyped_storage()) not in self._counted:
                if self.allocated + (size := storage.nbytes()) > self.capacity:
                    raise torch.OutOfMemoryError(f"out of memory. Tried to allocate {size} B")
                self._counted.add(storage)
                self.allocated += size
                self.peak = max(self.peak, self.allocated)
                weakref.finalize(storage, self._free, size)
        return result

    def _free(self, size: int) -> None:
        self.allocated -= size


def activation_bytes(job: Job, optimizer: torch.optim.Optimizer, allocator: Any) -> int:
    """By how much a first step's peak exceeds what is left after it, such as the gradients."""
    train(job, optimizer, 1)
    return int(allocator.peak - allocator.allocated)
