"""Seeing through the wrappers of torch.compile, DDP, FSDP, Accelerate and Lightning."""

from collections.abc import Iterator
from typing import Any, cast

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim import Optimizer

from autopilot.torch_utils import compat

_WRAPPED_AS = (compat.COMPILED_CHILD, compat.FSDP1_CHILD, compat.CHECKPOINTED_CHILD)


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """The module directly inside a wrapper. It is None if `module` is no wrapper."""
    if isinstance(module, DistributedDataParallel | DataParallel):
        return cast(nn.Module, module.module)
    table = compat.child_table(module)
    return next((table[name] for name in _WRAPPED_AS if name in table), None)


def wrapper_chain(model: nn.Module) -> Iterator[nn.Module]:
    """`model`, then each module that it wraps, down to the plain one."""
    module: nn.Module | None = model
    while module is not None:
        yield module
        module = wrapped_module(module)


def plain_name(name: str) -> str:
    """A tensor's name without the parts that compiling and activation checkpointing add."""
    # FSDP version 1 takes its own part out of a state dict, and stored snapshots have it in.
    for part in (compat.COMPILED_CHILD, compat.CHECKPOINTED_CHILD):
        name = name.replace(f"{part}.", "")
    return name


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Each module once, under the name that it has without any wrapper."""
    found: dict[str, nn.Module] = {}
    seen: set[int] = set()

    def visit(module: nn.Module, name: str) -> None:
        if id(module) in seen:
            return
        seen.add(id(module))
        if (inner := wrapped_module(module)) is not None:
            visit(inner, name)
            return
        found[name] = module
        for key, child in module.named_children():
            visit(child, f"{name}.{key}" if name else key)

    visit(model, "")
    return found


def optimizer_chain(optimizer: Any) -> list[Any]:
    """`optimizer`, then each one that it wraps, as those of Accelerate, Opacus and SAM do."""
    chain = [optimizer]
    while True:
        # SAM's `first_step` only perturbs the weights. The update is its base optimizer's.
        name = "base_optimizer" if hasattr(chain[-1], "first_step") else "optimizer"
        inner = getattr(chain[-1], name, None) or getattr(chain[-1], "original_optimizer", None)
        if not isinstance(inner, Optimizer):
            return chain
        chain.append(inner)


def delegates_of(optimizer: Optimizer) -> dict[str, Optimizer]:
    """The optimizers that `optimizer` steps in its turn and that have state of their own, by
    attribute. ZeroRedundancyOptimizer keeps all of its state in one."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if isinstance(value, Optimizer) and getattr(value, "state", None) is not optimizer.state
    }


def is_compiled(model: nn.Module) -> bool:
    """Whether any part of `model` is known to run under `torch.compile`."""
    return any(map(compat.is_compiled, model.modules()))


def is_sharded(model: nn.Module) -> bool:
    """Whether a forward pass needs the other ranks for its weights."""
    return any(map(compat.is_dtensor, model.parameters())) or any(
        compat.is_fsdp1(module) or compat.is_fsdp2(module) for module in model.modules()
    )


def reshard(model: nn.Module) -> None:
    """Frees FSDP2's gathered weights, which a pass with no backward leaves in the shards' place."""
    for module in model.modules():
        if compat.is_fsdp2(module):
            cast(Any, module).reshard()
