"""The folder of checkpoints. One appears whole or not at all, and is checked before it is used."""

import contextlib
import json
import os
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autopilot.core.errors import AutopilotError
from autopilot.core.plain import from_plain, to_plain

FORMAT = 1
BEST = "best.pt"
_MANIFEST = "manifest.json"


class Shelf:
    def __init__(self, run_dir: Path, keep: int) -> None:
        self.run_dir = run_dir
        self._folder = run_dir / "checkpoints"
        self._keep = keep

    def listed(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self._folder.glob("step-*") if path.name[5:].isdigit()]
        return sorted(found, key=lambda path: int(path.name[5:]))

    def draft(self, step: int) -> Path:
        path = self._folder / f"partial-{step:09d}"
        path.mkdir(parents=True, exist_ok=True)
        return path

    def clear_drafts(self) -> None:
        for path in self._folder.glob("partial-*"):
            shutil.rmtree(path, ignore_errors=True)

    def commit(self, draft: Path, manifest: dict[str, Any]) -> Path:
        files = {
            path.relative_to(draft).as_posix(): _fingerprint(path)
            for path in sorted(draft.rglob("*"))
            if path.is_file()
        }
        body = to_plain({**manifest, "files": files})
        with (draft / _MANIFEST).open("w") as file:
            json.dump({"format": FORMAT, "crc32": _crc(body), "checkpoint": body}, file)
            file.flush()
            os.fsync(file.fileno())
        final = self._folder / f"step-{manifest['step']:09d}"
        if final.exists():
            self._discard(final)
        draft.rename(final)
        _sync_folder(self._folder)
        if BEST in files:
            link(final / BEST, self.run_dir / f"{BEST}.partial")
            (self.run_dir / f"{BEST}.partial").replace(self.run_dir / BEST)
            (self.run_dir / f"{BEST}.partial").unlink(missing_ok=True)  # if they were one file
        for old in self.listed()[: -self._keep]:
            self._discard(old)
        return final

    def newest_good(self, warn: Callable[[str], None]) -> tuple[Path, dict[str, Any]] | None:
        for path in reversed(self.listed()):
            try:
                return path, _verified(path)
            except (OSError, ValueError, KeyError, TypeError) as error:
                warn(f"the checkpoint {path.name} is damaged ({error}), so it is passed over")
        return None

    def set_aside_after(self, step: int) -> None:
        """Checkpoints newer than the one resumed from are damaged. They are kept, renamed."""
        for path in self.listed():
            if int(path.name[5:]) > step:
                with contextlib.suppress(OSError):
                    shutil.rmtree(path.with_name(f"damaged-{path.name}"), ignore_errors=True)
                    path.rename(path.with_name(f"damaged-{path.name}"))

    def _discard(self, path: Path) -> None:
        doomed = path.with_name(f"partial-old-{path.name}")  # so that half of one is never listed
        path.rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)


def link(source: Path, target: Path) -> None:
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _verified(path: Path) -> dict[str, Any]:
    stored = json.loads((path / _MANIFEST).read_text())
    if stored["format"] > FORMAT:
        raise AutopilotError(
            f"{path} has format {stored['format']} and this release reads up to {FORMAT}: "
            "upgrade torch-autopilot"
        )
    body = stored["checkpoint"]
    if _crc(body) != stored["crc32"]:
        raise ValueError(f"{_MANIFEST} fails its checksum")
    for name, fingerprint in body["files"].items():
        if _fingerprint(path / name) != fingerprint:
            raise ValueError(f"{name} fails its checksum")
    manifest: dict[str, Any] = from_plain(body)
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
    with contextlib.suppress(OSError):  # not every system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
