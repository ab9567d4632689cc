"""The failures, as a job meets them. The environment says which, and a file that it has struck."""

import ctypes
import os
import resource
import signal
import threading
from pathlib import Path

FAULT = os.environ.get("FAULT", "")
STEP = 45  # in the third epoch on one rank, and the fifth on two
SAMPLE = 123
RANKS = int(os.environ.get("WORLD_SIZE", 1))
# The last rank meets the fault, but only the first writes checkpoints.
IS_STRUCK = int(os.environ.get("RANK", 0)) == (0 if FAULT == "killed_while_saving" else RANKS - 1)

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _first_time() -> bool:
    try:
        Path("struck").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _die_in_the_next_large_write() -> None:
    """The kernel kills the process in the middle of its next checkpoint. A journal is smaller."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))


def _ctrl_c() -> None:
    """An operator signals the launcher, which passes it on."""
    os.kill(os.getppid(), signal.SIGINT)
    threading.Event().wait()


def _cuda_error() -> None:
    raise RuntimeError("CUDA error: uncorrectable ECC error encountered")


def _stale_mount() -> None:
    raise OSError(116, "Stale file handle", "/mnt/shared/metrics.csv")


_ONCE_AT_A_STEP = {
    "sigkill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "segfault": lambda: ctypes.string_at(0),
    "cuda_error": _cuda_error,
    "stale_mount": _stale_mount,
    "deadlock": lambda: threading.Event().wait(),
    "frozen": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "killed_while_saving": _die_in_the_next_large_write,
    "ctrl_c": _ctrl_c,
}


def before_step(done: int) -> None:
    if done != STEP or not IS_STRUCK:
        return
    if FAULT == "bug":
        raise KeyError("warmup_steps")
    if FAULT in _ONCE_AT_A_STEP and _first_time():
        _ONCE_AT_A_STEP[FAULT]()


def read(index: int, values):
    """A sample's values, as a loader's worker gets them from storage."""
    if FAULT == "broken_dataset" and index % 20 == 0:
        raise OSError("image file is truncated")
    if index != SAMPLE:
        return values
    if FAULT == "corrupt_sample" or (FAULT == "flaky_read" and _first_time()):
        raise OSError("image file is truncated")
    if FAULT == "worker_killed" and _first_time():
        os.kill(os.getpid(), signal.SIGKILL)
    if FAULT == "worker_hung" and _first_time():
        threading.Event().wait()
    return values / 0 * 0 if FAULT == "nan_sample" else values


def after_training() -> None:
    if FAULT == "last_line":
        Path("no such folder/model.pt").write_bytes(b"")
