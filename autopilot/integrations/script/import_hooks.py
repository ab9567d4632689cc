"""Runs a function as soon as a given module has been imported, without importing it."""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Hook = Callable[[ModuleType], None]


class PostImportHooks:
    """A finder for `sys.meta_path` that leaves the finding and loading to the other finders."""

    def __init__(self, hooks: Mapping[str, Hook]) -> None:
        self._hooks = dict(hooks)
        self._searching: set[str] = set()  # another finder of this kind would ask this one back

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        for name in list(self._hooks):
            if name in sys.modules:
                self._hooks.pop(name)(sys.modules[name])

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._hooks or name in self._searching:
            return None
        self._searching.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        """The loader stays the same object, since libraries look at its type."""
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            name = module.__name__
            execute(module)
            vars(loader).pop("exec_module", None)
            if hook := self._hooks.pop(name, None):
                hook(module)

        loader.exec_module = exec_module
