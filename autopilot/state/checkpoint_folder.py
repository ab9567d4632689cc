"""The folder that holds a run's checkpoints, each with a manifest of its files' checksums."""

import contextlib
import json
import os
import pickle
import re
import shutil
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from autopilot.distributed.ranks import Ranks
from autopilot.errors import AutopilotError
from autopilot.records import from_plain, to_plain
from autopilot.state.serialization import (
    Fingerprints,
    fingerprint,
    load_file,
    place_for_weights,
    replacing,
)

FORMAT = 3
MODEL = "model.pt"
TRAINING = "training.pt"
BEST = "best.pt"
_MANIFEST = "manifest.json"
_CHECKPOINT_NAME = re.compile(r"step-(\d+)(-replaced)?")


class _Layout(BaseModel, strict=True):
    """What `describe_layout` returns, and the same for each rank where they differ."""

    shapes: dict[str, list[int]]
    optimizer: str
    groups: list[int]
    other_optimizers: list[list[Any]] = []
    ranks: list["_Layout"] = []


class _Manifest(BaseModel, strict=True):
    """The keys that a resume reads. The engine checks its own state."""

    step: NonNegativeInt
    snapshot_due_at: NonNegativeInt
    world_size: PositiveInt
    sharded: bool
    rank_files: list[Literal["weights", "optimizer", "best", "objects", "averages"]] = []
    layout: _Layout
    engine: dict[str, Any]
    files: Fingerprints


class CheckpointDirectory:
    """Creates, lists, verifies and prunes checkpoints.

    Each is written as a draft and then renamed, so it appears whole or not at all. Its manifest
    has a checksum for every file.
    """

    def __init__(self, run_dir: Path, keep: int) -> None:
        self._run_dir = run_dir
        self._folder = run_dir / "checkpoints"
        self._keep = keep

    def listed(self) -> list[Path]:
        """The checkpoints, oldest first."""
        names = filter(
            None, (_CHECKPOINT_NAME.fullmatch(path.name) for path in self._folder.glob("step-*"))
        )
        return [self._folder / m[0] for m in sorted(names, key=lambda m: (int(m[1]), not m[2]))]

    def newest_step(self) -> int:
        """The step of the newest checkpoint, or 0 without one."""
        return max(map(_step_of, self.listed()), default=0)

    def draft(self, step: int, alone: bool) -> Path | None:
        """A folder to write into. Of several ranks that write `alone`, only the first gets one."""
        path = self._folder / f"partial-{step:09d}{'-alone' * alone}"
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            path.mkdir(exist_ok=not alone)
        except FileExistsError:
            return None
        return path

    def commit(self, draft: Path, manifest: dict[str, Any], known: Fingerprints) -> Path:
        """Turns a draft into a checkpoint, and deletes the oldest ones beyond `keep`.

        `known` are the checksums that the ranks have taken of their own files.
        """
        names = (path.relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file())
        files = {
            name: known.get(name) or fingerprint(draft / name) for name in sorted({*names, *known})
        }
        _write_manifest(draft, {**manifest, "files": files})
        final = self._folder / f"step-{manifest['step']:09d}"
        replaced = final.with_name(f"{final.name}-replaced")  # stays usable until `final` is back
        if final.exists():
            self._discard(replaced)
            final.rename(replaced)
        _sync_folder(draft)
        draft.rename(final)
        _sync_folder(self._folder)
        self._discard(replaced)
        for old in self.listed()[: -self._keep]:
            self._discard(old)
        if BEST in files:
            self._publish_best(final / BEST)
        return final

    def newest_good(
        self, ranks: Ranks, warn: Callable[[str], None]
    ) -> tuple[Path, dict[str, Any]] | None:
        """The newest checkpoint that passes its checksums, with its manifest.

        It is a collective, in which each rank checks a share of the files.
        """
        listed = ranks.run_on_rank0(self.listed)
        for path in reversed(listed):
            manifest, problem = ranks.run_on_rank0(partial(_manifest_or_problem, path))
            if not problem:
                mine = _file_problem(path, manifest, ranks.rank, ranks.size)
                problem = next(filter(None, ranks.gather(mine)), None)
            if not problem:
                return path, manifest
            warn(f"the checkpoint {path.name} is damaged ({problem}), so it is passed over")
        if listed:
            warn("no checkpoint can be used, so the run starts from the beginning")
        return None

    def tidy(self, resumed: Path | None) -> None:
        """Clears drafts. Checkpoints after the `resumed` one are damaged, and are kept renamed."""
        for path in self._folder.glob("partial-*"):
            shutil.rmtree(path, ignore_errors=True)
        listed = self.listed()
        for path in listed[listed.index(resumed) + 1 if resumed else 0 :]:
            aside = path.with_name(f"damaged-{path.name}")
            with contextlib.suppress(OSError):
                shutil.rmtree(aside, ignore_errors=True)
                path.rename(aside)

    def _publish_best(self, source: Path) -> None:
        # A copy and not a link: whoever overwrites it must not ruin the checkpoint.
        target = place_for_weights(self._run_dir / BEST, partial(load_file, source))
        with replacing(target, self._folder) as draft:
            shutil.copyfile(source, draft)
            with draft.open("r+b") as file:
                os.fsync(file.fileno())

    def _discard(self, path: Path) -> None:
        doomed = path.with_name(f"partial-old-{path.name}")  # so that half of one is never listed
        with contextlib.suppress(FileNotFoundError):
            path.rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)


