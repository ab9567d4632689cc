"""Finds out when the user has changed the weights on purpose, and samples updates when needed."""

import math

from autopilot.core.records import Facts
from autopilot.training.live_run import LiveRun
from autopilot.training.step_metrics import StepMetrics

_GAIN_EVERY = 20  # steps; the wait doubles after each measurement


class WeightChanges:
    """The part of each update's cycle that watches the weights rather than the gradients."""

    def __init__(self, live: LiveRun) -> None:
        self._live = live
        self._expected: str | None = None
        self._sampling = False
        self._gain_rate: float | None = None  # the rate of the update whose gain is being measured
        self.gain_due, self._gain_wait = 0, _GAIN_EVERY

    def expect(self, reason: str) -> None:
        self._expected = reason

    def take_expected(self) -> Facts | None:
        """The change that `expect_change` has announced, if there is one."""
        reason, self._expected = self._expected, None
        return None if reason is None else {"reason": reason}

    def before_decision(self, step: int, reading: StepMetrics, sample: bool) -> None:
        """Adds any deliberate change, and any measured update, to this rank's reading."""
        writes, sampler = self._live.writes, self._live.sampler
        if self._gain_rate is not None:
            gain, self._gain_rate = sampler.update_gain(self._gain_rate), None
            if math.isfinite(gain):
                reading.facts["update_gain"] = gain
        written = writes.check(step)
        if self._expected is not None or written:
            reading.facts["change"] = self.take_expected() or {"tracked_write": True}
        if sample or writes.habitual(step):
            self._sampling = True
            sampler.before_update()
        elif self._sampling:
            self._sampling = False
            sampler.clear()

    def measure_gain(self, step: int, rate: float) -> None:
        """Has the coming update measured against its clipped gradient. It costs one more read."""
        self.gain_due, self._gain_wait = step + self._gain_wait, 2 * self._gain_wait
        if not self._sampling:
            self._sampling = True
            self._live.sampler.before_update()
        self._live.sampler.keep_gradient()
        self._gain_rate = rate

    def after_update(self) -> None:
        self._live.writes.mark()
        if self._sampling:
            self._live.sampler.after_update()
