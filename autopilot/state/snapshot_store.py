"""Where snapshots of the training state are kept, within a memory budget and a disk budget."""

import contextlib
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autopilot._torch import private
from autopilot._torch.tensors import (
    KeyPath,
    children,
    rebuild,
    size_of,
    tensors_in,
    tensors_with_paths,
    zip_chunks,
)
from autopilot.state.host_memory import HostBudget, HostBuffer, HostCopy, bytes_needed, host_copy
from autopilot.state.serialization import load_file, save_file
from autopilot.state.train_state import UNCHECKED, Tree

Key = int | str  # a step, "best" or "trial"

_REMAINDER_BYTES = 1 << 20  # what a snapshot in a checkpoint's files may hold besides
_NO_ROOM = "neither snapshots.memory_mb nor snapshots.disk_mb has room for a copy"


@dataclass(slots=True)
class SnapshotCopy:
    """One snapshot's tensors, and the memory and files that they take up."""

    content: Tree | Path
    buffer: HostBuffer | None = None
    # For each tensor that is missing from `content`: the checkpoint's file, and its place there.
    borrowed: dict[KeyPath, tuple[Path, KeyPath]] = field(default_factory=dict)
    own_files: list[Path] = field(default_factory=list)
    disk_bytes: int = 0

    def read(self) -> Tree:
        """The whole tree, with its tensors on the host. What comes from a file is mapped."""
        if isinstance(self.content, Path):
            tree: Tree = load_file(self.content)
            return tree
        paths = {file for file, _ in self.borrowed.values()}
        files = {file: dict(tensors_with_paths(load_file(file))) for file in paths}
        found = {path: files[file][place] for path, (file, place) in self.borrowed.items()}
        return dict(_replaced(self.content, found)) if found else self.content

    def link_into(self, folder: Path, name: str, room: float) -> None:
        """Lets a borrowing snapshot outlive its checkpoint, if the files fit in `room` bytes."""
        links = {file: folder / f"{name}-{file.name}" for file, _ in self.borrowed.values()}
        with contextlib.suppress(OSError):  # not every file system has hard links
            if (size := sum(file.stat().st_size for file in links)) > room:
                return
            folder.mkdir(parents=True, exist_ok=True)
            for file, link in links.items():
                os.link(file, link)
                self.own_files.append(link)
            self.borrowed = {path: (links[file], at) for path, (file, at) in self.borrowed.items()}
            self.disk_bytes = size

    def delete_files(self) -> None:
        for path in self.own_files:
            with contextlib.suppress(OSError):
                path.unlink()


class CheckpointedTensors:
    """Where a checkpoint that has just been written from the live tensors holds each of them."""

    def __init__(self, folder: Path, files: Tree) -> None:
        self._places = {
            _identity(tensor): (folder / name, place)
            for name, tree in files.items()
            for place, tensor in tensors_with_paths(tree)
            if _is_ordinary(tensor)
        }

    def as_snapshot(self, tree: Tree) -> SnapshotCopy | None:
        """A snapshot of `tree` that refers to those files, if they hold nearly all of it."""
        live = dict(tensors_with_paths(tree))
        places = {p: self._places.get(_identity(t)) for p, t in live.items() if _is_ordinary(t)}
        borrowed = {path: place for path, place in places.items() if place}
        remainder = _replaced(tree, dict.fromkeys(borrowed))
        if not borrowed or size_of(tensors_in(remainder)) > _REMAINDER_BYTES:
            return None
        snapshot = SnapshotCopy(host_copy(remainder), borrowed=borrowed)
        stored = dict(tensors_with_paths(snapshot.read()))
        # The loop has run a pass since, and a write through `.data` leaves no other mark.
        unchanged = all(
            torch.equal(mine, theirs.to(mine.device))
            for path in borrowed
            for mine, theirs in zip_chunks(live[path], stored[path])
        )
        return snapshot if unchanged else None


