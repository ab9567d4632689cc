"""Runs a function as soon as a given module has been imported, without importing it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from autopilot._torch.patching import Patch, around

Hook = Callable[[ModuleType], None]


def when_imported(name: str, hook: Hook) -> None:
    """Calls `hook` with the module, at once if it has been imported already."""
    if module := sys.modules.get(name):
        hook(module)
        return
    _FINDER.hooks.setdefault(name, []).append(hook)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class PostImportHooks:
    """A finder for `sys.meta_path` that leaves the finding and loading to the other finders."""

    def __init__(self) -> None:
        self.hooks: dict[str, list[Hook]] = {}
        self._searching: set[str] = set()  # another finder of this kind would ask this one back

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.hooks or name in self._searching:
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

        def execute_and_hook(execute: Hook, module: ModuleType) -> None:
            name = module.__name__
            execute(module)
            patch.revert()
            for hook in self.hooks.pop(name, ()):
                hook(module)

        patch = Patch(loader, "exec_module", around(execute_and_hook))
        patch.apply()


_FINDER = PostImportHooks()
