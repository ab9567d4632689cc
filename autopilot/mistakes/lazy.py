"""torch and the modules that need it, each imported when one of its names is first used.

Config validation and `replay` import the families for their detectors, and must load no torch. So
a family takes these modules from here, and uses them only inside the functions that measure.
"""

# mypy: implicit-reexport

from functools import cached_property
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    @cached_property
    def _module(self) -> ModuleType:
        return import_module(self._name)

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # `inspect` and the like probe whatever they meet
            raise AttributeError(attribute)
        return getattr(self._module, attribute)


if TYPE_CHECKING:
    import numpy as np
    import torch
    from torch.optim import lr_scheduler
    from torch.utils import data

    from autopilot._torch import graph, loop_hooks, private, tensors, wrappers
    from autopilot.distributed import layout as replicas
    from autopilot.mistakes import (
        detached,
        loaders,
        loss_terms,
        model_calls,
        next_token,
        probes,
        row_mixing,
        unloaded,
    )
    from autopilot.state import data_position, objects
else:
    np = _LazyModule("numpy")
    torch = _LazyModule("torch")
    lr_scheduler = _LazyModule("torch.optim.lr_scheduler")
    data = _LazyModule("torch.utils.data")
    graph = _LazyModule("autopilot._torch.graph")
    loop_hooks = _LazyModule("autopilot._torch.loop_hooks")
    private = _LazyModule("autopilot._torch.private")
    tensors = _LazyModule("autopilot._torch.tensors")
    wrappers = _LazyModule("autopilot._torch.wrappers")
    replicas = _LazyModule("autopilot.distributed.layout")
    detached = _LazyModule("autopilot.mistakes.detached")
    loaders = _LazyModule("autopilot.mistakes.loaders")
    loss_terms = _LazyModule("autopilot.mistakes.loss_terms")
    model_calls = _LazyModule("autopilot.mistakes.model_calls")
    next_token = _LazyModule("autopilot.mistakes.next_token")
    probes = _LazyModule("autopilot.mistakes.probes")
    row_mixing = _LazyModule("autopilot.mistakes.row_mixing")
    unloaded = _LazyModule("autopilot.mistakes.unloaded")
    data_position = _LazyModule("autopilot.state.data_position")
    objects = _LazyModule("autopilot.state.objects")
