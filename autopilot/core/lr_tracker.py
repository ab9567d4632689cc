"""What the loop's own learning rate is doing. It keeps the loop's clock through rollbacks."""

import math

from autopilot.core.records import Observation
from autopilot.core.stateful import Stateful

_JUMP = 3.0  # a change by this factor in one step is not a warm-up or a decay
_STAIR = 1.2
_ONE_LEAP_STEPS = 5
_BLAME_STEPS = 10
_JUMP_MEMORY = 200  # steps for which a jump is suspected of a fault
_RESTART_GRACE = 50


class LrTracker(Stateful):
    def __init__(self) -> None:
        self.rate = 0.0
        self.step = 0
        self.values = 0
        self.peak = 0.0
        self.peak_step = 0
        self.rise = -1  # steps over which the peak has been rising
        self.trough = 0.0
        self.jump = 1.0  # how far the rate leapt past its peak, until it drops back
        self.last_jump = 1.0
        self.jump_step = 0
        self.rate_before = 0.0  # before that jump
        self.restart_until = 0

    def add(self, seen: Observation) -> None:
        step, rate = seen.step, seen.metrics.get("scheduled_lr", seen.metrics.get("lr", -1.0))
        if not 0.0 <= rate < 1e30:
            return
        previous, stride, dropped = self.rate, step - self.step, self.ends_jump(rate)
        self.rate, self.step = rate, step
        self.values += 1
        if rate > self.peak:
            sudden = stride == 1 and self.values > 3 and rate >= _STAIR * self.peak > 0.0
            if sudden and not seen.facts.get("unfrozen"):  # new parameters have a rate of their own
                self._note_step_up(rate / self.peak)
            elif self.jump == 1.0 and rate < 1.01 * self.peak and rate > 2 * self.trough:
                self.restart_until = step + _RESTART_GRACE
            self.rise = self.rise + step - self.peak_step if self.values > 1 else -1
            self.peak = self.trough = rate
            self.peak_step = step
        elif rate < previous:
            self.trough = rate
            if dropped:
                self.peak /= self.jump  # a surge proves nothing about the rates that are safe
                self.jump = 1.0
        elif rate > previous and rate > 2 * self.trough:
            self.restart_until = step + _RESTART_GRACE

    def _note_step_up(self, ratio: float) -> None:
        """A leap that comes well after another is a warm-up's next stair, and supersedes it."""
        if self.step - self.jump_step <= _ONE_LEAP_STEPS:
            ratio = min(ratio * self.jump, 1e30)
        self.jump = self.last_jump = ratio if ratio >= _JUMP else 1.0
        self.rate_before = self.rate / ratio
        self.jump_step = self.step

    def jump_behind(self, onset: int, relapse: bool) -> float:
        """The jump that a fault can be blamed on: it began with it, or has now come twice."""
        return self.recent_jump if relapse or onset - self.jump_step <= _BLAME_STEPS else 1.0

    def ends_jump(self, rate: float) -> bool:
        """A drop that is small beside the jump is a stair of the schedule's own."""
        return self.jump > 1.0 and rate * max(_JUMP, math.sqrt(self.jump)) <= self.rate

    def acquit(self) -> None:
        """The jump has been cancelled, so it is to blame for nothing that follows."""
        self.last_jump = 1.0

    @property
    def recent_jump(self) -> float:
        return self.last_jump if self.step - self.jump_step <= _JUMP_MEMORY else 1.0

    @property
    def restarting(self) -> bool:
        """The rate is climbing back to a height it has had: the loss is meant to rise."""
        return self.step < self.restart_until

    @property
    def warming_up(self) -> bool:
        """Some warm-ups rise once an epoch, and some logs round the rate."""
        return 0 < self.peak == self.rate and self.step - self.peak_step <= 0.1 * self.rise
