"""Measuring how much host and device memory the run uses, and how much is left."""

import contextlib
import multiprocessing.process
import time
from typing import Any

import psutil
import torch

from autopilot.distributed.step_metrics import StepMetrics
from autopilot.state.memory_limits import host_free

_FREE_SECONDS = 2.0  # what is free takes longer to find out, and changes slowly
_SHARED_TIME_SHARE = 0.002  # finding shared pages walks a worker's page table


def workers() -> list[psutil.Process]:
    """Loader workers, and any other children that `multiprocessing` started."""
    # `active_children` would also reap them, behind the back of the loader that waits for them.
    children: set[Any] = set(vars(multiprocessing.process)["_children"])
    found = []
    for child in children:
        with contextlib.suppress(psutil.Error, ValueError):
            found.append(psutil.Process(child.pid))
    return found


class _WorkerMemory:
    """The memory that loader workers hold of their own, apart from their parent's.

    A forked worker's resident size includes its parent's pages, and does not grow as it copies
    them, which is how a dataset of Python objects leaks.
    """

    def __init__(self) -> None:
        self._shared: dict[int, int] = {}  # bytes, by process
        self._shared_until = 0.0

    def total(self, found: list[psutil.Process]) -> float:
        if (began := time.monotonic()) >= self._shared_until:
            self._shared = {}
            for worker in found:
                with contextlib.suppress(psutil.Error):
                    info = worker.memory_full_info()
                    self._shared[worker.pid] = info.rss - info.uss
            self._shared_until = began + (time.monotonic() - began) / _SHARED_TIME_SHARE
        total, as_forked = 0.0, max(self._shared.values(), default=0)
        for worker in found:
            with contextlib.suppress(psutil.Error):
                total += max(worker.memory_info().rss - self._shared.get(worker.pid, as_forked), 0)
        return total


class MemoryGauge:
    """Samples the memory of this process, its loader workers and the model's devices."""

    def __init__(self, devices: list[torch.device]) -> None:
        self._process = psutil.Process()
        self._workers = _WorkerMemory()
        backends = {device: getattr(torch, device.type, None) for device in devices}
        self._backends: dict[torch.device, Any] = {
            device: module
            for device, module in backends.items()
            if hasattr(module, "memory_allocated")
        }
        self._host_free: float | None = None
        self._device_free: float | None = None
        self._free_until = 0.0

    def sample(self, reading: StepMetrics) -> None:
        """Adds the memory in use, and what is free, to the measurements of an update."""
        numbers = reading.numbers
        with contextlib.suppress(psutil.Error, OSError, RuntimeError):
            numbers["host_memory"] = float(self._process.memory_info().rss)
            if found := workers():
                numbers["host_memory"] += self._workers.total(found)
                reading.workers = float(len(found))
            used = {d: float(backend.memory_allocated(d)) for d, backend in self._backends.items()}
            if used:
                numbers["device_memory"] = sum(used.values())
            if time.monotonic() > self._free_until:
                self._free_until = time.monotonic() + _FREE_SECONDS
                self._host_free = host_free()
                free = (
                    backend.get_device_properties(device).total_memory - used[device]
                    for device, backend in self._backends.items()
                )
                self._device_free = min(free, default=None)  # the fullest device fails first
        reading.host_free, reading.device_free = self._host_free, self._device_free
