"""Objects whose attributes are their state, and the JSON form of such a state."""

import copy
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any, ClassVar

_IMMUTABLE = frozenset({int, float, bool, str, type(None), tuple})
_JSON_SCALARS = (int, float, bool, str, type(None))
_TAG = "__type__"
_MAPPINGS: dict[str, type[Any]] = {"dict": dict, "Counter": Counter, "OrderedDict": OrderedDict}
_SEQUENCES: dict[str, type[Any]] = {"tuple": tuple, "set": set, "frozenset": frozenset}


class Stateful:
    """An object whose instance attributes, but for those in `constants`, are its state."""

    constants: ClassVar[tuple[str, ...]] = ()


def copy_state(owner: Stateful) -> dict[str, Any]:
    """A copy of the object's state that later changes to the object do not reach."""
    state = owner.__dict__.copy()
    for name in owner.constants:
        del state[name]
    return _copied(state)


def set_state(owner: Stateful, state: dict[str, Any]) -> None:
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
    return copy.deepcopy(value)


def encode_state(state: dict[str, Any], left_out: Callable[[str, str], None]) -> dict[str, Any]:
    """`state` as JSON. `left_out` gets the name and type of each value that JSON cannot hold."""
    encoded = {}
    for name, value in state.items():
        try:
            encoded[name] = encode(value)
        except TypeError as error:
            left_out(name, str(error))
    return encoded


def encode(value: Any) -> Any:
    """`value` in JSON's types, tagged where JSON would lose its type. Raises TypeError."""
    kind = type(value)
    if kind in _JSON_SCALARS:
        return value
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, dict):
        name = kind.__name__ if kind in _MAPPINGS.values() else "dict"
        if name == "dict" and all(type(key) is str and key != _TAG for key in value):
            return {key: encode(item) for key, item in value.items()}
        return {_TAG: name, "items": [[encode(key), encode(item)] for key, item in value.items()]}
    if isinstance(value, deque):
        return {_TAG: "deque", "items": encode(list(value)), "maxlen": value.maxlen}
    if is_dataclass(value):  # it comes back as a dict, unless it is an attribute by itself
        return {field.name: encode(getattr(value, field.name)) for field in fields(value)}
    for name, sequence in _SEQUENCES.items():
        if isinstance(value, sequence):
            return {_TAG: name, "items": encode(list(value))}
    if getattr(value, "ndim", None) == 0 and type(scalar := value.item()) in _JSON_SCALARS:
        return scalar  # a NumPy number
    raise TypeError(kind.__name__)


def decode(value: Any) -> Any:
    """Undoes `encode`. A named tuple comes back as a plain one."""
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    tag = value.get(_TAG)
    if tag == "deque":
        return deque(decode(value["items"]), value["maxlen"])
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(decode(value["items"])))
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](decode(value["items"]))
    return {key: decode(item) for key, item in value.items()}
