"""How much host memory this process can still take under its cgroups, Slurm and ulimit."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")  # the last is version 1's
# The page cache is left out, since the kernel takes it back before it kills.
_USAGE_KEYS = ("anon", "shmem"), ("total_rss", "total_shmem")


def host_free(processes: int = 1) -> float:
    """The machine's available bytes, or what is left of the tightest limit if that is less.

    Where nothing states a job's usage, it is taken to be `processes` times this process's.
    """
    own = processes * psutil.Process().memory_info().rss
    free = min(float(psutil.virtual_memory().available), _slurm_limit() - own, _addresses_free())
    for group in _cgroups():
        if (limit := _limit(group)) < math.inf:
            free = min(free, limit - (_usage(group) or own))
    return max(free, 0.0)


def _addresses_free() -> float:
    """What `ulimit -v` leaves, by which Grid Engine and PBS enforce a job's memory."""
    if sys.platform != "linux":
        return math.inf
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return (
        math.inf if limit == resource.RLIM_INFINITY else limit - psutil.Process().memory_info().vms
    )


def _cgroups() -> Iterator[Path]:
    """The folders of this process's memory cgroups, and of every group above them."""
    v2 = v1 = "/"
    with contextlib.suppress(OSError, ValueError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            v2 = v2 if controllers else path
            v1 = path if "memory" in controllers.split(",") else v1
    for mount, path in ((_CGROUP, v2), (_CGROUP / "memory", v1)):
        own = PurePosixPath(path.lstrip("/"))
        yield from (mount / group for group in (own, *own.parents))


def _limit(group: Path) -> float:
    least = math.inf
    for name in _LIMIT_FILES:
        with contextlib.suppress(OSError, ValueError):  # it is absent, or says "max"
            least = min(least, int((group / name).read_text()))
    return least


def _usage(group: Path) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        for private, shared in _USAGE_KEYS:
            if private in stat:
                return int(stat[private]) + int(stat.get(shared, 0))
    return None


def _slurm_limit() -> float:
    """The job's memory on this node. Some clusters enforce it by polling, without a cgroup."""

    def number(name: str) -> int:
        text = os.environ.get(f"SLURM_{name}", "")
        return int(text) if text.isdecimal() else 0

    megabytes = (
        number("MEM_PER_NODE")
        or number("MEM_PER_CPU") * number("CPUS_ON_NODE")
        or number("MEM_PER_GPU") * number("GPUS_ON_NODE")
    )
    return megabytes * 2**20 or math.inf
