"""Finds what the checks need to name a mistake: the user's line, and objects we were not given."""

import gc
import inspect
import os
import sysconfig
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

# Packages that only pass the user's call on to torch.
_GO_BETWEENS = frozenset({"autopilot", "torch", "accelerate", "contextlib"})
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def user_line() -> str | None:
    """The user's `file:line` that made the running call. It is None if a trainer made it."""
    frame = inspect.currentframe()
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _GO_BETWEENS:
        frame = frame.f_back
    return frame and source_line(frame.f_code.co_filename, frame.f_lineno)


def source_line(file: str, line: int) -> str | None:
    """`file:line`, relative to the working directory. It is None for an installed package."""
    if file.startswith(_INSTALLED):
        return None
    return f"{file.removeprefix(f'{Path.cwd()}{os.sep}')}:{line}"


def live_instances(kind: type[T]) -> list[T]:
    """Every object of this class in the process. It takes tens of milliseconds, so ask rarely."""
    kinds, pending = set(), [kind]
    while pending:
        kinds.add(subclass := pending.pop())
        pending += subclass.__subclasses__()
    return [item for item in gc.get_objects() if type(item) in kinds]
