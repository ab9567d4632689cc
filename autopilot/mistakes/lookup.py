"""Finds the line of the user's script that a mistake is on."""

import inspect
import os
import sysconfig
from pathlib import Path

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
