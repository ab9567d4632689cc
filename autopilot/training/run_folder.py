"""Creates the run folder and locks it, so that one live process at a time writes to it."""

import errno
import os
import sys
import time
import uuid
from pathlib import Path

from autopilot.core.errors import AutopilotError
from autopilot.journal import FILE_NAME

_held: dict[Path, int] = {}  # a process's own locks never stop it, so they are listed here


def claim(run_dir: str | os.PathLike[str] | None, resume: bool) -> Path:
    """Creates and locks the folder. Nothing in a folder that is refused is touched."""
    if run_dir is None:
        if resume:
            raise AutopilotError("resume=True needs the run_dir to resume from")
        run_dir = Path("autopilot-runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}")
    folder = Path(run_dir).expanduser().resolve()
    busy = AutopilotError(f"{folder} is in use by a live run; close it, or choose another run_dir")
    if folder in _held:
        raise busy
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise AutopilotError(f"cannot use {folder} as the run folder: {error.strerror}") from None
    _held[folder] = descriptor
    if not _lock(descriptor):
        release(folder)
        raise busy
    if not resume and ((folder / FILE_NAME).exists() or any(folder.glob("checkpoints/step-*"))):
        release(folder)
        raise AutopilotError(
            f"{folder} already holds a run; pass resume=True to go on with it, or another run_dir"
        )
    return folder


def release(folder: Path) -> None:
    if folder in _held:
        os.close(_held.pop(folder))


def _lock(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            # Unlike flock, this is not inherited: a killed run's loader workers cannot keep it.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # some cluster file systems have no locks at all
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True
