"""Finds what a model's own code can change outside its modules, so that a probe can undo it."""

import dis
import inspect
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

from torch import nn

from autopilot.diagnostics.sandbox import preserve_contents
from autopilot.mistakes.lookup import is_users_class, is_users_module


def preserve_outer_state(model: nn.Module, undo: ExitStack) -> bool:
    """Registers callbacks on `undo` that restore what the user's modules hold or name.

    Returns False if a pass could change something that they would not restore.
    """
    modules = list(model.modules())
    classes = set(filter(is_users_class, {k for module in modules for k in type(module).__mro__}))
    values = [value for owner in (*modules, *classes) for value in vars(owner).values()]
    names: set[str] = set()  # of the attributes and variables in that code
    named: list[Any] = []
    followed: set[FunctionType] = set()
    for value in values:  # it grows by what each function names, such as its helpers
        if (function := _users_function(value)) is None or function in followed:
            continue
        if _assigns_outer_variable(function):
            return False
        followed.add(function)
        own = {name for code in _with_nested(function.__code__) for name in code.co_names}
        outer = [function.__globals__[name] for name in own if name in function.__globals__]
        outer += [cell.cell_contents for cell in function.__closure__ or ()]
        names |= own
        named += outer
        values += outer

    theirs = set(filter(is_users_class, set(map(type, values))))
    holders = theirs | {Namespace, SimpleNamespace}
    objects = [v for v in values if type(v) in holders and hasattr(v, "__dict__")]
    classes |= theirs | {v for v in named if isinstance(v, type) and is_users_class(v)}
    for owner in (*classes, *filter(is_users_module, named), *followed):
        for name in names & vars(owner).keys():
            named.append(vars(owner)[name])
            undo.callback(_reassign, owner, name, named[-1])
    return preserve_contents([*modules, *objects, dict(enumerate(named))], undo)


def _users_function(value: Any) -> FunctionType | None:
    """The user's function behind a method or a decorator, if there is one."""
    if inspect.ismethod(value) or type(value) in (staticmethod, classmethod):
        value = value.__func__
    while inspect.isfunction(value):
        if is_users_module(sys.modules.get(value.__globals__.get("__name__", ""))):
            return value
        value = vars(value).get("__wrapped__")
    return None


def _assigns_outer_variable(function: FunctionType) -> bool:
    """Whether it assigns to a `global` or a `nonlocal`."""
    return any(
        step.opname == "STORE_GLOBAL"
        or (step.opname == "STORE_DEREF" and step.argval in function.__code__.co_freevars)
        for code in _with_nested(function.__code__)
        for step in dis.get_instructions(code)
    )


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _reassign(owner: Any, name: str, value: Any) -> None:
    if vars(owner).get(name) is not value:
        setattr(owner, name, value)
