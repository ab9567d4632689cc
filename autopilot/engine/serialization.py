"""How the engine's state is copied and stored: dataclasses by field, detectors by attribute."""

import copy
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, GetCoreSchemaHandler, PlainSerializer
from pydantic_core import CoreSchema, core_schema

_IMMUTABLE = frozenset({int, float, bool, str, type(None), tuple})
_JSON_SCALARS = (int, float, bool, str, type(None))
_TAG = "__type__"
_MAPPINGS: dict[str, type[Any]] = {"dict": dict, "Counter": Counter, "OrderedDict": OrderedDict}
_SEQUENCES: dict[str, type[Any]] = {"tuple": tuple, "set": set, "frozenset": frozenset}


class Stored:
    """The base of dataclasses that are stored as they are, so their field names are a format.

    A default is for a new run. It never fills in a missing key, which would lose a cut in silence.
    """

    __slots__ = ()
    __pydantic_config__ = ConfigDict(extra="forbid")

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        def require_every_field(data: Any) -> Any:
            for field in fields(source) if isinstance(data, dict) else ():
                if field.name not in data:
                    raise ValueError(f"it has no '{field.name}'")
            return data

        return core_schema.no_info_before_validator_function(require_every_field, handler(source))


def copy_state(owner: object) -> dict[str, Any]:
    """A copy of the object's attributes, but for those that its class lists as `constants`."""
    state = owner.__dict__.copy()
    for name in getattr(owner, "constants", ()):
        del state[name]
    return _copied(state)


def set_state(owner: object, state: dict[str, Any]) -> None:
    """Gives the object a copy of `state`. Attributes that `state` lacks keep their values."""
    for name, value in _copied(state).items():
        held = getattr(owner, name, None)
        # JSON keeps neither a defaultdict's factory nor, in format 1, the kind of a sequence.
        if type(value) is dict and isinstance(held, dict) and type(held) is not dict:
            items, value = value, copy.copy(held)
            value.clear()
            value.update(items)
        elif type(value) is dict and is_dataclass(held):
            value = replace(held, **value)  # type: ignore[type-var]
        elif type(value) is list and isinstance(held, deque):
            value = deque(value, held.maxlen)
        elif type(value) is list and type(held) in (tuple, set):
            value = tuple(value) if type(held) is tuple else set(value)
        setattr(owner, name, value)


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    if _IMMUTABLE.issuperset(map(type, state.values())):
        return state
    return {name: _copy(value) for name, value in state.items()}


def _copy(value: Any) -> Any:
    if type(value) in _IMMUTABLE:
        return value
    if type(value) is list and _IMMUTABLE.issuperset(map(type, value)):
        return value[:]
    try:
        return copy.deepcopy(value)
    except Exception:  # a lock or a generator in a user's detector must not end the run
        return value


def _encode(value: Any) -> Any:
    """`value` in JSON's types, tagged where JSON would lose its type. Raises TypeError."""
    kind = type(value)
    if kind in _JSON_SCALARS:
        return value
    if isinstance(value, list):
        return [_encode(item) for item in value]
    if isinstance(value, dict):
        name = kind.__name__ if kind in _MAPPINGS.values() else "dict"
        if name == "dict" and all(type(key) is str and key != _TAG for key in value):
            return {key: _encode(item) for key, item in value.items()}
        return {_TAG: name, "items": [[_encode(key), _encode(item)] for key, item in value.items()]}
    if isinstance(value, deque):
        return {_TAG: "deque", "items": _encode(list(value)), "maxlen": value.maxlen}
    if is_dataclass(value):  # it comes back as a dict, unless it is an attribute by itself
        return {field.name: _encode(getattr(value, field.name)) for field in fields(value)}
    for name, sequence in _SEQUENCES.items():
        if isinstance(value, sequence):
            return {_TAG: name, "items": _encode(list(value))}
    if getattr(value, "ndim", None) == 0 and type(scalar := value.item()) in _JSON_SCALARS:
        return scalar  # a NumPy number
    raise TypeError(kind.__name__)


def _decode(value: Any) -> Any:
    """Undoes `_encode`. A named tuple comes back as a plain one."""
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    tag = value.get(_TAG)
    if tag == "deque":
        return deque(_decode(value["items"]), value["maxlen"])
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(_decode(value["items"])))
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](_decode(value["items"]))
    return {key: _decode(item) for key, item in value.items()}


def _encode_attributes(
    states: dict[str, dict[str, Any]], info: core_schema.SerializationInfo
) -> dict[str, Any]:
    """The dump's context is a function that is told of each attribute that JSON cannot hold."""
    warn: Callable[[str], None] = info.context  # type: ignore[assignment]
    encoded: dict[str, Any] = {detector: {} for detector in states}
    for detector, state in states.items():
        for name, value in state.items():
            try:
                encoded[detector][name] = _encode(value)
            except TypeError as kind:
                warn(
                    f"the detector {detector} will not get its attribute '{name}' back after a "
                    f"resume: a {kind} cannot be stored, so use numbers, strings and containers"
                )
    return encoded


# The attributes of some detectors, by the detector's name.
Attributes = Annotated[
    dict[str, dict[str, Any]], AfterValidator(_decode), PlainSerializer(_encode_attributes)
]
