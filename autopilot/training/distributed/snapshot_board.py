"""The list through which one rank tells the others on its machine where its snapshots lie."""

import contextlib
import dataclasses
import io
import mmap
import os
import pickle
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autopilot.training.host_buffers import HostBuffer, open_memory_file, tensor_at
from autopilot.training.snapshot_store import Key
from autopilot.training.stored_snapshot import StoredSnapshot

_WAIT_SECONDS = 1800.0  # as long as ranks wait for each other by default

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

    def post(self, latest: int, held: dict[Key, tuple[int, StoredSnapshot]]) -> None:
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

    def find(self, key: Key, number: int) -> StoredSnapshot:
        """Maps that copy, and waits for it if the owner is still making it."""
        deadline = time.monotonic() + _WAIT_SECONDS
        while (posted := self._read())[0] < number and time.monotonic() < deadline:
            Path(self.address[0]).stat()  # raises once the owner has closed the board
            time.sleep(0.01)
        held, path, data = posted[1].get(key, (None, None, b""))
        if held != number:
            raise OSError("the rank that holds this machine's copy does not have it")
        stored: StoredSnapshot = _Unpickler(data, path).load()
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
