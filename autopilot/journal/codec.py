"""One record to one line of JSON, and back."""

import math
from dataclasses import fields
from typing import Any

import orjson

from autopilot.core.errors import AutopilotError
from autopilot.core.plain import NON_FINITE, from_plain, to_plain
from autopilot.core.records import Decision, End, Note, Observation, Outcome, Record, Start
from autopilot.core.redact import redact

FILE_NAME = "decisions.jsonl"
FORMAT = 1

_TYPES: dict[str, type[Record]] = {
    cls.__name__.lower(): cls for cls in (Start, Observation, Decision, Outcome, Note, End)
}
_FIELDS = {cls: [field.name for field in fields(cls)] for cls in _TYPES.values()}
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
    else:
        line = {"type": type(record).__name__.lower()}
        line.update({name: _storable(getattr(record, name)) for name in _FIELDS[type(record)]})
    return orjson.dumps(line, default=str, option=orjson.OPT_APPEND_NEWLINE)


def _storable(value: Any) -> Any:
    if isinstance(value, str):
        # File names that are not UTF-8 reach messages as lone surrogates.
        return redact(value).encode(errors="replace").decode()
    if isinstance(value, dict):
        return {str(key): _storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(item) for item in value]
    return to_plain(value)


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
            facts = from_plain(data["facts"]) if "facts" in data else {}
            return Observation(data["kind"], data["step"] + 0, data["time"], metrics, facts)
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
        return cls(**values)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"missing or unknown {error}") from None
