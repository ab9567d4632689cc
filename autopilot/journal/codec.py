"""One record to one line of JSON, and back."""

import math
from dataclasses import fields
from types import UnionType
from typing import Any

import orjson

from autopilot.core.errors import AutopilotError
from autopilot.core.json_numbers import NON_FINITE, from_plain, to_plain
from autopilot.core.records import Decision, End, Note, Observation, Outcome, Record, Start
from autopilot.core.redact import redact

FILE_NAME = "decisions.jsonl"
FORMAT = 1

_TYPES: dict[str, type[Record]] = {
    cls.__name__.lower(): cls for cls in (Start, Observation, Decision, Outcome, Note, End)
}
_FIELDS = {cls: [field.name for field in fields(cls)] for cls in _TYPES.values()}
_FIELD_TYPES: dict[str, type | UnionType] = {
    **dict.fromkeys(("id", "step", "decision"), int),
    **dict.fromkeys(("version", "run_id", "detector", "verdict", "topic", "status"), str),
    **dict.fromkeys(("intervention", "dry_run", "gave_up"), bool),
    **dict.fromkeys(("config", "setup", "evidence"), dict),
    **dict.fromkeys(("actions", "changes"), list),
    "advice": list | str,  # as a user's detector gave it
    "time": int | float,
    "restored_step": int | None,
    "engine": dict | None,
}
_NUMERIC_FIELDS = {"metrics", "facts", "evidence", "engine"}


class JournalError(AutopilotError):
    """A journal that is missing, damaged or from a newer release."""


def encode(record: Record) -> bytes:
    if type(record) is Observation and record.kind == "step":
        metrics = record.metrics
        line = {
            "type": "observation",
            "kind": "step",
            "step": record.step,
            "time": record.time,
            "metrics": metrics if math.isfinite(sum(metrics.values())) else to_plain(metrics),
        }
        if record.facts:
            line["facts"] = _storable(record.facts)
        try:
            return orjson.dumps(line, default=str, option=orjson.OPT_APPEND_NEWLINE)
        except TypeError:
            pass  # a metric's name is not UTF-8, which the slower way mends
    line = {"type": type(record).__name__.lower()}
    line.update({name: _storable(getattr(record, name)) for name in _FIELDS[type(record)]})
    return orjson.dumps(line, default=str, option=orjson.OPT_APPEND_NEWLINE)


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
    """File names that are not UTF-8 reach messages and metric names as lone surrogates."""
    return text.encode(errors="replace").decode()


def decode(line: bytes) -> Record:
    """Raises ValueError where the line is not a record."""
    data = orjson.loads(line)
    try:
        if data["type"] == "observation":
            metrics = data["metrics"]
            try:
                sum(metrics.values())
            except TypeError:
                metrics = {k: NON_FINITE[v] if type(v) is str else +v for k, v in metrics.items()}
            facts: Any = from_plain(data["facts"]) if "facts" in data else {}
            step, time = data["step"], data["time"]
            if (type(data["kind"]), type(step), type(facts)) != (str, int, dict):
                raise ValueError("its kind, step or facts have the wrong type")
            return Observation(data["kind"], step, time + 0.0, metrics, facts)
        cls = _TYPES[data["type"]]
        if cls is Start and data["format"] > FORMAT:
            raise JournalError(
                f"the journal has format {data['format']} and this release reads up to {FORMAT}: "
                "upgrade torch-autopilot"
            )
        values: dict[str, Any] = {
            name: from_plain(data[name]) if name in _NUMERIC_FIELDS else data[name]
            for name in _FIELDS[cls]
            if name in data
        }
        for name, value in values.items():
            if not isinstance(value, _FIELD_TYPES.get(name, object)):
                raise ValueError(f"its {name} cannot be {value!r:.40}")
        return cls(**values)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"missing or unknown {error}") from None
