"""Copies an optimizer or a scheduler, so that a trial step does not affect the original."""

import copy
from collections import OrderedDict
from typing import Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from autopilot._torch import private

T = TypeVar("T")


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def memo_sharing_parameters(optimizer: Optimizer) -> dict[int, Any]:
    """A `deepcopy` memo with which a clone has its own state but updates the real parameters."""
    return {id(parameter): parameter for parameter in parameters_of(optimizer)}


def clone_without_hooks(original: T, memo: dict[int, Any]) -> T:
    """A deep copy without hooks or patched methods, which would report back to the original.

    `copy.deepcopy` would keep a scheduler's patches and drop most of an optimizer's attributes.
    """
    kind = type(original)
    made = memo[id(original)] = object.__new__(kind)
    for key, value in vars(original).items():
        if private.is_hook_table(key):
            vars(made)[key] = OrderedDict()
        elif not callable(getattr(kind, key, None)):
            vars(made)[key] = copy.deepcopy(value, memo)
    return made
