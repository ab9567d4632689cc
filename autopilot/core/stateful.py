"""State that goes back with a rollback and survives a restart, without pickling."""

import copy
from collections import deque
from typing import Any, ClassVar

_ATOMS = frozenset({int, float, bool, str, type(None), tuple})


class Stateful:
    """Treats instance attributes as state, except the names in `constants`."""

    constants: ClassVar[tuple[str, ...]] = ()

    def remember(self) -> dict[str, Any]:
        state = self.__dict__.copy()
        for name in self.constants:
            del state[name]
        return _copied(state)

    def recall(self, state: dict[str, Any]) -> None:
        for name, value in _copied(state).items():
            held = getattr(self, name, None)
            if isinstance(held, deque):  # JSON made lists of these
                value = deque(value, held.maxlen)
            elif isinstance(held, tuple | set):
                value = type(held)(value)
            setattr(self, name, value)


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    if _ATOMS.issuperset(map(type, state.values())):
        return state
    return {name: _copy(value) for name, value in state.items()}


def _copy(value: Any) -> Any:
    if type(value) in _ATOMS:
        return value
    if type(value) is list and _ATOMS.issuperset(map(type, value)):
        return value[:]
    return copy.deepcopy(value)


def storable(state: dict[str, Any]) -> dict[str, Any]:
    """The part of a remembered state that JSON can hold."""
    kept = {}
    for name, value in state.items():
        try:
            kept[name] = _as_json(value)
        except TypeError:
            continue
    return kept


def _as_json(value: Any) -> Any:
    if isinstance(value, list | tuple | deque | set):
        return [_as_json(item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _as_json(item) for key, item in value.items()}
    if type(value) in _ATOMS:
        return value
    raise TypeError(type(value))
