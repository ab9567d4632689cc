"""Saving state to files that load with `weights_only=True`, so that no pickled code runs."""

import contextlib
import copy
import io
import os
import pickle
import zipfile
import zlib
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from torch import Tensor

from autopilot._torch.private import local
from autopilot._torch.tensors import is_wrapper_subclass
from autopilot.errors import AutopilotError

Fingerprints = dict[str, dict[str, int]]  # by each file's path inside the checkpoint

_TAG = "__autopilot__"
_SAFE = (float, bool, str, type(None), complex, torch.dtype, torch.device, torch.Size)


def fingerprint(path: Path) -> dict[str, int]:
    crc = size = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            crc, size = zlib.crc32(chunk, crc), size + len(chunk)
    return {"bytes": size, "crc32": crc}


@contextlib.contextmanager
def replacing(path: Path, draft_folder: Path | None = None) -> Iterator[Path]:
    """A draft to write, which then takes the place of `path`, so that no one sees half a file."""
    draft = (draft_folder or path.parent) / f"partial-{path.name}"
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def save_file(tree: Any, path: Path, durable: bool = True) -> None:
    """Writes `tree` whole or not at all. A `durable` file has reached the disk on return."""
    try:
        with replacing(path) as draft, draft.open("wb") as file:
            torch.save(pack(tree), file)
            if durable:
                file.flush()
                os.fsync(file.fileno())
    except RuntimeError as error:
        # torch reports a full disk as a failed check of its own, with the real error behind it.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def load_file(path: Path) -> Any:
    """Reads what `save_file` wrote. The tensors are on the host, and memory-mapped."""
    return unpack(torch.load(path, map_location="cpu", weights_only=True, mmap=os.name != "nt"))


def place_for_weights(path: Path, names: Callable[[], Iterable[str]]) -> Path:
    """`path`, or `NAME-autopilot.pt` beside it if the script keeps a file of its own there.

    `names` gives those of the model's weights, and is called only if there is a file.
    """
    if not path.exists():
        return path
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as file:
        # torch names the archive after the path that it is given, and `save_file` gives it none.
        if "archive/data.pkl" in file.namelist() and load_file(path).keys() & set(names()):
            return path
    return path.with_stem(f"{path.stem}-autopilot")


def pack(item: Any) -> Any:
    """`item` in the types that `weights_only=True` accepts. Raises where there is no such form."""
    if isinstance(item, Tensor):
        item = local(item).detach()
        if type(item) is Tensor or type(item) in torch.serialization.get_safe_globals():
            return item
        if is_wrapper_subclass(item):
            raise _not_loadable(item)
        has_own_memory = type(item).__torch_dispatch__ is Tensor.__torch_dispatch__
        return item.as_subclass(Tensor) if has_own_memory else item
    if type(item) in _SAFE or (type(item) is int and item.bit_length() <= 64):
        return item
    if isinstance(item, dict):
        packed: dict[Any, Any] = copy.copy(item) if type(item) in (OrderedDict, Counter) else {}
        for key, value in item.items():
            packed[pack(key)] = pack(value)
        return packed
    if isinstance(item, list | tuple):
        return (list if isinstance(item, list) else tuple)(map(pack, item))
    if isinstance(item, np.generic) and not isinstance(value := item.item(), np.generic):
        return pack(value)  # it may be a date
    if isinstance(item, np.ndarray) and not item.dtype.hasobject:
        data = torch.from_numpy(np.frombuffer(item.tobytes(), np.uint8).copy())
        return {
            _TAG: "array",
            "data": data,
            "dtype": dtype_to_descr(item.dtype),
            "shape": item.shape,
        }
    if isinstance(item, deque):
        return {_TAG: "deque", "items": pack(list(item)), "maxlen": item.maxlen}
    try:  # bytes, sets, long integers, and whatever the user has allowed with `add_safe_globals`
        buffer = io.BytesIO()
        torch.save(item, buffer)
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        raise _not_loadable(item) from None
    return item


def _not_loadable(item: Any) -> AutopilotError:
    return AutopilotError(
        f"it holds a {type(item).__name__}, which cannot be loaded without running pickled code; "
        "allow it with torch.serialization.add_safe_globals"
    )


def unpack(item: Any) -> Any:
    """Undoes `pack`."""
    if isinstance(item, dict):
        tag = item.get(_TAG)
        if tag == "array":
            data = item["data"].numpy().tobytes()
            return np.frombuffer(data, descr_to_dtype(item["dtype"])).reshape(item["shape"]).copy()
        if tag == "deque":
            return deque(unpack(item["items"]), item["maxlen"])
        for key, value in item.items():
            item[key] = unpack(value)
        return item
    return type(item)(map(unpack, item)) if type(item) in (list, tuple) else item
