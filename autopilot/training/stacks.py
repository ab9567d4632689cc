"""Reads what a thread is doing from its stack."""

import sys
import threading
import traceback
from pathlib import Path
from types import FrameType

from autopilot.core.redact import redact
from autopilot.torch_utils import compat

_PACKAGE = f"{Path(__file__).parents[1].as_posix()}/"
# Long and silent, but working; or waiting for a person.
_SAVING: tuple[str, ...] = ("torch/serialization.py", "torch/distributed/checkpoint/")
_SAVING += (
    "safetensors/",
    "autopilot/training/checkpoints/",
    "autopilot/training/serialization.py",
)
_BUSY = (*compat.COMPILER_FILES, "/bdb.py", "/pydevd")
# The innermost match names the wait.
_PLACES = (
    ("torch/distributed/distributed_c10d.py", "collective"),
    ("torch/utils/data/", "data"),
    ("torchdata/", "data"),
    ("torch/autograd/", "backward"),
    # On a GPU `backward` returns at once, and the host waits for it in our read of the metrics.
    ("autopilot/training/metric_buffer.py", "backward"),
    ("torch/optim/", "update"),
)


def frames_of(thread: int) -> list[FrameType]:
    """The stack of a thread, innermost frame first."""
    frame = sys._current_frames().get(thread)
    return [frame for frame, _ in traceback.walk_stack(frame)] if frame else []


def _files(frames: list[FrameType]) -> list[str]:
    return [frame.f_code.co_filename.replace("\\", "/") for frame in frames]


def is_saving(frames: list[FrameType]) -> bool:
    return any(part in file for file in _files(frames) for part in _SAVING)


def is_excused(frames: list[FrameType]) -> bool:
    """Whether the thread is compiling, saving, in a debugger, or idle at a shell's prompt."""
    files = _files(frames)
    if place(frames) == "collective":  # only the rank that it waits for knows if that is work
        return False
    if is_saving(frames) or any(part in file for file in files for part in _BUSY):
        return True
    in_shell = any("/IPython/" in file or "/ipykernel/" in file for file in files)
    return not frames or (in_shell and all(f.f_code.co_name != "run_code" for f in frames))


def forward_mark(frames: list[FrameType]) -> tuple[int, ...] | None:
    """Changes while forward passes or imports make progress, and is None outside them."""
    calls = [f for f in frames if f.f_code.co_name in (compat.MODULE_CALL_FRAME, "_find_and_load")]
    return tuple(hash((id(f), f.f_lasti)) for f in frames) if calls else None


def place(frames: list[FrameType]) -> str | None:
    """The part of a step that the stack is in, such as "data" or "backward"."""
    for file, frame in zip(_files(frames), frames, strict=True):
        for part, name in _PLACES:
            if part in file:
                return name
        if "torch/nn/parallel/" in file and frame.f_code.co_name != "forward":
            return "collective"
        if frame.f_code.co_name == compat.MODULE_CALL_FRAME:
            return "forward"
    return None


def user_line(frames: list[FrameType]) -> str:
    """The innermost line that is not a library's."""
    library = ("site-packages", "dist-packages", "/lib/python", "<frozen")
    for file, frame in zip(_files(frames), frames, strict=True):
        if not any(part in file for part in library) and not file.startswith(_PACKAGE):
            return f"{file}:{frame.f_lineno} in {frame.f_code.co_name}"
    return ""


def dump_all() -> str:
    """Every thread's stack, as text, without the credentials that a source line may hold."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    stacks = "\n".join(
        f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in sys._current_frames().items()
    )
    return redact(stacks)
