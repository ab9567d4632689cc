"""Finds the objects of a class that the script holds, and did not hand to autopilot."""

import gc
from typing import TypeVar

T = TypeVar("T")


def live_instances(*classes: type[T]) -> list[T]:
    """Every object of these classes. It takes tens of milliseconds, so ask rarely."""
    kinds, pending = set(), list(classes)
    while pending:
        kinds.add(subclass := pending.pop())
        pending += subclass.__subclasses__()
    return [item for item in gc.get_objects() if type(item) in kinds]
