"""Replaces a function of another library for a while, and puts it back."""

import functools
from collections.abc import Callable
from typing import Any


class Patch:
    """Replaces `owner.name` with `wrapper(original)`, if there is such a name."""

    def __init__(self, owner: object, name: str, wrapper: Callable[[Any], Any]) -> None:
        self._owner, self._name, self._wrapper = owner, name, wrapper
        self._original: Any = None
        self._replacement: Any = None

    def apply(self) -> None:
        if self._replacement is None and (original := getattr(self._owner, self._name, None)):
            self._original, self._replacement = original, self._wrapper(original)
            functools.update_wrapper(self._replacement, original, assigned=("__doc__",), updated=())
            setattr(self._owner, self._name, self._replacement)

    def revert(self) -> None:
        """Where someone else has wrapped the replacement since, it must stay in their chain."""
        if self._replacement and getattr(self._owner, self._name) is self._replacement:
            setattr(self._owner, self._name, self._original)
            self._replacement = None
