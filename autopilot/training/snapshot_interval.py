"""How often a snapshot is taken."""

import math
import statistics
import time
from collections import deque

FIRST_INTERVAL = 25
LATER_INTERVAL = 200
LONGEST_INTERVAL = 1000
TIME_SHARE = 0.005
GREATEST_TIME_SHARE = 0.05  # what keeping to the longest interval may cost
SMALL_BYTES = 16 << 20  # a smaller state keeps the usual interval, so that runs repeat exactly


def usual_interval(step: int) -> int:
    """A longer run can spare more steps to a rollback: one in twenty of those so far."""
    return min(max(FIRST_INTERVAL, step // 20), LATER_INTERVAL)


class SnapshotInterval:
    """Spaces snapshots so that they take a small share of the run's time."""

    def __init__(self, every_steps: int | None) -> None:
        self.fixed = every_steps
        self._costs = {on_disk: deque[float](maxlen=3) for on_disk in (False, True)}  # seconds
        self._went_to_disk = deque[bool](maxlen=4)
        self._began = 0.0
        self.due_at = (every_steps or FIRST_INTERVAL) + 1

    def start(self) -> None:
        """Call it before a snapshot is copied, and `stop` with its size afterwards."""
        self._began = time.perf_counter()

    def stop(self, size: int, on_disk: bool = False) -> None:
        if size > SMALL_BYTES:
            # Half as much again for the check that the state is finite, which reads it once more.
            self._costs[on_disk].append(1.5 * (time.perf_counter() - self._began))
            self._went_to_disk.append(on_disk)

    def interval(self, step: int, step_seconds: float) -> int:
        """The number of steps until the next snapshot."""
        # For each place the least that it has lately taken, since a busy machine only ever adds.
        cost = statistics.fmean([min(self._costs[place]) for place in self._went_to_disk] or [0.0])
        cost_in_steps = cost / step_seconds if step_seconds > 0 else 0.0
        longest = max(LONGEST_INTERVAL, cost_in_steps / GREATEST_TIME_SHARE)
        affordable = math.ceil(min(cost_in_steps / TIME_SHARE, longest))
        return self.fixed or max(usual_interval(step), affordable)
