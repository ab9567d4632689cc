"""Makes one update out of the steps of several optimizers."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from autopilot._torch import loop_hooks, private
from autopilot._torch.wrappers import members_of, parameters_of
from autopilot.loop.assembly import Components
from autopilot.loop.loss_capture import Marks, gradient_marks

Check = Callable[[Tensor | None, bool], bool]


class OptimizerTurns(loop_hooks.LoopListener):
    """Tracks which optimizers have stepped in the present update.

    An update lasts until an optimizer steps for the second time. It is checked when the first one
    steps, and the answer holds for the others. One whose gradients were not part of that check,
    as with a GAN's second network, has them checked for being finite.
    """

    def __init__(self, parts: Components) -> None:
        self._objects, self._ranks, self._layout = parts.objects, parts.ranks, parts.layout
        self._meter, self._controller = parts.meter, parts.controller
        self._cycle = parts.cycle
        self._stepped: set[int] = set()  # optimizers, by id, in this update
        self._checked: set[int] = set()  # those whose gradients are as the check saw them
        self._left_over: dict[int, Marks] = {}  # the gradients before the latest backward passes
        self._allowed = True
        loop_hooks.subscribe(self)

    def close(self) -> None:
        loop_hooks.unsubscribe(self)

    def before_backward(self, tensors: Sequence[Any]) -> None:
        if self._stepped and not self._left_over:
            members = members_of(self._objects.optimizer)
            self._left_over = {id(one): gradient_marks(parameters_of(one)) for one in members}

    def after_backward(self, tensors: Sequence[Any], gradients: Sequence[Any]) -> None:
        self._checked.clear()

    def allows_step(
        self, optimizer: Optimizer, scale: Tensor | None, scaled: bool, check: Check
    ) -> bool:
        """Whether `optimizer` may step. `check` decides on a new update."""
        key = id(optimizer)
        joins = bool(self._stepped) and key not in self._stepped
        if joins and self._allowed and key not in self._checked:
            joins = self._clip_if_finite(optimizer, scale if scaled else None)
        if joins:
            self._meter.forget_backward()
        else:
            self._stepped.clear()
            with self._without_unrelated_gradients(optimizer) as related:
                self._allowed = check(scale, scaled)
            self._checked = set(map(id, related))
        self._stepped.add(key)
        self._left_over = {}
        return self._allowed

    @contextlib.contextmanager
    def _without_unrelated_gradients(self, first: Optimizer) -> Iterator[list[Optimizer]]:
        """Hides those left over from an earlier update, and those on another loss scale."""
        members = members_of(self._objects.optimizer)
        others = [one for one in members if one is not first and self._is_unrelated(one, first)]
        hidden = [(p, p.grad) for other in others for p in parameters_of(other)]
        try:
            for parameter, _ in hidden:
                parameter.grad = None
            yield [member for member in members if member not in others]
        finally:
            for parameter, gradient in hidden:
                parameter.grad = gradient

    def _is_unrelated(self, other: Optimizer, first: Optimizer) -> bool:
        if (scaler := self._objects.scaler) is not None:
            scaled = [private.scaler_stage(scaler, one) is OptState.READY for one in (first, other)]
            if scaled[0] != scaled[1]:
                return True
        return self._left_over.get(id(other)) == gradient_marks(parameters_of(other))

    def _clip_if_finite(self, optimizer: Optimizer, scale: Tensor | None) -> bool:
        gradients = self._meter.gradients_of(optimizer)
        try:
            gradients.collect()
            norms = gradients.norms()
            norm = math.hypot(*torch.stack(norms).tolist()) if norms else 0.0
            factor = 1.0 if scale is None else float(scale)
            norm /= factor
            if not self._cycle.ranks_joined:  # those ranks do not come here, and DDP has reduced it
                norm = self._layout.combine_norms(self._ranks.gather(norm))
            limit = self._controller.overrides_for(math.nan)[2]
            if limit is not None:
                gradients.clip(limit, norm, factor, not self._objects.sharded)
            return math.isfinite(norm)
        finally:
            gradients.release()
