"""The folder that holds a run's checkpoints."""

import contextlib
import os
import pickle
import re
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from autopilot.core.errors import AutopilotError
from autopilot.training.checkpoints.manifest import (
    BEST,
    Fingerprints,
    fingerprint,
    read_manifest,
    write_manifest,
)
from autopilot.training.distributed.ranks import Ranks
from autopilot.training.serialization import load_file

_NAME = re.compile(r"step-(\d+)(-replaced)?")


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
        names = filter(None, (_NAME.fullmatch(path.name) for path in self._folder.glob("step-*")))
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
        write_manifest(draft, {**manifest, "files": files})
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
        partial = self._folder / f"partial-{BEST}"
        try:
            shutil.copyfile(source, partial)
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            partial.replace(self._run_dir / BEST)
        finally:
            partial.unlink(missing_ok=True)

    def _discard(self, path: Path) -> None:
        doomed = path.with_name(f"partial-old-{path.name}")  # so that half of one is never listed
        with contextlib.suppress(FileNotFoundError):
            path.rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)


def _step_of(path: Path) -> int:
    return int(path.name.split("-")[1])


def _manifest_or_problem(path: Path) -> tuple[dict[str, Any], str | None]:
    try:
        return read_manifest(path, _step_of(path)), None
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
            from autopilot.training.checkpoints.sharded import read_index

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
