"""Names a model's modules and parameters as they are without compile, DDP or FSDP wrappers."""

from collections.abc import Callable, Iterable

from torch import Tensor, nn

from autopilot._torch.wrappers import named_modules

ROOT = "model"
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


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