class SnapshotStore:
    """Copies of the state by key.

    Each goes to host memory if the budget has room, else into a checkpoint's files if those hold
    it already, else to disk. Where nothing has room, the oldest snapshots make way.
    """

    is_shared = False  # whether other ranks read this one's copies, or it theirs

    def __init__(
        self, memory: HostBudget, disk_limit: float, folder: Path, warn: Callable[[str], None]
    ) -> None:
        self.memory = memory
        self.disk_limit = disk_limit
        self._folder = folder
        self._warn = warn
        self._held: dict[Key, SnapshotCopy] = {}
        self._begun: HostCopy | None = None
        self._checkpointed: CheckpointedTensors | None = None
        shutil.rmtree(folder, ignore_errors=True)  # left by a killed process

    def __contains__(self, key: Key) -> bool:
        return key in self._held

    @property
    def steps(self) -> list[int]:
        return sorted(key for key in self._held if isinstance(key, int) and key in self)

    @property
    def limits(self) -> tuple[float, float]:
        """The bytes of memory and of disk that snapshots may take."""
        return self.memory.limit, self.disk_limit

    @property
    def bytes_on_disk(self) -> int:
        return sum(held.disk_bytes for held in self._held.values())

    def put(self, key: Key, tree: Tree) -> None:
        """Stores a copy of `tree`. A failure is only a warning."""
        self._release(key)
        self._put(key, tree)

    def get(self, key: Key) -> Tree:
        """The stored tree, with its tensors on the host.

        It must not be changed, and is valid until its key is dropped or put again.
        """
        return self._held[key].read()

    def is_readable(self, key: Key) -> bool:
        try:
            self.get(key)
        except Exception:
            return False
        return True

    def is_on_disk(self, key: Key) -> bool:
        return key in self._held and self._held[key].buffer is None

    def stored(self, key: Key) -> SnapshotCopy | None:
        return self._held.get(key)

    def drop(self, key: Key) -> None:
        self._release(key)

    def retain(self, steps: Iterable[int]) -> None:
        """Drops the snapshots of all other steps."""
        for step in {key for key in self._held if isinstance(key, int)} - set(steps):
            self.drop(step)

    @contextlib.contextmanager
    def temporary_copy(self, tree: Tree) -> Iterator[Tree]:
        """This rank's own copy, for the length of the block. No snapshot makes way for it."""
        stored = self._store("temporary", tree, bytes_needed(tree))
        if stored is None:
            raise OSError(_NO_ROOM)
        try:
            yield stored.read()
        finally:
            self._free(stored)

    def begin_copy(self, tree: Tree) -> None:
        """Starts to copy the optimizer's state for the next `put`, while the device works on.

        The weights have to wait: a loop may write to them between updates, and leave no mark.
        """
        self.cancel_copy()
        early = tensors_in([tree.get("optimizer"), tree.get("delegates")])
        if early and (buffer := self.memory.take(bytes_needed(tree))):
            self._begun = HostCopy(buffer)
            self._begun.begin(early)

    def cancel_copy(self) -> None:
        begun, self._begun = self._begun, None
        if begun is not None and begun.buffer is not None:
            begun.wait()
            self.memory.give_back(begun.buffer)

    def offer_checkpoint(self, tensors: CheckpointedTensors | None) -> None:
        """The next snapshot may refer to these files, if it has no room in memory."""
        self._checkpointed = tensors

    def stop_sharing(self) -> None:
        """From now on this rank keeps whole snapshots, as it does unless a subclass shares them."""

    def extend(self, weights: dict[str, Tensor]) -> None:
        """Adds weights that are new or newly unfrozen, and so untrained, to every snapshot."""
        self._extend([*self._held], weights)

    def amend(self, key: Key, parts: Tree) -> None:
        """Adds small parts, which each rank keeps for itself, to one snapshot."""
        self._rewrite(key, lambda tree: tree | parts)

    def small(self, limit: int) -> dict[Key, Tree]:
        """Every snapshot but "best", if all are in memory and fit in `limit` bytes; else none."""
        buffers = {key: held.buffer for key, held in self._held.items() if key != "best"}
        fits = sum(buffer.size if buffer else math.inf for buffer in buffers.values()) <= limit
        return {key: self.get(key) for key in buffers} if fits else {}

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # the device has failed
            self.cancel_copy()
        self._held = {}
        self.memory.close()
        shutil.rmtree(self._folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            self._folder.parent.rmdir()

    def _extend(self, keys: list[Key], weights: dict[str, Tensor]) -> None:
        def with_new_weights(tree: Tree) -> Tree:
            # A new layer may have the name of the one that it replaces.
            state = {n: own for n, own in tree.get("optimizer", {}).items() if n not in weights}
            replaced = {"optimizer": state} if "optimizer" in tree else {}
            return tree | replaced | {"weights": tree["weights"] | weights}

        def as_validated(tree: Tree) -> Tree:
            return tree | {"weights": weights | tree["weights"]}

        for key in keys:
            self._rewrite(key, as_validated if key == "best" else with_new_weights)

    def _rewrite(self, key: Key, change: Callable[[Tree], Tree]) -> None:
        self.cancel_copy()
        if (old := self._held.pop(key, None)) is None:  # it has made way for another
            return
        with contextlib.suppress(Exception):  # then it is lost, as a rollback will find
            tree = old.read()
            old.delete_files()  # what is mapped stays readable
            self._put(key, change(tree))
        if old.buffer is not None:
            self.memory.give_back(old.buffer)

    def _put(self, key: Key, tree: Tree) -> None:
        try:
            if tree.get(UNCHECKED):
                raise ValueError("it could not be checked for NaN")
            size = bytes_needed(tree)
            while (stored := self._store(key, tree, size)) is None:
                self._make_room(key, size)
            self._held[key] = stored
        except Exception as error:
            self._warn(f"a snapshot could not be kept ({error}); rollbacks will go further back")

    def _store(self, key: Key, tree: Tree, size: int) -> SnapshotCopy | None:
        if stored := self._in_memory(tree, size, may_continue=isinstance(key, int)):
            return stored
        room = self.disk_limit - self.bytes_on_disk
        offered = self._checkpointed if isinstance(key, int) else None
        with contextlib.suppress(Exception):  # the checkpoint is gone or damaged
            if offered and (stored := offered.as_snapshot(tree)):
                stored.link_into(self._folder, str(key), room)
                return stored
        if size > room:
            return None
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / f"{key}.pt"
        save_file(tree, path, durable=False)
        return SnapshotCopy(path, own_files=[path], disk_bytes=path.stat().st_size)

    def _in_memory(self, tree: Tree, size: int, may_continue: bool) -> SnapshotCopy | None:
        copier = self._begun if may_continue else None
        if copier is not None and copier.has_room_for(tree):
            buffer, self._begun = copier.buffer, None
        else:
            if may_continue or (self._begun and self.memory.lent + size > self.memory.limit):
                self.cancel_copy()
            buffer = self.memory.take(size)
            copier = HostCopy(buffer)
        if buffer is None:
            return None
        try:
            return SnapshotCopy(copier.of(tree), buffer)
        except BaseException:
            self.memory.give_back(buffer)
            raise

    def _make_room(self, key: Key, size: int) -> None:
        """Drops the oldest snapshot in a place that could then hold `size` bytes, or raises."""
        steps = sorted(held for held in self._held if isinstance(held, int))
        if not isinstance(key, int):
            steps = steps[:-1]  # a rollback must have somewhere to go
        in_memory = {step: b.size for step in steps if (b := self._held[step].buffer)}
        on_disk = {step: taken for step in steps if (taken := self._held[step].disk_bytes)}
        useful: list[int] = []
        if self.memory.lent - sum(in_memory.values()) + size <= self.memory.limit:
            useful += in_memory
        if self.bytes_on_disk - sum(on_disk.values()) + size <= self.disk_limit:
            useful += on_disk
        if not useful:
            raise OSError(_NO_ROOM)
        self._warn("the memory and disk budgets hold fewer snapshots than snapshots.keep")
        self._release(min(useful))

    def _release(self, key: Key) -> None:
        if (held := self._held.pop(key, None)) is not None:
            self._free(held)

    def _free(self, held: SnapshotCopy) -> None:
        held.delete_files()
        if held.buffer is not None:
            self.memory.give_back(held.buffer)


def _is_ordinary(tensor: Tensor) -> bool:
    wraps = private.inner_tensors(tensor) is not None  # as a DTensor or a quantized one does
    return tensor.layout == torch.strided and not (wraps or tensor.is_meta)


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _replaced(tree: Any, values: dict[KeyPath, Any], path: KeyPath = ()) -> Any:
    if path in values:
        return values[path]
    if isinstance(tree, Tensor) or (parts := children(tree)) is None:
        return tree
    return rebuild(tree, {k: _replaced(part, values, (*path, k)) for k, part in parts.items()})
