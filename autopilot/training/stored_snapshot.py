"""One snapshot where it lies: in host memory, in a file of its own, or in a checkpoint's files."""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autopilot.torch_utils import compat
from autopilot.torch_utils.chunks import zip_chunks
from autopilot.torch_utils.tree import (
    KeyPath,
    children,
    rebuild,
    size_of,
    tensors_in,
    tensors_with_paths,
)
from autopilot.training.host_buffers import HostBuffer
from autopilot.training.host_copy import host_copy
from autopilot.training.serialization import load_file
from autopilot.training.train_state import Tree

_REMAINDER_BYTES = 1 << 20  # what a snapshot in a checkpoint's files may hold besides


@dataclass(slots=True)
class StoredSnapshot:
    """A stored tree, and the memory and files that it takes up."""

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


class CheckpointedTensors:
    """Where a checkpoint that has just been written from the live tensors holds each of them."""

    def __init__(self, folder: Path, files: Tree) -> None:
        self._places = {
            _identity(tensor): (folder / name, place)
            for name, tree in files.items()
            for place, tensor in tensors_with_paths(tree)
            if _is_ordinary(tensor)
        }

    def as_snapshot(self, tree: Tree) -> StoredSnapshot | None:
        """A snapshot of `tree` that refers to those files, if they hold nearly all of it."""
        live = dict(tensors_with_paths(tree))
        places = {p: self._places.get(_identity(t)) for p, t in live.items() if _is_ordinary(t)}
        borrowed = {path: place for path, place in places.items() if place}
        remainder = _replaced(tree, dict.fromkeys(borrowed))
        if not borrowed or size_of(tensors_in(remainder)) > _REMAINDER_BYTES:
            return None
        snapshot = StoredSnapshot(host_copy(remainder), borrowed=borrowed)
        stored = dict(tensors_with_paths(snapshot.read()))
        # The loop has run a pass since, and a write through `.data` leaves no other mark.
        unchanged = all(
            torch.equal(mine, theirs.to(mine.device))
            for path in borrowed
            for mine, theirs in zip_chunks(live[path], stored[path])
        )
        return snapshot if unchanged else None


def _is_ordinary(tensor: Tensor) -> bool:
    wraps = compat.is_dtensor(tensor) or compat.inner_tensors(tensor) is not None
    return tensor.layout == torch.strided and not (wraps or tensor.is_meta)


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _replaced(tree: Any, values: dict[KeyPath, Any], path: KeyPath = ()) -> Any:
    if path in values:
        return values[path]
    if isinstance(tree, Tensor) or (parts := children(tree)) is None:
        return tree
    return rebuild(tree, {k: _replaced(part, values, (*path, k)) for k, part in parts.items()})
