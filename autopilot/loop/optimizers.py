"""Several optimizers of one model: their steps make one update, and their pilots one run."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from autopilot._torch import loop_hooks
from autopilot._torch.wrappers import members_of, parameters_of
from autopilot.backends.base import GradientMarks
from autopilot.loop.controller import Controller
from autopilot.state.objects import group_obstacle

Check = Callable[[Tensor | None, bool], bool]

_SHARED_SETTINGS = ("policies", "detectors", "clip_norm", "dry_run")


class OptimizerTurns(loop_hooks.LoopListener):
    """Tracks which optimizers have stepped in the present update.

    An update lasts until an optimizer steps for the second time. It is checked when the first one
    steps, and the answer holds for the others. One whose gradients were not part of that check,
    as with a GAN's second network, has them checked for being finite.
    """

    def __init__(self, controller: Controller) -> None:
        self._controller, self._objects, self._meter = (
            controller,
            controller.objects,
            controller.meter,
        )
        self._backend = controller.objects.backend
        self._stepped: set[int] = set()  # optimizers, by id, in this update
        self._checked: set[int] = set()  # those whose gradients are as the check saw them
        self._left_over: dict[
            int, GradientMarks
        ] = {}  # the gradients before the latest backward passes
        self._allowed = True
        loop_hooks.subscribe(self)

    def close(self) -> None:
        loop_hooks.unsubscribe(self)

    @property
    def all_have_stepped(self) -> bool:
        return len(self._stepped) == len(members_of(self._objects.optimizer))

    def before_backward(self, tensors: Sequence[Any]) -> None:
        if self._stepped and not self._left_over:
            members = members_of(self._objects.optimizer)
            self._left_over = {
                id(one): self._backend.gradient_marks(parameters_of(one)) for one in members
            }

    def after_backward(self, tensors: Sequence[Any], gradients: Sequence[Any]) -> None:
        self._checked.clear()

    def allows_step(
        self,
        optimizer: Optimizer,
        scale: Tensor | None,
        scaled: bool,
        check: Check,
        all_ranks_come: bool,
    ) -> bool:
        """Whether `optimizer` may step. `check` decides on a new update.

        Without `all_ranks_come`, some have run out of batches, and DDP has reduced the gradients.
        """
        key = id(optimizer)
        same_update = bool(self._stepped) and key not in self._stepped
        if same_update and self._allowed and key not in self._checked:
            same_update = self._clip_if_finite(optimizer, scale if scaled else None, all_ranks_come)
        if same_update:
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
        hidden = (parameter for other in others for parameter in parameters_of(other))
        with self._backend.without_gradients(hidden):
            yield [member for member in members if member not in others]

    def _is_unrelated(self, other: Optimizer, first: Optimizer) -> bool:
        if self._backend.gradients_are_scaled(first) != self._backend.gradients_are_scaled(other):
            return True
        return self._left_over.get(id(other)) == self._backend.gradient_marks(parameters_of(other))

    def _clip_if_finite(self, optimizer: Optimizer, scale: Tensor | None, gather: bool) -> bool:
        gradients = self._meter.gradients_of(optimizer)
        try:
            gradients.collect()
            norms = gradients.norms()
            norm = math.hypot(*torch.stack(norms).tolist()) if norms else 0.0
            factor = 1.0 if scale is None else float(scale)
            norm /= factor
            if gather:
                norm = self._controller.layout.combine_norms(self._controller.ranks.gather(norm))
            limit = self._controller.overrides_for(math.nan)[2]
            if limit is not None:
                gradients.clip(limit, norm, factor, not self._objects.sharded)
            return math.isfinite(norm)
        finally:
            gradients.release()


class SharedLossWatch(loop_hooks.LoopListener):
    """Watches the first update of a pilot that shares its model with older ones.

    It is handed over to the oldest for which one backward pass filled both optimizers' gradients,
    and both then stepped. The networks of a GAN take turns, so they stay apart even in one module.
    """

    def __init__(self, runs: list[Controller], hand_over: Callable[[int], None]) -> None:
        """`runs` has the new one first. `hand_over` gets an index among the older ones."""
        self._runs = runs
        self._hand_over: Callable[[int], None] | None = hand_over
        self._recorder = runs[0].recorder
        self._steps = [run.steps for run in runs]
        self._marks: list[GradientMarks] = []
        self._filled: list[bool] = []  # for each run, by the latest backward pass
        loop_hooks.subscribe(self)

    def close(self) -> None:
        self._runs, self._marks, self._hand_over = [], [], None
        loop_hooks.unsubscribe(self)

    def before_backward(self, tensors: Sequence[Any]) -> None:
        # The handing over waits for this moment, when no optimizer is running its hooks.
        steps, hand_over = [run.steps for run in self._runs], self._hand_over
        made = [now - before for now, before in zip(steps, self._steps, strict=True)]
        self._steps = steps
        if made[0] != 1 or not self._filled:
            self._marks = self._take_marks()
            return
        is_open = [not run.recorder.closed for run in self._runs]
        self.close()
        for index in range(1, len(made)):
            together = self._filled[0] and self._filled[index] and made[index] == 1
            if together and is_open[index] and hand_over is not None:
                hand_over(index - 1)
                return

    def after_backward(self, tensors: Sequence[Any], gradients: Sequence[Any]) -> None:
        if self._marks:
            pairs = zip(self._take_marks(), self._marks, strict=True)
            self._filled = [now != before for now, before in pairs]

    def failed(self, error: Exception) -> None:
        self._recorder.warn(f"the optimizers of this model are guarded apart ({error})")

    def _take_marks(self) -> list[GradientMarks]:
        return [run.objects.backend.gradient_marks(run.objects.optimized()) for run in self._runs]


def obstacle_to_sharing(first: Controller, other: Controller) -> str | None:
    """Why two pilots' optimizers cannot be guarded as one run, or None if they can."""
    configs = first.engine.config, other.engine.config
    if any(getattr(configs[0], name) != getattr(configs[1], name) for name in _SHARED_SETTINGS):
        return "their policies differ"
    if first.objects.scaler is not other.objects.scaler:
        return "their scalers differ"
    if first.objects.sharded:
        return "the model is sharded"
    return group_obstacle([first.objects.optimizer, other.objects.optimizer])
