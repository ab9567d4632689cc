"""Checks the types inside a record, so that no reader further on trips over a damaged one.

Each function raises ValueError with the place and the cause. Keys that it does not know are let
through, since a later release may add some without a new format.
"""

from functools import cache
from typing import Annotated, Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from autopilot.core.records import Start

LAST_STEP = 2**53  # views hold steps as floats
LAST_TIME = 1e11  # in the year 5138; later times overflow the calendar

_Step = Annotated[int, Field(ge=0, le=LAST_STEP)]
_Count = Annotated[float, Field(ge=0)]
_NARROWER: dict[str, Any] = {
    **dict.fromkeys(("step", "id", "decision"), _Step),
    **dict.fromkeys(("format", "rules"), Annotated[int, Field(ge=1)]),
    **dict.fromkeys(("restored_step", "policy"), _Step | None),
    "time": Annotated[float, Field(ge=0, le=LAST_TIME)],
    "effects": dict[str, float | None],
}
_NUMBER = (int, float)
_DISTANCES = ("distance", "reference_distance", "relative_distance")
_FACTS: dict[str, dict[str, tuple[type, ...]]] = {  # those that the code reads, by kind
    "step": dict.fromkeys(
        ("host_free", "device_free", "workers", "variance_leap", "update_gain"), _NUMBER
    )
    | {"lost_snapshots": (list,)},
    "test": dict.fromkeys(("slope", "paired_gain", *_DISTANCES), _NUMBER),
    "change": {**dict.fromkeys(_DISTANCES, _NUMBER), "reason": (str,)},
    "oom": {"rows": (int, type(None))},
    "hang": {"where": (str,), "seconds": _NUMBER},
    "no_updates": {"batches": (int,)},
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


def check_fields(cls: type, values: dict[str, Any]) -> None:
    for name, value in values.items():
        _check(name, _adapter(cls, name), value)
    if cls is Start:
        _check("setup", _adapter_of(_Setup), values["setup"])
        _check("config", _adapter_of(_Config), values["config"])


def check_facts(kind: str, facts: Any) -> Any:
    """Checks the types of an observation's facts, and returns them."""
    if type(facts) is not dict:
        raise ValueError(f"its facts cannot be {facts!r:.40}")
    types = _FACTS.get(kind, {})
    for name, value in facts.items():
        if name in types and not isinstance(value, types[name]):
            raise ValueError(f"its fact {name} cannot be {value!r:.40}")
    return facts


@cache
def _adapter_of(model: Any) -> TypeAdapter[Any]:
    return TypeAdapter(model)


@cache
def _adapter(cls: Any, name: str) -> TypeAdapter[Any]:
    return TypeAdapter(_NARROWER.get(name) or get_type_hints(cls)[name])


def _check(name: str, adapter: TypeAdapter[Any], value: Any) -> None:
    try:
        adapter.validate_python(value, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        # pydantic also lists the member of a union that it tried.
        parts = (str(part) for part in first["loc"] if part != "str" and "-" not in str(part))
        place = ".".join([name, *parts])
        found = "is missing" if first["type"] == "missing" else f"cannot be {first['input']!r:.40}"
        raise ValueError(f"its {place} {found}") from None
