"""Tells watchers when a tensor's memory is handed out past its version counter.

`tensor.data` and `tensor.numpy()` give aliases whose writes leave no mark on the tensor, and torch
has no hook for either. What they return is not changed.
"""

from typing import Any, Protocol

from torch import Tensor

from autopilot._torch import patching, private


class AliasWatcher(Protocol):
    def data_taken(self, tensor: Tensor, alias: Tensor) -> None:
        """`tensor.data` has returned `alias`, which has a version counter of its own."""

    def before_sharing(self, tensor: Tensor, replacement: Tensor | None) -> None:
        """NumPy is about to get the tensor's memory, or `tensor.data` to be a `replacement`."""


class _Numpy:
    """Stands for `Tensor.numpy`. On the class it gives torch's own, which subclasses look for."""

    def __init__(self, original: Any) -> None:
        self._original = original
        private.never_compile_below(type(self).__get__)

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is not None:
            _tell_of_sharing(tensor, None)
        return self._original.__get__(tensor, owner)


class _Data:
    """Stands for `Tensor.data`, in the same way."""

    def __init__(self, original: Any) -> None:
        self._original = original
        private.never_compile_below(type(self).__get__)
        private.never_compile_below(type(self).__set__)

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        alias = self._original.__get__(tensor, owner)
        if tensor is not None:
            for held in watchers.held:
                if (watcher := held()) is not None:
                    watcher.data_taken(tensor, alias)
        return alias

    def __set__(self, tensor: Tensor, value: Any) -> None:
        if isinstance(value, Tensor):
            _tell_of_sharing(tensor, value)
        self._original.__set__(tensor, value)


def _tell_of_sharing(tensor: Tensor, replacement: Tensor | None) -> None:
    for held in watchers.held:
        if (watcher := held()) is not None:
            watcher.before_sharing(tensor, replacement)


# Each hears of every tensor in the process.
watchers = patching.Listeners[AliasWatcher](
    [patching.TENSOR_DATA(_Data), patching.TENSOR_NUMPY(_Numpy)]
)
