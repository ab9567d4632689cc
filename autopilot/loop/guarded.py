"""Which open run guards which optimizer."""

import weakref
from typing import TYPE_CHECKING

from torch.optim import Optimizer

from autopilot._torch.wrappers import members_of

if TYPE_CHECKING:
    from autopilot.loop.update import UpdatePath

# Weak on both sides, since only the optimizer's hooks may keep a run alive.
_guards: "weakref.WeakKeyDictionary[Optimizer, weakref.ref[UpdatePath]]" = (
    weakref.WeakKeyDictionary()
)


def guards_of(optimizer: Optimizer) -> list["UpdatePath"]:
    """The open runs that guard this optimizer, or a member of it."""
    held = (_guards[one] for one in members_of(optimizer) if one in _guards)
    return [guard for reference in held if (guard := reference())]


def add_guard(optimizer: Optimizer, guard: "UpdatePath") -> None:
    _guards.update(dict.fromkeys(members_of(optimizer), weakref.ref(guard)))


def remove_guard(optimizer: Optimizer) -> None:
    for member in members_of(optimizer):
        _guards.pop(member, None)
