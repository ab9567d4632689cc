"""Keeping one copy a machine of what DDP's replicas have in common."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from autopilot.training.distributed.ranks import Ranks
from autopilot.training.distributed.snapshot_board import SnapshotBoard
from autopilot.training.host_buffers import HostBudget
from autopilot.training.snapshot_store import Key, SnapshotStore
from autopilot.training.stored_snapshot import CheckpointedTensors
from autopilot.training.train_state import UNCHECKED, Tree

_LEAST_OWN_SHARE = 0.05  # of a rank's budgets, for its buffers and `state` objects


def open_board(ranks: Ranks, neighbours: list[int]) -> SnapshotBoard | None:
    """The board of the first of this machine's ranks. It is a collective.

    Either every rank of the run gets one or none does, so that all wait for each other alike.
    """
    board, owner = None, neighbours[0]
    if ranks.rank == owner:
        with contextlib.suppress(OSError):
            board = SnapshotBoard()
    address = ranks.gather(board and board.address)[owner]
    if address and ranks.rank != owner:
        with contextlib.suppress(OSError):
            board = SnapshotBoard(address)
    reached = ranks.gather(board is not None)
    if board is not None and not all(reached):
        board.close()
        return None
    return board


class SharedSnapshotStore(SnapshotStore):
    """A store whose `parts` of each snapshot are held by one rank of the machine, the owner.

    The others map the owner's copy when they read it. Every rank keeps the rest for itself. All
    must put and drop the same keys in the same order, as they do by following the same engine.
    """

    is_shared = True

    def __init__(
        self,
        memory: HostBudget,
        disk_limit: float,
        folder: Path,
        warn: Callable[[str], None],
        board: SnapshotBoard,
        parts: tuple[str, ...],
        is_owner: bool,
    ) -> None:
        super().__init__(memory, disk_limit, folder, warn)
        self._board, self._parts = board, parts
        self._unpooled = memory.limit, disk_limit
        self._copies = 0
        self._numbers: dict[Key, int] = {}  # of the common copy, for each key that has one
        self._best: Tree | None = None  # the owner's, mapped
        memory.shareable = is_owner
        self._common = SnapshotStore(memory, 0, folder / "common", warn) if is_owner else None

    def pool_budgets(self, ranks: int, common_share: float) -> None:
        """Each of the machine's `ranks` hands the owner the share that it no longer needs."""
        given = min(common_share, 1 - _LEAST_OWN_SHARE)
        memory, disk = self._unpooled
        self.memory.limit, self.disk_limit = memory * (1 - given), disk * (1 - given)
        if self._common is not None:
            self.memory.limit += memory * given * ranks
            self._common.disk_limit = disk * given * ranks

    @property
    def limits(self) -> tuple[float, float]:
        return self.memory.limit, self._common.disk_limit if self._common else self.disk_limit

    def stop_sharing(self) -> None:
        """The replicas differ by design, so from now on each rank keeps whole snapshots."""
        self._parts = ()
        self.memory.limit, self.disk_limit = self._unpooled

    def __contains__(self, key: Key) -> bool:
        lost = self._common is not None and key in self._numbers and key not in self._common
        return super().__contains__(key) and not lost

    def put(self, key: Key, tree: Tree) -> None:
        self.drop(key)
        super().put(key, {name: part for name, part in tree.items() if name not in self._parts})
        if self._parts:
            if self._common is not None and not tree.get(UNCHECKED):
                self._common.put(key, self._common_parts(tree))
            self._renumber([key])
        if key == "best":
            self._map_best()

    def get(self, key: Key) -> Tree:
        own = super().get(key)
        if key not in self._numbers:
            return own
        if self._common is not None:
            return own | self._common.get(key)
        if key == "best" and self._best is not None:
            return own | self._best
        return own | self._board.find(key, self._numbers[key]).read()

    def is_on_disk(self, key: Key) -> bool:
        return super().is_on_disk(key) or bool(self._common and self._common.is_on_disk(key))

    def drop(self, key: Key) -> None:
        super().drop(key)
        self._best = None if key == "best" else self._best
        if self._numbers.pop(key, None) and self._common is not None:
            self._board.remove(key)
            self._common.drop(key)

    def retain(self, steps: Iterable[int]) -> None:
        kept = set(steps)
        for key in [key for key in self._numbers if isinstance(key, int) and key not in kept]:
            self.drop(key)
        super().retain(kept)

    def begin_copy(self, tree: Tree) -> None:
        if "optimizer" not in self._parts:
            super().begin_copy({name: p for name, p in tree.items() if name not in self._parts})
        elif self._common is not None:
            self._common.begin_copy(self._common_parts(tree))

    def cancel_copy(self) -> None:
        super().cancel_copy()
        if self._common is not None:
            self._common.cancel_copy()

    def offer_checkpoint(self, tensors: CheckpointedTensors | None) -> None:
        super().offer_checkpoint(tensors)
        if self._common is not None:
            self._common.offer_checkpoint(tensors)

    def extend(self, weights: dict[str, torch.Tensor]) -> None:
        self._extend([key for key in self._held if key not in self._numbers], weights)
        if self._common is not None:
            self._common.extend(weights)
        self._renumber([*self._numbers])
        self._map_best()

    def small(self, limit: int) -> dict[Key, Tree]:
        return {}  # only a large state is shared

    def close(self) -> None:
        if self._common is not None:
            self._common.close()
        self._best = None
        self._board.close()
        super().close()

    def _map_best(self) -> None:
        """The best weights are mapped at once, since they may be read after the owner closes."""
        self._best = None
        if self._common is None and "best" in self._numbers:
            with contextlib.suppress(Exception):  # `get` tries again, and raises
                self._best = self._board.find("best", self._numbers["best"]).read()

    def _common_parts(self, tree: Tree) -> Tree:
        return {name: part for name, part in tree.items() if name in self._parts}

    def _renumber(self, keys: list[Key]) -> None:
        """Notes that the common parts of `keys` are new, and has the owner say where they are."""
        self._copies += 1
        self._numbers |= dict.fromkeys(keys, self._copies)
        if (common := self._common) is not None:
            # Older ones may have made way, so all are posted.
            held = {
                key: (n, stored)
                for key, n in self._numbers.items()
                if (stored := common.stored(key))
            }
            self._board.post(self._copies, held)
