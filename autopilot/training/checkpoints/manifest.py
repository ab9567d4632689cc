"""A checkpoint's manifest: what it must say, and the checksums of the checkpoint's files."""

import json
import os
import zlib
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, ValidationError

from autopilot.core.errors import AutopilotError
from autopilot.core.json_numbers import from_plain, to_plain

FORMAT = 2
MODEL = "model.pt"
TRAINING = "training.pt"
BEST = "best.pt"
_NAME = "manifest.json"

Fingerprints = dict[str, dict[str, int]]  # by each file's path inside the checkpoint


class _Strict(BaseModel):
    """A part of the manifest, in which no value is converted from another type."""

    model_config = ConfigDict(strict=True)


class _Layout(_Strict):
    """What `model_state.describe_layout` returns, and the same for each rank where they differ."""

    shapes: dict[str, list[int]]
    optimizer: str
    groups: list[int]
    other_optimizers: list[list[Any]] = []
    ranks: list["_Layout"] = []


class _Manifest(_Strict):
    """The keys that a resume reads. The engine checks its own state."""

    step: NonNegativeInt
    snapshot_due_at: NonNegativeInt
    world_size: PositiveInt
    sharded: bool
    rank_files: list[Literal["weights", "optimizer", "best", "objects"]] = []
    layout: _Layout
    engine: dict[str, Any]
    files: Fingerprints


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    stored = {"format": FORMAT, "checkpoint": to_plain(manifest)}
    with (folder / _NAME).open("w") as file:
        json.dump({"crc32": _crc(stored), **stored}, file)
        file.flush()
        os.fsync(file.fileno())


def read_manifest(folder: Path, step: int) -> dict[str, Any]:
    """Raises `ValueError` if it is damaged, and `AutopilotError` if it is of a later release."""
    stored = json.loads((folder / _NAME).read_text())
    if not isinstance(stored, dict) or stored.pop("crc32", None) != _crc(stored):
        raise ValueError(f"{_NAME} fails its checksum")
    if type(stored.get("format")) is not int or stored["format"] < 1:
        raise ValueError(f"{_NAME} states no format")
    if stored["format"] > FORMAT:
        raise AutopilotError(
            f"{folder} has format {stored['format']} and this release reads up to {FORMAT}: "
            "upgrade torch-autopilot"
        )
    manifest: dict[str, Any] = from_plain(stored.get("checkpoint"))
    try:
        read = _Manifest.model_validate(manifest)
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"])) or "checkpoint"
        raise ValueError(f"'{where}' in {_NAME} is missing or invalid") from None
    if read.step != step:
        raise ValueError(f"{_NAME} is of step {read.step}")
    _check_file_list(read)
    return manifest


def fingerprint(path: Path) -> dict[str, int]:
    crc = size = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            crc, size = zlib.crc32(chunk, crc), size + len(chunk)
    return {"bytes": size, "crc32": crc}


def _check_file_list(read: _Manifest) -> None:
    for path in map(PurePosixPath, read.files):
        if path.is_absolute() or ".." in path.parts:
            raise ValueError(f"{_NAME} lists a file outside the checkpoint")
    needed = [TRAINING] if read.sharded or "weights" in read.rank_files else [TRAINING, MODEL]
    if read.rank_files:
        needed += [f"rank-{rank}.pt" for rank in range(min(read.world_size, len(read.files) + 1))]
    if missing := [name for name in needed if name not in read.files]:
        raise ValueError(f"{_NAME} does not list {missing[0]}")


def _crc(body: Any) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())
