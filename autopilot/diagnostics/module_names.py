"""Names a model's modules and parameters as they are without compile, DDP or FSDP wrappers."""

from collections.abc import Callable, Iterable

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
    """The name of a parameter's module, or its own name if it is on the root module."""
    return parameter.rpartition(".")[0] or parameter


def label(name: str, module: nn.Module) -> str:
    return f"{display_name(name)} ({type(module).__name__})"


def display_name(name: str) -> str:
    """A module's name for use in a sentence: a Sequential's `3` becomes `layer 3`."""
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
