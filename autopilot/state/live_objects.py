"""Finds the objects of a class that the script holds, and did not hand to autopilot."""

import gc
from typing import TypeVar

T = TypeVar("T")


def live_instances(kind: type[T]) -> list[T]:
    """Every object of this class in the process. It takes tens of milliseconds, so ask rarely."""
    kinds, pending = set(), [kind]
    while pending:
        kinds.add(subclass := pending.pop())
        pending += subclass.__subclasses__()
    return [item for item in gc.get_objects() if type(item) in kinds]
