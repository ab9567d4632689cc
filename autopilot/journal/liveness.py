"""Finds out whether a process is running in a run folder, without touching its lock."""

import contextlib
import errno
import os
import sys
from pathlib import Path

LOCK_FILE = ".lock"


def is_live(run_dir: Path) -> bool | None:
    """Whether a process holds the folder's lock. None where the file system cannot tell."""
    path = run_dir / LOCK_FILE
    try:
        if not path.is_file():
            return False
        # Closing any descriptor of the file would drop this process's own lock.
        if _is_open_here(path.stat()):
            return True
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return None
    try:
        if sys.platform == "win32":
            os.read(descriptor, 1)  # fails while another process has locked that byte
        else:
            os.lockf(descriptor, os.F_TEST, 0)
    except OSError as error:
        return True if error.errno in (errno.EACCES, errno.EAGAIN) else None
    finally:
        os.close(descriptor)
    return False


def _is_open_here(file: os.stat_result) -> bool:
    with contextlib.suppress(OSError):
        for entry in Path("/dev/fd").iterdir():
            with contextlib.suppress(OSError):
                if os.path.samestat(os.fstat(int(entry.name)), file):
                    return True
    return False
