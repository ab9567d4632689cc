"""How much room a run's snapshots get, how often one is taken, and what protection that buys."""

import contextlib
import math
import shutil
import socket
import statistics
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from autopilot._torch.tensors import size_of, tensors_in
from autopilot._torch.wrappers import members_of, zero_shard
from autopilot.config.model import Snapshots
from autopilot.distributed.layout import replicas_should_agree
from autopilot.distributed.ranks import Ranks
from autopilot.distributed.shared_snapshots import SharedSnapshotStore, open_board
from autopilot.state.host_memory import HostBudget
from autopilot.state.memory_limits import host_free
from autopilot.state.objects import TrainingObjects
from autopilot.state.snapshot_store import SnapshotStore
from autopilot.state.train_state import Tree

FIRST_INTERVAL = 25
LATER_INTERVAL = 200
LONGEST_INTERVAL = 1000
TIME_SHARE = 0.005
GREATEST_TIME_SHARE = 0.05  # what keeping to the longest interval may cost
SMALL_BYTES = 16 << 20  # a smaller state keeps the usual interval, so that runs repeat exactly
_FEW_TENSORS = 4096  # more take longer to copy than that many bytes
_RETRY_STEPS = 5  # at least, after a state that could not become a snapshot

_MEMORY_SHARE = 0.25
_DISK_SHARE = 0.5  # the rest is for checkpoints
_SHARE_WORTH_A_LINE = 0.1  # of the memory budget
_MB = 2**20
_RESERVE = 64 * _MB  # for the modules that `wrap` imports, and for temporaries


