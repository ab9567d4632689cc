"""The detectors and actions that a config can name."""

from typing import TYPE_CHECKING, Any, TypeVar

from autopilot.errors import AutopilotError

if TYPE_CHECKING:
    from autopilot.engine.actions import Action
    from autopilot.engine.detectors.base import Detector

DETECTORS: "dict[str, type[Detector]]" = {}
ACTIONS: "dict[str, type[Action]]" = {}

Registered = TypeVar("Registered", bound=type[Any])


def register(cls: Registered) -> Registered:
    """Makes a `Detector` or `Action` subclass usable from YAML under its `name`."""
    table = getattr(cls, "_registry", None) if isinstance(cls, type) else None
    if table is None:
        raise AutopilotError(f"{cls!r} is neither an autopilot.Detector nor an autopilot.Action")
    name = getattr(cls, "name", None)
    if not isinstance(name, str) or not name.isidentifier() or name != name.lower():
        raise AutopilotError(f'{cls.__name__} needs a lower-case name, as in `name = "my_rule"`')
    taken = table.get(name)
    # The same class may come again, as when a notebook cell is run twice.
    again = taken and (taken.__module__, taken.__qualname__) == (cls.__module__, cls.__qualname__)
    if taken and not again:
        raise AutopilotError(f"the name '{name}' is taken by {taken.__module__}.{taken.__name__}")
    table[name] = cls
    return cls


def is_built_in(cls: type[Any]) -> bool:
    return cls.__module__.startswith("autopilot.")
