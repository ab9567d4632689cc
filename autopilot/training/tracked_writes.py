"""Notices that the loop has written the weights between two updates, by their version counters.

`reset_parameters`, `load_state_dict` and in-place operations under `no_grad` all move a tensor's
counter, and are the user's own doing. A write through `.data` does not, like a hardware fault.
"""

from autopilot.torch_utils import compat
from autopilot.training.objects import TrainingObjects

_HABIT_STEPS = 10  # writes this close together, such as a clamp at each step, are a habit


class TrackedWrites:
    """Compares the sum of the optimized parameters' version counters with the last one marked."""

    def __init__(self, objects: TrainingObjects) -> None:
        self._optimizer = objects.optimizer
        self._marked: tuple[int, int] | None = None
        self._last_write = -_HABIT_STEPS

    def mark(self) -> None:
        """Called after each change that the optimizer or autopilot makes."""
        self._marked = self._versions()

    def check(self, step: int) -> bool:
        """Whether the weights were written since the mark, other than by habit."""
        marked, now = self._marked, self._versions()
        if marked is None or marked == now or marked[0] != now[0]:  # a new group is no write
            return False
        self._marked = now
        habit = self.habitual(step)
        self._last_write = step
        return not habit

    def habitual(self, step: int) -> bool:
        return step - self._last_write < _HABIT_STEPS

    def _versions(self) -> tuple[int, int]:
        count = total = 0
        for group in self._optimizer.param_groups:
            count += len(group["params"])
            total += sum(map(compat.version, group["params"]))
        return count, total
