"""The detectors and actions that a config can name."""

from typing import Any, TypeVar

from autopilot.engine.actions.base import Action
from autopilot.engine.detectors.base import Detector
from autopilot.engine.migrations import FIRST_RELEASE_DETECTORS
from autopilot.errors import AutopilotError

DETECTORS: dict[str, type[Detector]] = {}
ACTIONS: dict[str, type[Action]] = {}

Registered = TypeVar("Registered", bound=type[Any])


def register(cls: Registered) -> Registered:
    """Makes a `Detector` or `Action` subclass usable from YAML under its `name`."""
    if not (isinstance(cls, type) and issubclass(cls, Detector | Action)):
        raise AutopilotError(f"{cls!r} is neither an autopilot.Detector nor an autopilot.Action")
    table: dict[str, Any] = DETECTORS if issubclass(cls, Detector) else ACTIONS
    name = getattr(cls, "name", None)
    if not isinstance(name, str) or not name.isidentifier() or name != name.lower():
        raise AutopilotError(f'{cls.__name__} needs a lower-case name, as in `name = "my_rule"`')
    taken = table.get(name)
    # The same class may come again, as when a notebook cell is run twice.
    again = taken and (taken.__module__, taken.__qualname__) == (cls.__module__, cls.__qualname__)
    # A name that only a later release took may be in use in older programs, and stays theirs.
    added_later = table is DETECTORS and name not in FIRST_RELEASE_DETECTORS
    if taken and not again and not (added_later and is_built_in(taken)):
        raise AutopilotError(f"the name '{name}' is taken by {taken.__module__}.{taken.__name__}")
    table[name] = cls
    return cls


def is_built_in(cls: type[Any]) -> bool:
    return cls.__module__.startswith("autopilot.")
