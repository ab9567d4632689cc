"""Snapshots of which DDP's replicas on one machine keep a single copy.

The machine's first rank, the owner, holds the weights and the optimizer's state. It lists its
copies on a board in shared memory, from which the other ranks map them when they roll back.
"""

import contextlib
import dataclasses
import io
import mmap
import os
import pickle
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autopilot.distributed.ranks import Ranks
from autopilot.state.host_memory import HostBudget, HostBuffer, open_memory_file, tensor_at
from autopilot.state.snapshot_store import CheckpointedTensors, Key, SnapshotCopy, SnapshotStore
from autopilot.state.train_state import UNCHECKED, Tree

_WAIT_SECONDS = 1800.0  # as long as ranks wait for each other by default
_LEAST_OWN_SHARE = 0.05  # of a rank's budgets, for its buffers and `state` objects

# By key: the number of the copy, the path of its buffer, and the pickled snapshot.
_Entries = dict[Key, tuple[int, str | None, bytes]]


class SnapshotBoard:
    """A file in memory that its owner writes and the other ranks read, without a collective.

    Without an `address` it is a new one. With one, it is another rank's, or `OSError` is raised.
    """

    def __init__(self, address: tuple[str, str] | None = None) -> None:
        self._entries: _Entries = {}
        self._latest = 0
        if address is None:
            name = f"autopilot-{uuid.uuid4().hex}"
            descriptor = open_memory_file(name)
            address = f"/proc/{os.getpid()}/fd/{descriptor}", name
        elif address[1] in str(Path(address[0]).readlink()):
            descriptor = os.open(address[0], os.O_RDONLY)
        else:
            raise OSError("the ranks are in different containers")
        self.address = address
        self._file = os.fdopen(descriptor, "rb", buffering=0)

    def close(self) -> None:
        self._file.close()

    def post(self, latest: int, held: dict[Key, tuple[int, SnapshotCopy]]) -> None:
        """Lists the copies that are `held`, with their numbers, now that `latest` is made."""
        known, self._entries, self._latest = self._entries, {}, latest
        for key, (number, stored) in held.items():
            if key in known and known[key][0] == number:
                self._entries[key] = known[key]
                continue
            output, buffer = io.BytesIO(), stored.buffer
            with contextlib.suppress(Exception):  # then the others find that it is not there
                _Pickler(output, buffer).dump(dataclasses.replace(stored, buffer=None))
                self._entries[key] = number, buffer.path if buffer else None, output.getvalue()
        self._write()

    def remove(self, key: Key) -> None:
        if self._entries.pop(key, None):
            self._write()

    def find(self, key: Key, number: int) -> SnapshotCopy:
        """Maps that copy, and waits for it if the owner is still making it."""
        deadline = time.monotonic() + _WAIT_SECONDS
        while (posted := self._read())[0] < number and time.monotonic() < deadline:
            Path(self.address[0]).stat()  # raises once the owner has closed the board
            time.sleep(0.01)
        held, path, data = posted[1].get(key, (None, None, b""))
        if held != number:
            raise OSError("the rank that holds this machine's copy does not have it")
        stored: SnapshotCopy = _Unpickler(data, path).load()
        return stored

    def _write(self) -> None:
        data = memoryview(pickle.dumps((self._latest, self._entries)))
        with self._locked(exclusive=True) as descriptor:
            written = 0
            while written < len(data):
                written += os.pwrite(descriptor, data[written:], written)

    def _read(self) -> tuple[int, _Entries]:
        with self._locked(exclusive=False) as descriptor:
            data = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        posted: tuple[int, _Entries] = pickle.loads(data) if data else (0, {})
        return posted

    @contextlib.contextmanager
    def _locked(self, exclusive: bool) -> Iterator[int]:
        import fcntl  # Windows has neither this nor memfd_create

        fcntl.flock(self._file, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        try:
            yield self._file.fileno()
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)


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

    def extend(self, weights: dict[str, Tensor]) -> None:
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


class _Pickler(pickle.Pickler):
    """A pickler that stores only the place of each tensor in `buffer`."""

    def __init__(self, file: io.BytesIO, buffer: HostBuffer | None) -> None:
        super().__init__(file)
        self._buffer = buffer

    def persistent_id(self, item: Any) -> Any:
        if self._buffer is None or type(item) is not Tensor or item.layout != torch.strided:
            return None
        offset = item.data_ptr() - self._buffer.address
        inside = item.numel() and 0 <= offset < self._buffer.size
        return (offset, tuple(item.shape), item.stride(), item.dtype) if inside else None


class _Unpickler(pickle.Unpickler):
    """An unpickler that finds those tensors in the owner's buffer."""

    def __init__(self, data: bytes, path: str | None) -> None:
        super().__init__(io.BytesIO(data))
        if path is not None:
            with Path(path).open("rb") as file:
                self._memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def persistent_load(self, extent: Any) -> Tensor:
        return tensor_at(self._memory, extent)