def rank_file(rank: int) -> str:
    """The name of the file with what only that rank has."""
    return f"rank-{rank}.pt"


def _write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    stored = {"format": FORMAT, "checkpoint": to_plain(manifest)}
    with (folder / _MANIFEST).open("w") as file:
        json.dump({"crc32": _crc(stored), **stored}, file)
        file.flush()
        os.fsync(file.fileno())


def _read_manifest(folder: Path) -> dict[str, Any]:
    """Raises `ValueError` if it is damaged, and `AutopilotError` if it is of a later release."""
    stored = json.loads((folder / _MANIFEST).read_text())
    if not isinstance(stored, dict) or stored.pop("crc32", None) != _crc(stored):
        raise ValueError(f"{_MANIFEST} fails its checksum")
    if type(stored.get("format")) is not int or stored["format"] < 1:
        raise ValueError(f"{_MANIFEST} states no format")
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
        raise ValueError(f"'{where}' in {_MANIFEST} is missing or invalid") from None
    if read.step != _step_of(folder):
        raise ValueError(f"{_MANIFEST} is of step {read.step}")
    _check_file_list(read)
    return manifest


def _check_file_list(read: _Manifest) -> None:
    for path in map(PurePosixPath, read.files):
        if path.is_absolute() or ".." in path.parts:
            raise ValueError(f"{_MANIFEST} lists a file outside the checkpoint")
    needed = [TRAINING] if read.sharded or "weights" in read.rank_files else [TRAINING, MODEL]
    if read.rank_files:
        needed += [rank_file(rank) for rank in range(min(read.world_size, len(read.files) + 1))]
    if missing := [name for name in needed if name not in read.files]:
        raise ValueError(f"{_MANIFEST} does not list {missing[0]}")


def _crc(body: Any) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())


def _step_of(path: Path) -> int:
    return int(path.name.split("-")[1])


def _manifest_or_problem(path: Path) -> tuple[dict[str, Any], str | None]:
    try:
        return _read_manifest(path), None
    except AutopilotError:
        raise
    except Exception as error:
        return {}, _first_line(error)


def _file_problem(path: Path, manifest: dict[str, Any], rank: int, size: int) -> str | None:
    files = manifest["files"]
    largest_first = sorted(files, key=lambda name: -files[name].get("bytes", 0))
    try:
        for name in largest_first[rank::size]:
            if fingerprint(path / name) != files[name]:
                return f"{name} fails its checksum"
            if name.endswith(".pt"):
                load_file(path / name)  # mapped, so this reads little
        if manifest["sharded"] and not rank:
            from autopilot.state.sharded import read_index

            read_index(path)
    except pickle.UnpicklingError:
        return "it holds pickled objects that are not allowed to load"
    except Exception as error:
        return _first_line(error)
    return None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every system can sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
