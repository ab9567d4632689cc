"""Creates the run folder and locks it, so that one live process at a time writes to it."""

import contextlib
import errno
import os
import re
import struct
import sys
import time
from itertools import count
from pathlib import Path

from autopilot.errors import AutopilotError
from autopilot.journal import FILE_NAME
from autopilot.journal.io import LOCK_FILE

DEFAULT_PARENT = "autopilot-runs"
_NAME_LENGTH = 60

_held: dict[Path, int] = {}  # the descriptor of each lock that this process holds


def claim(run_dir: str | os.PathLike[str] | None, resume: bool, name: str = "run") -> Path:
    """Creates and locks the folder. Nothing in a folder that is refused is touched.

    Without a `run_dir`, the new folder's name begins with `name`, which is the model's.
    """
    if run_dir is None and resume:
        raise AutopilotError("resume=True needs the run_dir to resume from")
    _reserve_standard_descriptors()
    try:
        folder = Path(_new_folder(name) if run_dir is None else run_dir).expanduser().resolve()
    except FileNotFoundError:
        raise AutopilotError(
            "the working directory has been deleted; change to another, or pass an absolute run_dir"
        ) from None
    busy = AutopilotError(f"{folder} is in use by a live run; close it, or choose another run_dir")
    if folder in _held:
        raise busy
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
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


def _new_folder(name: str) -> Path:
    stem = re.sub(r"\W", "", name)[:_NAME_LENGTH] + time.strftime("-%Y%m%d-%H%M%S")
    for number in count(1):
        folder = Path(DEFAULT_PARENT, stem if number == 1 else f"{stem}-{number}")
        try:
            folder.mkdir(parents=True)
        except OSError:  # `claim` names any cause other than a name that is taken
            if folder.exists():
                continue
        break
    return folder


def _reserve_standard_descriptors() -> None:
    """In a daemon that has closed stderr, the next file opened would get all that is printed."""
    with contextlib.suppress(OSError):
        while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(descriptor, True)
        os.close(descriptor)


def _lock(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        elif not _lock_open_file(descriptor):
            import fcntl

            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # some cluster file systems have no locks at all
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True


def _lock_open_file(descriptor: int) -> bool:
    """Takes Linux's kind of lock that belongs to the descriptor. False where there is none.

    A process loses a `lockf` lock when it closes any descriptor of the file, as a backup of the
    folder does. The two kinds exclude each other.
    """
    if sys.platform != "linux":
        return False
    import fcntl

    whole_file = struct.pack("h", fcntl.F_WRLCK).ljust(64, b"\0")  # a `struct flock`
    try:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, whole_file)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    return True


def _release_all() -> None:
    for folder in list(_held):
        with contextlib.suppress(OSError):
            release(folder)


# A forked child shares the locks, and a killed run's loader workers must not keep them.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_all)
