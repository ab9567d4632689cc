"""Notices that the loop has written the weights between two updates, by their version counters.

`reset_parameters`, `load_state_dict` and in-place operations under `no_grad` all move a tensor's
counter, and are the user's own doing. A write through `.data` does not, like a hardware fault.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from autopilot.torch_utils import compat
from autopilot.training.objects import TrainingObjects
from autopilot.training.update_sampler import choose_sampled, sample_each

_HABIT_STEPS = 10  # writes this close together, such as a clamp at each step, are a habit
_ROUNDING = 0.01  # of a tensor's size; schedule-free optimizers swap by arithmetic, maybe in bf16


class TrackedWrites:
    """Compares the optimized parameters' version counters with those last marked.

    Weights that were swapped out and back, as for the validation of an average, count as not
    written. That takes a sample of their values at each mark, which is kept only while
    `keeps_values` is set. The first write sets it. An error turns the tracking off.
    """

    def __init__(self, objects: TrainingObjects, warn: Callable[[str], None]) -> None:
        self._objects, self._warn = objects, warn
        self._marked: list[int] | None = None
        self._sampled: list[Tensor] = []
        self._values: Tensor | None = None
        self.habit_until = 0  # a write before this step is part of a habit
        self._works = True
        self.keeps_values = False

    def mark(self, with_values: bool = False) -> None:
        """Called after each change that the optimizer or autopilot makes."""
        if not self._works:
            return
        try:
            before, self._marked = self._marked, self._versions()
            if before is None or len(before) != len(self._marked):
                self._sampled = []
            self._values = None
            if with_values or self.keeps_values:
                self._sampled = self._sampled or choose_sampled(self._objects, _is_trained)
                self._values = torch.cat(sample_each(self._sampled)) if self._sampled else None
        except Exception as error:
            self._fail(error)

    def check(self, step: int) -> bool:
        """Whether the weights were written since the mark, other than by habit."""
        if not self._works:
            return False
        try:
            marked, now = self._marked, self._versions()
            if marked is None or marked == now or len(marked) != len(now):  # a new group is none
                return False
            self._marked, self.keeps_values = now, True
            habit = self.habitual(step)
            if not habit and self._swapped_back(marked, now):
                return False
        except Exception as error:
            self._fail(error)
            return False
        self.habit_until = step + _HABIT_STEPS
        return not habit

    def habitual(self, step: int) -> bool:
        return step < self.habit_until

    def resume(self, step: int, habitual: bool) -> None:
        """Goes on from `step`. Otherwise a habit's first write after a resume would be a change."""
        self.habit_until = step + _HABIT_STEPS if habitual else 0

    def _swapped_back(self, marked: list[int], now: list[int]) -> bool:
        """Whether every sampled tensor was written, and holds what it held at the mark."""
        versions = zip(self._objects.optimized(), marked, now, strict=True)
        written = {id(p) for p, before, after in versions if before != after}
        if self._values is None or any(id(p) not in written for p in self._sampled):
            return False
        values = sample_each(self._sampled)
        earlier = self._values.split([len(part) for part in values])
        close = []
        for new, old in zip(values, earlier, strict=True):
            new, old = (part.float().nan_to_num(torch.nan, 0.0, 0.0) for part in (new, old))
            close.append((new - old).norm() <= _ROUNDING * old.norm())
        return bool(torch.stack(close).all())

    def _versions(self) -> list[int]:
        versions: list[int] = []
        for group in self._objects.optimizer.param_groups:
            versions += map(compat.version, group["params"])
        return versions

    def _fail(self, error: Exception) -> None:
        self._works = False
        self._warn(
            f"writes to the weights cannot be noticed ({type(error).__name__}: {error}); call "
            "pilot.expect_change() when you reset or load them"
        )


def _is_trained(parameter: Tensor) -> bool:
    return parameter.requires_grad
