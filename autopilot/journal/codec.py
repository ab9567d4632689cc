"""Turns a record into one line of JSON, and a line of any released format into a record.

Decoding checks the types inside a record, so that no reader further on trips over a damaged one.
Keys that it does not know are let through, since a later release may add some without a new format.
"""

import math
from dataclasses import fields
from functools import cache
from typing import Annotated, Any, get_type_hints

from orjson import OPT_APPEND_NEWLINE, dumps, loads
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from autopilot.engine.overrides import Scalar
from autopilot.errors import AutopilotError
from autopilot.journal.migrations import upgrade_facts, upgraded
from autopilot.records import (
    NON_FINITE,
    Decision,
    End,
    Note,
    Observation,
    Outcome,
    Record,
    Start,
    from_plain,
    to_plain,
)
from autopilot.redact import redact

FILE_NAME = "decisions.jsonl"
FORMAT = 3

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
    if type(kind) is not str or type(step) is not int or not 0 <= step <= _LAST_STEP:
        raise ValueError(f"its kind and step cannot be {kind!r:.40} and {step!r:.40}")
    if type(time) not in (float, int) or not 0 <= time <= _LAST_TIME:
        raise ValueError(f"its time cannot be {time!r:.40}")
    try:
        sum(metrics.values())
    except TypeError:
        metrics = {name: _number(name, value) for name, value in metrics.items()}
    facts = _facts(kind, data["facts"]) if "facts" in data else {}
    if facts:
        upgrade_facts(kind, facts)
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
    for name, value in values.items():
        _check_field(cls, name, value)
    return cls(**values)


_LAST_STEP = 2**53  # views hold steps as floats
_LAST_TIME = 1e11  # in the year 5138; later times overflow the calendar

_Step = Annotated[int, Field(ge=0, le=_LAST_STEP)]
_Count = Annotated[float, Field(ge=0)]
_NUMBER = (int, float)
_DISTANCES = ("distance", "reference_distance", "relative_distance")
_FACTS: dict[str, dict[str, tuple[type, ...]]] = {  # those that the code reads, by kind
    "step": dict.fromkeys(
        ("host_free", "device_free", "workers", "variance_leap", "update_gain"), _NUMBER
    )
    | {"lost_snapshots": (list,), "path": (dict,)},
    "test": dict.fromkeys(("slope", "paired_gain", *_DISTANCES), _NUMBER),
    "change": {**dict.fromkeys(_DISTANCES, _NUMBER), "reason": (str,)},
    "oom": {"rows": (int, type(None))},
    "hang": {"where": (str,), "seconds": _NUMBER},
    "no_updates": {"batches": (int,)},
    "data": {"fault": (str,), "dataset": (str,), "indices": (list,), "error": (str,)},
    "died": {"death": (str,), "error": (str,)},
    "failed": {
        "decision": (int,),
        "error": (str,),
        "lost_snapshots": (list,),
        "rewind_schedule": (bool,),
    },
    "aside": {"dropped_steps": (list,)},
}


class _Part(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)


class _Setup(_Part):
    parameters: _Count | None = None
    trainable: _Count = 0
    world_size: _Step | None = None
    total_steps: _Count | None = None


class _Policy(_Part):
    when: list[str | dict[str, Any]]
    if_: list[dict[str, Any]] = Field([], alias="if")
    do: list[str | Annotated[dict[str, dict[str, Any]], Field(min_length=1, max_length=1)]]


class _Config(_Part):
    """Only the shape, which no release changes. The names inside may be any release's."""

    policies: list[_Policy] = []
    clip_norm: Annotated[float, Field(gt=0)] | str | None = None
    dry_run: bool = False
    detectors: dict[str, dict[str, Any]] = {}


# The fields that are checked against more than their annotation.
_NARROWER: dict[str, Any] = {
    **dict.fromkeys(("step", "id", "decision"), _Step),
    **dict.fromkeys(("format", "rules"), Annotated[int, Field(ge=1)]),
    **dict.fromkeys(("restored_step", "policy"), _Step | None),
    "time": Annotated[float, Field(ge=0, le=_LAST_TIME)],
    "effects": dict[str, Scalar | list[Scalar]],
    "setup": _Setup,
    "config": _Config,
}


def _facts(kind: str, facts: Any) -> Any:
    """Decodes an observation's facts in place, and checks their types."""
    if type(facts) is not dict:
        raise ValueError(f"its facts cannot be {facts!r:.40}")
    types = _FACTS.get(kind, {})
    for name, value in facts.items():
        if types.get(name) != (str,):  # in words, "NaN" is no number
            facts[name] = from_plain(value)
        if name in types and not isinstance(facts[name], types[name]):
            raise ValueError(f"its fact {name} cannot be {value!r:.40}")
    return facts


@cache
def _adapter(cls: Any, name: str) -> TypeAdapter[Any]:
    return TypeAdapter(_NARROWER.get(name) or get_type_hints(cls)[name])


def _check_field(cls: Any, name: str, value: Any) -> None:
    try:
        _adapter(cls, name).validate_python(value, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        # pydantic also lists the member of a union that it tried.
        parts = (str(part) for part in first["loc"] if part != "str" and "-" not in str(part))
        place = ".".join([name, *parts])
        found = "is missing" if first["type"] == "missing" else f"cannot be {first['input']!r:.40}"
        raise ValueError(f"its {place} {found}") from None
