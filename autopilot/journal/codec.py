"""Turns a record into one line of JSON, and a line of any released format into a record."""

import math
from dataclasses import fields
from typing import Any

from orjson import OPT_APPEND_NEWLINE, dumps, loads

from autopilot.core.errors import AutopilotError
from autopilot.core.json_numbers import NON_FINITE, from_plain, to_plain
from autopilot.core.records import Decision, End, Note, Observation, Outcome, Record, Start
from autopilot.core.redact import redact
from autopilot.journal.migrations import upgraded
from autopilot.journal.type_checks import LAST_STEP, LAST_TIME, check_facts, check_fields

FILE_NAME = "decisions.jsonl"
FORMAT = 2
ROUTINE_KINDS = ("step", "aside")  # the observations that are written in batches

_TYPES: dict[str, type[Record]] = {
    cls.__name__.lower(): cls for cls in (Start, Observation, Decision, Outcome, Note, End)
}
_FIELDS = {cls: [field.name for field in fields(cls)] for cls in _TYPES.values()}
_MAY_HOLD_NON_FINITE = {"evidence", "guard_inputs", "effects", "engine"}


class JournalError(AutopilotError):
    """A journal that is missing, damaged or from a newer release."""


def encode(record: Record) -> bytes:
    line = {"type": type(record).__name__.lower()}
    line.update({name: _storable(getattr(record, name)) for name in _FIELDS[type(record)]})
    return dumps(line, str, OPT_APPEND_NEWLINE)


def encode_step(seen: Observation) -> bytes:
    """A quicker `encode` for an observation of the kind `step`."""
    metrics = seen.metrics
    line = {
        "type": "observation",
        "kind": "step",
        "step": seen.step,
        "time": seen.time,
        "metrics": metrics if math.isfinite(sum(metrics.values())) else to_plain(metrics),
    }
    if seen.facts:
        line["facts"] = _storable(seen.facts)
    try:
        return dumps(line, str, OPT_APPEND_NEWLINE)
    except TypeError:  # a metric's name is not UTF-8, which the general way repairs
        return encode(seen)


def _storable(value: Any) -> Any:
    if isinstance(value, str):
        return _utf8(redact(value))
    if isinstance(value, int) and abs(value) >= 2**63:  # more than orjson writes
        return float(value) if abs(value) < 1e308 else str(value)
    if isinstance(value, dict):
        return {_utf8(str(key)): _storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(item) for item in value]
    return to_plain(value)


def _utf8(text: str) -> str:
    """Replaces lone surrogates, which come from file names that are not UTF-8."""
    return text.encode(errors="replace").decode()


def decode(line: bytes) -> Record:
    """The record on a line. Raises ValueError, with the cause, where the line is damaged."""
    data = loads(line)
    try:
        return _observation(data) if data["type"] == "observation" else _other_record(data)
    except KeyError as error:
        raise ValueError(f"missing or unknown {error}") from None
    except (TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"it has the wrong shape: {error}") from None


def _observation(data: dict[str, Any]) -> Observation:
    """Decodes an observation. Nearly every line is one, so its checks are inlined for speed."""
    kind, step, time, metrics = data["kind"], data["step"], data["time"], data["metrics"]
    if type(kind) is not str or type(step) is not int or not 0 <= step <= LAST_STEP:
        raise ValueError(f"its kind and step cannot be {kind!r:.40} and {step!r:.40}")
    if type(time) not in (float, int) or not 0 <= time <= LAST_TIME:
        raise ValueError(f"its time cannot be {time!r:.40}")
    try:
        sum(metrics.values())
    except TypeError:
        metrics = {name: _number(name, value) for name, value in metrics.items()}
    facts = check_facts(kind, from_plain(data["facts"])) if "facts" in data else {}
    return Observation(kind, step, time + 0.0, metrics, facts)  # type: ignore[arg-type]


def _number(name: str, value: Any) -> float:
    number = NON_FINITE.get(value, value) if isinstance(value, str) else value
    if not isinstance(number, int | float):
        raise ValueError(f"its metric {name!r:.40} cannot be {value!r:.40}")
    return number


def _other_record(data: dict[str, Any]) -> Record:
    cls = _TYPES[data["type"]]
    if cls is Start and type(data["format"]) is int and data["format"] > FORMAT:
        raise JournalError(
            f"the journal has format {data['format']} and this release reads up to {FORMAT}: "
            "upgrade torch-autopilot"
        )
    values = {
        name: from_plain(data[name]) if name in _MAY_HOLD_NON_FINITE else data[name]
        for name in _FIELDS[cls]
        if name in data
    }
    values = upgraded(cls, values)
    check_fields(cls, values)
    return cls(**values)
