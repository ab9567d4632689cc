"""Finds the model and the scheduler that belong to an optimizer, among the process's objects."""

import gc
import inspect
import sys
import traceback
from typing import Any, TypeGuard

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from autopilot._torch import wrappers
from autopilot._torch.wrappers import parameters_of
from autopilot.errors import AutopilotError

_NO_MODEL = "the tensors that it optimizes belong to no torch.nn.Module"


class _Models(nn.ModuleDict):
    """Separate models that one optimizer trains, each under the name of its class."""


def find_model_and_scheduler(optimizer: Optimizer) -> tuple[nn.Module, Any]:
    """Raises `AutopilotError` where there is no model that can be guarded.

    It asks the garbage collector, which also knows models that were copied or unpickled.
    """
    wanted = {id(p) for p in parameters_of(optimizer) if isinstance(p, nn.Parameter)}
    if not wanted:
        raise AutopilotError(_NO_MODEL)
    gc.collect()  # what the script has dropped must not be found
    modules, schedulers = _modules_and_schedulers(gc.get_objects())
    if gc.get_freeze_count() and wanted.difference(*(_held_by(one, wanted) for one in modules)):
        modules, schedulers = _modules_and_schedulers(_reachable_objects())
    return _model_among(modules, wanted), _scheduler_among(schedulers, optimizer)


def _modules_and_schedulers(everything: list[Any]) -> tuple[list[nn.Module], list[Any]]:
    # By type, since `isinstance` would wake lazy modules and proxies.
    kinds = set(map(type, everything))
    module_kinds = {kind for kind in kinds if issubclass(kind, nn.Module)} - {_Models}
    scheduler_kinds = set(filter(_is_scheduler_class, kinds))
    modules = [item for item in everything if type(item) in module_kinds]
    return modules, [item for item in everything if type(item) in scheduler_kinds]


def _reachable_objects() -> list[Any]:
    """What the calling frames lead to. The collector lists nothing that `gc.freeze` has frozen."""
    found: dict[int, Any] = {}
    new: list[Any] = [sys.modules]
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals is not globals():
            new += [frame.f_globals, *frame.f_locals.values()]
    while new:
        unseen = {id(item): item for item in filter(gc.is_tracked, new) if id(item) not in found}
        found |= unseen
        new = gc.get_referents(*unseen.values())
    return list(found.values())


def _model_among(modules: list[nn.Module], wanted: set[int]) -> nn.Module:
    """The outermost module that holds the parameters, or several that hold them between them."""
    held = {id(module): found for module in modules if (found := _held_by(module, wanted))}
    holders = [module for module in modules if id(module) in held]
    inner = {id(child) for module in holders for child in module.children()}
    # DDP is what the script calls, even where something else, such as an EMA, holds it.
    replicated = [module for module in holders if _is_ddp(module)]
    candidates = replicated + [module for module in holders if id(module) not in inner]
    chosen: list[nn.Module] = []
    missing = set().union(*held.values())
    while missing:
        best = max(candidates, key=lambda m: (len(held[id(m)] & missing), _is_ddp(m), -_size(m)))
        chosen.append(best)
        missing -= held[id(best)]
    if not chosen:
        raise AutopilotError(_NO_MODEL)
    _refuse_unless_ranks_step_together(chosen)
    if len(chosen) == 1:
        return chosen[0]
    models = _Models()
    for number, wrapped in enumerate(chosen, 1):
        *_, plain = wrappers.wrapper_chain(wrapped)
        name = type(plain).__name__
        models[f"{name}_{number}" if name in models else name] = plain
    return models


def _held_by(module: nn.Module, wanted: set[int]) -> set[int]:
    try:
        return wanted.intersection(map(id, module.parameters()))
    except Exception:  # an unrelated module that is half built, or lists no parameters
        return set()


def _is_ddp(module: nn.Module) -> TypeGuard[DistributedDataParallel]:
    return isinstance(module, DistributedDataParallel)


def _size(module: nn.Module) -> int:
    return sum(1 for _ in module.modules())


def _refuse_unless_ranks_step_together(models: list[nn.Module]) -> None:
    """Raises unless all ranks update these models, since a run has a collective at each update."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return
    for model in models:
        groups = [module.process_group for module in model.modules() if _is_ddp(module)]
        on_all_ranks = any(dist.get_world_size(group) == dist.get_world_size() for group in groups)
        if not (on_all_ranks or wrappers.is_sharded(model)):
            raise AutopilotError(
                f"{type(model).__name__} is under neither DDP nor FSDP on all ranks, so they may "
                "not update it together; if they do, call autopilot.wrap"
            )


def _is_scheduler_class(kind: type) -> bool:
    """timm's schedulers, among others, do not derive from torch's."""
    if issubclass(kind, LRScheduler):
        return True
    return "Scheduler" in kind.__name__ and all(
        hasattr(kind, method) for method in ("step", "state_dict", "load_state_dict")
    )


def _scheduler_among(schedulers: list[Any], optimizer: Optimizer) -> Any:
    """The optimizer's outermost scheduler, or None if it has several. Rate cuts work without it."""
    ours = [
        scheduler
        for scheduler in schedulers
        if wrappers.optimizer_chain(getattr(scheduler, "optimizer", None))[-1] is optimizer
    ]
    parts = {
        id(part)
        for scheduler in ours
        for value in getattr(scheduler, "__dict__", {}).values()
        for part in (value if isinstance(value, list | tuple) else [value])
    }
    outermost = [scheduler for scheduler in ours if id(scheduler) not in parts]
    return outermost[0] if len(outermost) == 1 else None
