"""Notes what each `load_state_dict` matched, which torch tells only its caller.

A script loads its weights before it calls `wrap`, so this listens from `import autopilot` on. It
does not import torch.
"""

import contextlib
import functools
import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from autopilot._torch import patching
from autopilot._torch.post_import import when_imported

_KEPT_LOADS = 256
_NESTING = 2  # as in `checkpoint["state_dict"]`

# How many tensors have each last part of a name and shape. Another prefix leaves it the same.
Forms = Counter[tuple[str, tuple[int, ...]]]


class Load(NamedTuple):
    """One call that has returned."""

    module: "weakref.ref[Any]"
    matched: int
    forms: Forms  # of the tensors that it was given
    first_key: str
    where: str | None


loads: deque[Load] = deque(maxlen=_KEPT_LOADS)
hears_all = "torch" not in sys.modules  # or else a load may have come before


def listen() -> None:
    when_imported("torch", lambda _: _PATCH.apply())


def forms_of(state: Mapping[str, Any]) -> Forms:
    return Counter((key.rpartition(".")[2], shape) for key, shape in _shapes(state))


def _shapes(state: Any, depth: int = 0) -> Iterator[tuple[str, tuple[int, ...]]]:
    for key, value in state.items():
        if isinstance(value, Mapping) and depth < _NESTING:
            yield from _shapes(value, depth + 1)
        else:
            with contextlib.suppress(AttributeError, RuntimeError):  # no tensor, or a lazy one
                yield str(key), tuple(value.shape)


def _noting(original: Callable[..., Any]) -> Callable[..., Any]:
    from autopilot._torch.user_code import user_line

    @functools.wraps(original)
    def load_state_dict(self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, state_dict, *args, **kwargs)
        with contextlib.suppress(Exception):  # an exotic state must not end the script
            matched = len(state_dict.keys() - set(result.unexpected_keys))
            key = str(next(iter(state_dict)))
            loads.append(Load(weakref.ref(self), matched, forms_of(state_dict), key, user_line()))
        return result

    return load_state_dict


_PATCH = patching.LOAD_STATE_DICT(_noting)
