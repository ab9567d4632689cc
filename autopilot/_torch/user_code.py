"""Tells the user's code from installed packages, and finds the line that a call comes from."""

import inspect
import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType

# Packages that only pass the user's call on to torch.
_GO_BETWEENS = frozenset({"autopilot", "torch", "accelerate", "contextlib"})
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def user_line() -> str | None:
    """The user's `file:line` that made the running call. It is None if a trainer made it."""
    frame = inspect.currentframe()
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _GO_BETWEENS:
        frame = frame.f_back
    return frame and source_line(frame.f_code.co_filename, frame.f_lineno)


def is_users_module(module: object) -> bool:
    """Whether it is the script, or another module that is not installed."""
    if type(module) is not ModuleType:  # a lazy one would import on being asked
        return False
    name, file = module.__name__, str(vars(module).get("__file__") or _INSTALLED[0])
    is_own = name.partition(".")[0] not in _GO_BETWEENS and not file.startswith(_INSTALLED)
    return is_own or name == "__main__"


def with_nested(code: CodeType) -> Iterator[CodeType]:
    """This code, and that of the functions and classes that it defines."""
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from with_nested(constant)


def source_line(file: str, line: int) -> str | None:
    """`file:line`, relative to the working directory. It is None for an installed package."""
    if file.startswith(_INSTALLED):
        return None
    return f"{file.removeprefix(f'{Path.cwd()}{os.sep}')}:{line}"
