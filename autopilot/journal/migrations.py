"""Brings the fields of a record from any released format into today's.

Format 2 only added fields (`Start.rules`; a decision's `policy`, `guard_inputs` and `effects`), and
their defaults are right for format 1. `Start.format` keeps the number that was written.
"""

from typing import Any

from autopilot.core.records import Decision, Record, Start
from autopilot.core.state import StateError, migrate


def upgraded(cls: type[Record], values: dict[str, Any]) -> dict[str, Any]:
    """A record's fields in today's format. A damaged engine state raises ValueError."""
    if cls is Start and values.get("engine") is not None:
        try:
            values["engine"] = migrate(values["engine"])
        except StateError as error:
            raise ValueError(str(error)) from None
    elif cls is Decision:
        # These come from users' detectors and actions, and were written as they were given.
        values["message"] = str(values["message"])
        if isinstance(values.get("advice"), str):
            values["advice"] = [values["advice"]]
        for name in ("advice", "changes"):
            if isinstance(values.get(name), list):
                values[name] = [str(item) for item in values[name]]
    return values