class SnapshotSchedule:
    """When the next snapshot is due. They are spaced to take a small share of the run's time."""

    def __init__(self, every_steps: int | None) -> None:
        self._every_steps = every_steps
        self._costs = {on_disk: deque[float](maxlen=3) for on_disk in (False, True)}  # seconds
        self._went_to_disk = deque[bool](maxlen=4)
        self._spaced_by_cost = self.short_of_room = False  # as all ranks have agreed
        self.restart(0)

    def restart(self, step: int) -> None:
        # The update at whose start the state is next considered for a snapshot.
        self.due_at = step + (self._every_steps or FIRST_INTERVAL) + 1

    def note_cost(self, seconds: float, size: int, on_disk: bool, tensors: int = 1) -> None:
        if size > SMALL_BYTES or tensors > _FEW_TENSORS:
            # Half as much again for the check that the state is finite, which reads it once more.
            self._costs[on_disk].append(1.5 * seconds)
            self._went_to_disk.append(on_disk)

    def interval(self, step: int, step_seconds: float) -> int:
        """The number of steps until this rank can afford another snapshot."""
        # For each place the least that it has lately taken, since a busy machine only ever adds.
        cost = statistics.fmean([min(self._costs[place]) for place in self._went_to_disk] or [0.0])
        cost_in_steps = cost / step_seconds if step_seconds > 0 else 0.0
        longest = max(LONGEST_INTERVAL, cost_in_steps / GREATEST_TIME_SHARE)
        affordable = math.ceil(min(cost_in_steps / TIME_SHARE, longest))
        return self._every_steps or max(_usual_interval(step), affordable)

    def plan_next(self, step: int, interval: int, taken: bool) -> None:
        """After a candidate at `step`. One that was turned down is tried again sooner."""
        wait = interval if taken else min(interval, max(_RETRY_STEPS, interval // 5))
        self.due_at = step + wait
        self._spaced_by_cost = not self._every_steps and interval > _usual_interval(step)

    def note_checkpoint(self, step: int) -> None:
        """Where cost or a lack of room makes snapshots rare, a checkpoint's step becomes one."""
        if self._spaced_by_cost or self.short_of_room:
            self.due_at = min(self.due_at, step + 1)


def _usual_interval(step: int) -> int:
    """A longer run can spare more steps to a rollback: one in twenty of those so far."""
    return min(max(FIRST_INTERVAL, step // 20), LATER_INTERVAL)


def open_store(
    objects: TrainingObjects,
    ranks: Ranks,
    settings: Snapshots,
    view: Tree,
    run_dir: Path,
    warn: Callable[[str], None],
) -> SnapshotStore:
    """The store for this rank's snapshots of a state like `view`. A collective."""
    large = size_of(view["weights"].values()) > SMALL_BYTES
    hosts, shareable = zip(
        *ranks.gather((socket.gethostname(), large and _is_replicated(objects, ranks))), strict=True
    )
    neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[ranks.rank]]
    memory = _MEMORY_SHARE * host_free(len(neighbours)) / len(neighbours)
    disk = _DISK_SHARE * _disk_free(run_dir) / ranks.size  # all ranks may share one file system
    memory = memory if settings.memory_mb is None else settings.memory_mb * _MB
    memory -= min(_RESERVE, memory / 2)
    disk = disk if settings.disk_mb is None else settings.disk_mb * _MB
    budget = HostBudget(memory)
    folder = run_dir / "snapshots" / f"rank-{ranks.rank}"
    alone = len(set(hosts)) == len(hosts)
    if alone or not all(shareable) or (board := open_board(ranks, neighbours)) is None:
        return SnapshotStore(budget, disk, folder, warn)
    parts = ("weights", "optimizer") if is_standard(objects.optimizer) else ("weights",)
    sizes = expected_sizes(objects, view)
    store = SharedSnapshotStore(
        budget, disk, folder, warn, board, parts, ranks.rank == neighbours[0]
    )
    store.pool_budgets(len(neighbours), sum(sizes[part] for part in parts) / sum(sizes.values()))
    return store


def is_standard(optimizer: Optimizer) -> bool:
    """Whether it is torch's own, whose state is the same wherever the gradients are."""
    return all(type(one).__module__.startswith("torch.optim.") for one in members_of(optimizer))


def expected_sizes(objects: TrainingObjects, view: Tree) -> dict[str, int]:
    """The bytes of each part of a snapshot, with a guess for state that the optimizer lacks yet."""
    sizes = {name: size_of(tensors_in(part)) for name, part in view.items()}
    if objects.backend.has_master_weights and not objects.backend.optimizer_state:
        sizes["optimizer"] *= 1 + _moments(objects.optimizer, objects.optimizer.param_groups[0])
    elif not sizes["optimizer"] + sizes["delegates"]:
        for group in (zero_shard(objects.optimizer) or objects.optimizer).param_groups:
            trained = (
                p for p in group["params"] if p.requires_grad and not torch.nn.parameter.is_lazy(p)
            )
            sizes["optimizer"] += _moments(objects.optimizer, group) * size_of(trained)
    return sizes


def _moments(optimizer: Optimizer, group: dict[str, Any]) -> int:
    plain_sgd = isinstance(optimizer, torch.optim.SGD) and not group["momentum"]
    return 2 if "betas" in group else 0 if plain_sgd else 1


def protection_line(store: SnapshotStore, settings: Snapshots, size: int) -> str:
    """What snapshots of `size` bytes cost, and how many steps a rollback loses.

    It is empty where they take so little of their memory budget that it is not worth a line.
    """
    memory, disk = store.limits
    in_memory = int(min(memory / max(size, 1), settings.keep))
    on_disk = int(min(disk / max(size, 1), settings.keep - in_memory))
    if size * settings.keep <= _SHARE_WORTH_A_LINE * memory:
        return ""
    if not in_memory + on_disk:
        return (
            f"no room for a snapshot of about {_in_units(size)}, so a rollback may have "
            "nowhere to go; raise snapshots.memory_mb or snapshots.disk_mb"
        )
    places = [f"{in_memory} in memory (room for {_in_units(memory)})"] if in_memory else []
    places += [f"{on_disk} on disk (room for {_in_units(disk)})"] if on_disk else []
    shared = ", one copy for each machine" if store.is_shared else ""
    every = settings.every_steps or (LATER_INTERVAL if size <= SMALL_BYTES else LONGEST_INTERVAL)
    back = max(every, settings.trust_after) + settings.trust_after
    is_spaced_by_cost = size > SMALL_BYTES and not settings.every_steps
    slower = ", or more if taking one is very slow" if is_spaced_by_cost else ""
    return (
        f"snapshots to roll back to, of about {_in_units(size)}: "
        f"{' and '.join(places)}{shared}; "
        f"a rollback loses up to {back:,} steps{slower}"
    )


def _is_replicated(objects: TrainingObjects, ranks: Ranks) -> bool:
    ddp = objects.ddp
    spans_all = ddp is not None and dist.get_world_size(ddp.process_group) == ranks.size
    return spans_all and replicas_should_agree(objects) and not objects.sharded


def _disk_free(run_dir: Path) -> float:
    # Some mounts, such as object stores, report no size at all.
    with contextlib.suppress(OSError):
        if (usage := shutil.disk_usage(run_dir)).total:
            return usage.free
    return math.inf


def _in_units(size: float) -> str:
    if math.isinf(size):
        return "unlimited"
    if size < 1000:
        return f"{size:.0f} bytes"
    for unit in ("kB", "MB", "GB"):
        if (size := size / 1024) < 1000:
            return f"{size:.3g} {unit}" if size < 10 else f"{size:.0f} {unit}"
    return f"{size / 1024:.3g} TB"
