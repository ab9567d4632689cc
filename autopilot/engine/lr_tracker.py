"""Follows the learning rate that the loop itself sets: warm-ups, restarts and sudden jumps."""

import math

from autopilot.engine.stored_state import StoredLrHistory
from autopilot.records import Observation

_JUMP = 3.0  # a rise by this factor past the peak is neither a warm-up nor a restart
_STAIR = 1.2  # the least rise in one step that can be part of a jump
_ONE_JUMP_STEPS = 5  # rises this close together are one jump
_BLAME_STEPS = 10  # a fault that begins this soon after a jump is blamed on it
_JUMP_MEMORY = 200  # steps for which a jump stays under suspicion
_RESTART_GRACE = 50


class LrTracker:
    """The history of the loop's own rate. A rollback does not rewind it."""

    def __init__(self) -> None:
        self.rate = 0.0
        self.step = 0
        self.values = 0
        self.peak = 0.0
        self.peak_step = 0
        self.rise = -1  # steps over which the peak has been rising
        self.trough = 0.0
        self.jump = 1.0  # how far the rate jumped past its peak; 1 once it has dropped back
        self.last_jump = 1.0  # the same, but kept after the drop
        self.jump_step = 0
        self.rate_before = 0.0  # before that jump
        self.restart_until = 0

    def add(self, seen: Observation) -> None:
        step, rate = seen.step, seen.metrics.get("scheduled_lr", seen.metrics.get("lr", -1.0))
        if not 0.0 <= rate < 1e30:
            return
        previous, stride = self.rate, step - self.step
        dropped = self.jump > 1.0 and self.ends_jump(rate)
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
        """A rise that comes well after another is a warm-up's next stair, and replaces it."""
        if self.step - self.jump_step <= _ONE_JUMP_STEPS:
            ratio = min(ratio * self.jump, 1e30)
        self.jump = self.last_jump = ratio if ratio >= _JUMP else 1.0
        self.rate_before = self.rate / ratio
        self.jump_step = self.step

    def jump_behind(self, onset: int, relapse: bool) -> float:
        """The size of the jump that a fault began with, or that it has now followed twice."""
        return self.recent_jump if relapse or onset - self.jump_step <= _BLAME_STEPS else 1.0

    def ends_jump(self, rate: float) -> bool:
        """Whether `rate` takes the jump back. A much smaller drop is the schedule's own decay."""
        return self.jump > 1.0 and rate * max(_JUMP, math.sqrt(self.jump)) <= self.rate

    def note_jump_answered(self) -> None:
        """A jump that was cancelled or met with a lasting cut is not blamed for later faults.

        Cancelling it on top of a cut would leave a rate far below the one from before it.
        """
        self.last_jump = 1.0

    @property
    def recent_jump(self) -> float:
        return self.last_jump if self.step - self.jump_step <= _JUMP_MEMORY else 1.0

    @property
    def restarting(self) -> bool:
        """Whether the rate is climbing back to a height it has had, so the loss may rise."""
        return self.step < self.restart_until

    @property
    def warming_up(self) -> bool:
        """Whether the rate is still rising. It may pause: some warm-ups rise once an epoch."""
        return 0 < self.peak == self.rate and self.step - self.peak_step <= 0.1 * self.rise

    def store(self) -> StoredLrHistory:
        return StoredLrHistory(
            rate=self.rate,
            step=self.step,
            values=self.values,
            peak=self.peak,
            peak_step=self.peak_step,
            rising_steps=self.rise,
            trough=self.trough,
            jump=self.jump,
            last_jump=self.last_jump,
            jump_step=self.jump_step,
            rate_before_jump=self.rate_before,
            restart_until=self.restart_until,
        )

    def load(self, stored: StoredLrHistory) -> None:
        self.rate, self.step, self.values = stored.rate, stored.step, stored.values
        self.peak, self.peak_step, self.rise = stored.peak, stored.peak_step, stored.rising_steps
        self.trough, self.restart_until = stored.trough, stored.restart_until
        self.jump, self.last_jump, self.jump_step = stored.jump, stored.last_jump, stored.jump_step
        self.rate_before = stored.rate_before_jump
