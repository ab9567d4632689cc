"""The folder that holds a run's checkpoints."""

import contextlib
import json
import os
import pickle
import re
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autopilot.core.errors import AutopilotError
from autopilot.core.json_numbers import from_plain, to_plain
from autopilot.training.checkpoints import rank_files
from autopilot.training.serialization import load_file

FORMAT = 1
MODEL = "model.pt"
TRAINING = "training.pt"
BEST = "best.pt"
_MANIFEST = "manifest.json"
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

    def draft(self, step: int, alone: bool) -> Path | None:
        """A folder to write into. Of several ranks that write `alone`, only the first gets one."""
        path = self._folder / f"partial-{step:09d}{'-alone' * alone}"
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            path.mkdir(exist_ok=not alone)
        except FileExistsError:
            return None
        return path

    def commit(self, draft: Path, manifest: dict[str, Any]) -> Path:
        """Turns a draft into a checkpoint, and deletes the oldest ones beyond `keep`."""
        files = {
            path.relative_to(draft).as_posix(): _fingerprint(path)
            for path in sorted(draft.rglob("*"))
            if path.is_file()
        }
        stored = {"format": FORMAT, "checkpoint": to_plain({**manifest, "files": files})}
        with (draft / _MANIFEST).open("w") as file:
            json.dump({"crc32": _crc(stored), **stored}, file)
            file.flush()
            os.fsync(file.fileno())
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

    def newest_good(self, warn: Callable[[str], None]) -> tuple[Path, dict[str, Any]] | None:
        """The newest checkpoint that passes its checksums, with its manifest."""
        listed = self.listed()
        for path in reversed(listed):
            try:
                return path, _verified(path)
            except AutopilotError:
                raise
            except pickle.UnpicklingError:
                problem = "it holds pickled objects that are not allowed to load"
            except Exception as error:
                problem = str(error).partition("\n")[0]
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


def _verified(path: Path) -> dict[str, Any]:
    stored = json.loads((path / _MANIFEST).read_text())
    if not isinstance(stored, dict) or stored.pop("crc32", None) != _crc(stored):
        raise ValueError(f"{_MANIFEST} fails its checksum")
    if stored["format"] > FORMAT:
        raise AutopilotError(
            f"{path} has format {stored['format']} and this release reads up to {FORMAT}: "
            "upgrade torch-autopilot"
        )
    manifest: dict[str, Any] = from_plain(stored["checkpoint"])
    for name, fingerprint in manifest["files"].items():
        if _fingerprint(path / name) != fingerprint:
            raise ValueError(f"{name} fails its checksum")
        if name in (MODEL, TRAINING, BEST) or rank_files.FILE_NAME.fullmatch(name):
            load_file(path / name)  # mapped, so this reads little
    if manifest["sharded"]:
        from autopilot.training.checkpoints.sharded import read_index

        read_index(path)
    return manifest


def _crc(body: Any) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())


def _fingerprint(path: Path) -> dict[str, int]:
    crc = size = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            crc, size = zlib.crc32(chunk, crc), size + len(chunk)
    return {"bytes": size, "crc32": crc}


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every system can sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
