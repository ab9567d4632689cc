"""Brings the fields of a record from any released format into today's.

Format 2 only added fields (`Start.rules`; a decision's `policy`, `guard_inputs` and `effects`), and
their defaults are right for format 1. `Start.format` keeps the number that was written.
Format 3 has fields for what earlier ones said only in words, which are read here alone,
and renames the fact `parted`.
"""

from typing import Any

from autopilot.engine.state import StateError, migrate
from autopilot.records import Decision, Note, Record, Start

_WEIGHTS_NOTE = "the weights that the run ended with are in "
_RESTORE_ERRORS = ("restoring a snapshot failed", "rollback failed", "restore_best failed")
_TRACE_ADVICE = "Hooks are on"  # it only repeats the diagnosis's `watching_until`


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
        _drop_trace_advice(values.get("evidence"))
    elif cls is Note and str(values["message"]).startswith(_WEIGHTS_NOTE):
        values.setdefault("weights_file", str(values["message"]).removeprefix(_WEIGHTS_NOTE))
    return values


def upgrade_facts(kind: str, facts: dict[str, Any]) -> None:
    """Brings an observation's facts into today's format."""
    if "parted" in facts:
        facts["replicas_differ"] = facts.pop("parted")
    if kind == "failed" and facts.get("error", "").startswith(_RESTORE_ERRORS):
        facts.setdefault("of_restore", True)


def _drop_trace_advice(evidence: Any) -> None:
    match evidence:
        case {"diagnosis": {"advice": list(advice), "watching_until": _}}:
            advice[:] = [line for line in advice if not str(line).startswith(_TRACE_ADVICE)]
