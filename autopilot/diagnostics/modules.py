"""Naming the parts of a model, and hooking them without a trace."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

ROOT = "model"
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_WRAPPED_AS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Each module once, under the name it has without compile, DDP or FSDP wrappers."""
    found: dict[str, nn.Module] = {}
    seen: set[int] = set()

    def visit(module: nn.Module, name: str) -> None:
        if id(module) in seen:
            return
        seen.add(id(module))
        parts = dict(module.named_children())
        parallel = isinstance(module, DistributedDataParallel | nn.DataParallel)
        for key in ("module",) if parallel else _WRAPPED_AS:
            if key in parts:
                visit(parts[key], name)
                return
        found[name] = module
        for key, child in parts.items():
            visit(child, f"{name}.{key}" if name else key)

    visit(model, "")
    return found


def named_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Each parameter once, even where it is tied."""
    return _named_tensors(model, lambda module: module.named_parameters(recurse=False))


def named_buffers(model: nn.Module) -> dict[str, Tensor]:
    return _named_tensors(model, lambda module: module.named_buffers(recurse=False))


def _named_tensors(
    model: nn.Module, own: Callable[[nn.Module], Iterable[tuple[str, Tensor]]]
) -> dict[str, Tensor]:
    found: dict[int, tuple[str, Tensor]] = {}
    for prefix, module in named_modules(model).items():
        for key, tensor in own(module):
            if not nn.parameter.is_lazy(tensor):
                found.setdefault(id(tensor), (f"{prefix}.{key}" if prefix else key, tensor))
    return dict(found.values())


def layer_of(parameter: str) -> str:
    """The module that owns a parameter; one on the model itself stands for itself."""
    return parameter.rpartition(".")[0] or parameter


def label(name: str, module: nn.Module) -> str:
    return f"{spoken(name)} ({type(module).__name__})"


def spoken(name: str) -> str:
    """A module's name within a sentence, where a Sequential's bare `3` would read as a count."""
    return f"layer {name}" if name.isdigit() else name or ROOT


def is_compiled(model: nn.Module) -> bool:
    """Whether any part of `model` is known to run under `torch.compile`."""
    return any(
        "_orig_mod" in module._modules
        or getattr(module, "_compiled_call_impl", None) is not None
        or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
        for module in model.modules()
    )


def is_sharded(model: nn.Module) -> bool:
    """Whether a forward pass needs the other ranks for the weights."""
    return any(hasattr(p, "to_local") for p in model.parameters()) or any(
        "_fsdp_wrapped_module" in module._modules or hasattr(module, "_get_fsdp_state")
        for module in model.modules()
    )


class Hooks:
    """Forward hooks that only look: they never raise, compile or follow a copy of the model."""

    def __init__(self) -> None:
        self._handles: list[torch.utils.hooks.RemovableHandle] = []

    def __bool__(self) -> bool:
        return bool(self._handles)

    def before(self, module: nn.Module, look: Callable[[Any, Any], None]) -> None:
        """Calls `look(args, kwargs)` as `module` is entered."""
        if not isinstance(module, torch.jit.ScriptModule):
            self._keep(module.register_forward_pre_hook(_Look(look), with_kwargs=True))

    def after(self, module: nn.Module, look: Callable[[Any], None]) -> None:
        """Calls `look(output)` as `module` is left; with None if it raised."""
        if not isinstance(module, torch.jit.ScriptModule):
            hook = _Look(lambda _args, output: look(output))
            self._keep(module.register_forward_hook(hook, always_call=True))

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
            for table in _tables(handle):
                hidden = vars(table).get("__reduce_ex__")
                if hidden is not None and not hidden.release(handle.id):
                    del vars(table)["__reduce_ex__"]
        self._handles.clear()

    def _keep(self, handle: torch.utils.hooks.RemovableHandle) -> None:
        self._handles.append(handle)
        for table in _tables(handle):
            vars(table).setdefault("__reduce_ex__", _Hidden(table)).ids.add(handle.id)


class _Look:
    def __init__(self, look: Callable[..., None]) -> None:
        self._look = look

    def __call__(self, _module: nn.Module, *seen: Any) -> None:
        if torch.compiler.is_compiling():
            return
        with contextlib.suppress(Exception):  # an exotic tensor must not end training
            self._look(*seen)


class _Hidden:
    """Stands in for a hook table's `__reduce_ex__`, so that copies and pickles omit our hooks."""

    def __init__(self, table: dict[int, Any]) -> None:
        self.ids: set[int] = set()
        self._table = table

    def __call__(self, _protocol: int) -> tuple[Any, ...]:
        theirs = [item for item in self._table.items() if item[0] not in self.ids]
        return OrderedDict, (), None, None, iter(theirs)

    def release(self, hook_id: int) -> bool:
        """Forgets one hook, and says whether any is left."""
        self.ids.discard(hook_id)
        return bool(self.ids)


def _tables(handle: torch.utils.hooks.RemovableHandle) -> list[Any]:
    tables = (ref() for ref in (handle.hooks_dict_ref, *handle.extra_dict_ref))
    return [table for table in tables if isinstance(table, OrderedDict)]
