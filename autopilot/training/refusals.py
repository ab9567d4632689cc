"""The set-ups that autopilot cannot guard. Each is refused as soon as it shows, with the reason."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from autopilot.core.errors import AutopilotError
from autopilot.torch_utils import compat
from autopilot.training.optimizer_state import parameters_of

# The packages of engines that take the update over. DeepSpeed's plain optimizers are elsewhere.
_ENGINES = {
    "deepspeed.runtime": "DeepSpeed",
    "megatron.core.optimizer": "Megatron-LM",
    "megatron.core.distributed": "Megatron-LM",
    "megatron.optimizer": "Megatron-LM",
    "torch_xla": "XLA",
}


def refuse_engines(model: nn.Module, optimizers: Iterable[Any]) -> None:
    """Raises `AutopilotError` if an engine has wrapped these objects, or is calling us.

    An engine that is set up after `wrap` shows only at the first update, so call it again then.
    """
    kinds = {type(item) for item in (model, *optimizers)}
    modules = [base.__module__ for kind in kinds for base in kind.__mro__]
    frame = inspect.currentframe()
    while frame is not None:
        modules.append(str(frame.f_globals.get("__name__")))
        frame = frame.f_back
    for parameter in model.parameters():
        if parameter.device.type == "xla":
            modules.append("torch_xla")
        if hasattr(parameter, "ds_id"):  # ZeRO-3 has partitioned it
            modules.append("deepspeed.runtime")
    for package, engine in _ENGINES.items():
        if any(f"{module}.".startswith(f"{package}.") for module in modules):
            raise AutopilotError(
                f"autopilot cannot serve {engine}: it reduces and applies the gradients out of "
                "autopilot's sight, so an update could be neither judged nor undone"
            )


def refuse_unserved(model: nn.Module, optimizer: Optimizer) -> None:
    """Raises `AutopilotError` where guarding this pair would give a wrong result."""
    if reason := _optimizer_obstacle(optimizer) or _model_obstacle(model, optimizer):
        raise AutopilotError(reason)


def _optimizer_obstacle(optimizer: Optimizer) -> str | None:
    kind = type(optimizer).__name__
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure and closure.default is inspect.Parameter.empty:
        return (
            f"{kind} needs a closure, which it evaluates several times inside one update, so "
            "there is no gradient to judge beforehand; autopilot cannot guard it"
        )
    if not compat.takes_step_hooks(optimizer):
        return (
            f"{kind} does not call torch.optim.Optimizer.__init__, so its step() runs no hooks "
            "and autopilot cannot see or withhold an update"
        )
    if compat.zero_overlaps_with_ddp(optimizer):
        return (
            f"{kind} with overlap_with_ddp=True updates the weights during the backward pass, "
            "before autopilot can judge the gradients; set it to False"
        )
    return None


def _model_obstacle(model: nn.Module, optimizer: Optimizer) -> str | None:
    parameters = parameters_of(optimizer)
    if not {id(p) for p in model.parameters()} & {id(p) for p in parameters}:
        return "the optimizer holds none of this model's parameters"
    if all(p.is_meta for p in parameters):
        return "the model's parameters are on the meta device; materialize them before wrap"
    if any(map(compat.is_fsdp1_parameter, parameters)) and _fsdp1_shards(model):
        return (
            "FullyShardedDataParallel (FSDP version 1) keeps flat shards, which autopilot cannot "
            "checkpoint or restore safely; use torch.distributed.fsdp.fully_shard (version 2)"
        )
    return None


def _fsdp1_shards(model: nn.Module) -> bool:
    """With NO_SHARD, or on one rank, every rank holds whole weights as under DDP."""
    wrappers: list[Any] = [module for module in model.modules() if compat.is_fsdp1(module)]
    if not wrappers:  # `wrap` was given the module inside the wrapper
        return dist.is_initialized() and dist.get_world_size() > 1
    return any(wrapper.sharding_strategy.name != "NO_SHARD" for wrapper in wrappers)
