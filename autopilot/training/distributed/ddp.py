"""Keeps a rank in step with DDP's collectives when its own pass was split or cut short.

In each step DDP broadcasts the buffers once and reduces every gradient bucket once. A rank that ran
out of memory still owes its part in both, or the others wait for ever. It pays with zeros, and all
ranks then discard that step's gradients.
"""

from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


class Reduction:
    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp = ddp

    def begin(self) -> None:
        # DDP sets this to a bool when its forward pass ends, so an int shows that it has not.
        vars(self._ddp)["require_forward_param_sync"] = int(self._ddp.require_forward_param_sync)

    def postponed(self) -> AbstractContextManager[None]:
        context: AbstractContextManager[None] = self._ddp.no_sync()
        return context

    def catch_up(self) -> None:
        """Reduces the gradients as they stand, through a pass that adds nothing to them."""
        ddp = self._ddp
        parameters = self._trained()
        if ddp.find_unused_parameters:
            parameters = [p for p in parameters if p.grad is not None] or parameters
        self._pass_over(parameters)

    def bucket_order(self) -> list[int]:
        """The order of the gradients in DDP's buckets, once it has learned it from a pass."""
        buckets = self._ddp._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices", "")
        return [int(index) for index in buckets.replace(",", " ").split()]

    def teach(self, order: list[int]) -> None:
        """Gives a new DDP the buckets of an old one: how three or more ranks' sum rounds depends
        on a gradient's place in them."""
        parameters = self._trained()
        if sorted(order) == list(range(len(parameters))) and not self._ddp.static_graph:
            # Autograd runs the latest operation first.
            self._pass_over([parameters[index] for index in reversed(order)])
            self._ddp.zero_grad(set_to_none=True)

    def _pass_over(self, parameters: list[Tensor]) -> None:
        ddp = self._ddp
        members = vars(ddp.module)
        shadowed = {name: members.get(name) for name in ("_call_impl", "_compiled_call_impl")}
        members.update(_call_impl=lambda *_: _zero(parameters), _compiled_call_impl=None)
        try:
            with torch.enable_grad():
                DistributedDataParallel.forward(ddp, None).backward()
        finally:
            for name, value in shadowed.items():
                del members[name]
                if value is not None:
                    members[name] = value

    def rescue(self, places: set[CodeType], synchronous: bool) -> bool:
        """Pays what a failed pass owes. `places` is the code on the failure's traceback."""
        try:
            return self._pay(places, synchronous)
        except (RuntimeError, MemoryError):  # not even the gradients fit
            return False

    def _pay(self, places: set[CodeType], synchronous: bool) -> bool:
        ddp: Any = self._ddp
        if ddp.static_graph:
            return False
        in_forward = DistributedDataParallel.forward.__code__ in places
        if synchronous and isinstance(ddp.require_forward_param_sync, bool) and not in_forward:
            if ddp.find_unused_parameters:  # which ones DDP has already written off is not known
                return False
            waiting = [p for p in self._trained() if p.grad is None]
            if waiting:
                _zero(waiting).backward()
            return bool(waiting)
        if in_forward:  # the broadcast comes first, so it has been made
            ddp.require_forward_param_sync = False
        self.catch_up()
        return True

    def _trained(self) -> list[Tensor]:
        return [p for p in self._ddp.module.parameters() if p.requires_grad]


def _zero(parameters: list[Tensor]) -> Tensor:
    return torch.stack([p.sum().float() for p in parameters]).sum() * 0.0
