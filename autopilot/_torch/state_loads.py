"""Notes what each `load_state_dict` matched, which torch tells only its caller.

`autopilot run` listens from torch's import on, and a run until its first update.
"""

import contextlib
import functools
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from autopilot._torch import patching

_KEPT_LOADS = 256
_NESTING = 2  # as in `checkpoint["state_dict"]`

# How many tensors have each last part of a name and shape. Another prefix leaves it the same.
Forms = Counter[tuple[str, tuple[int, ...]]]


@dataclass(frozen=True, slots=True)
class Load:
    """One call that has returned."""

    module: "weakref.ref[nn.Module]"
    matched: int
    forms: Forms  # of the tensors that it was given
    first_key: str
    where: str | None  # if it matched nothing


loads: deque[Load] = deque(maxlen=_KEPT_LOADS)
_listeners: weakref.WeakKeyDictionary[object, Callable[[], str | None]] = (
    weakref.WeakKeyDictionary()
)
_lock = threading.Lock()


def listen(listener: object, locate: Callable[[], str | None]) -> None:
    """Fills `loads` until `listener` leaves. `locate` gives the line that a call comes from."""
    with _lock:
        _listeners[listener] = locate
        _PATCH.apply()


def listen_from_start(locate: Callable[[], str | None]) -> None:
    """For the whole process, before it can have loaded anything."""
    listen(_PATCH, locate)


def has_heard_all() -> bool:
    return _PATCH in _listeners


def leave(listener: object) -> None:
    with _lock:
        _listeners.pop(listener, None)
        if not _listeners:
            _PATCH.revert()


def forms_of(state: Mapping[str, Any]) -> Forms:
    return Counter((key.rpartition(".")[2], tuple(t.shape)) for key, t in _tensors(state))


def _tensors(state: Any, depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    for key, value in state.items():
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
            yield str(key), value
        elif isinstance(value, Mapping) and depth < _NESTING:
            yield from _tensors(value, depth + 1)


def _noting(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def load_state_dict(self: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, state_dict, *args, **kwargs)
        with contextlib.suppress(Exception):  # an exotic state must not end the script
            matched = len(state_dict.keys() - set(result.unexpected_keys))
            where = None if matched else next(iter(_listeners.values()))()
            key = next(iter(state_dict))
            loads.append(Load(weakref.ref(self), matched, forms_of(state_dict), str(key), where))
        return result

    return load_state_dict


_PATCH = patching.LOAD_STATE_DICT(_noting)
