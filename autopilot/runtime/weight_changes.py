"""Finds out when the user has changed the weights on purpose, and samples updates when needed."""

import math
from collections.abc import Callable

from autopilot.core.records import Facts
from autopilot.training.live_run import LiveRun
from autopilot.training.step_metrics import StepMetrics

_FIRST_GAINS = 3
_GAIN_EVERY = 20  # steps; the wait doubles after each report


class WeightChanges:
    """The part of each update's cycle that watches the weights rather than the gradients.

    An error in the sampling turns it off, with a warning.
    """

    def __init__(self, live: LiveRun, warn: Callable[[str], None]) -> None:
        self._live, self._warn = live, warn
        self._can_sample = True
        self._expected: str | None = None
        self._sampling = False
        self.first_gains = _FIRST_GAINS  # clipped updates that are yet to be measured in any case
        self._report_gain = False
        self._gain_due, self._gain_wait = 0, _GAIN_EVERY

    def expect(self, reason: str) -> None:
        """The engine hears of it with the next update or validation, when the change is made."""
        self._expected = reason

    def take_expected(self) -> Facts | None:
        """The change that `expect_change` has announced, if there is one."""
        reason, self._expected = self._expected, None
        return None if reason is None else {"reason": reason}

    def before_decision(self, step: int, reading: StepMetrics, sample: bool) -> None:
        """Adds any deliberate change, and any measured update, to this rank's reading."""
        writes = self._live.writes
        written = writes.check(step)
        if self._expected is not None or written:
            reading.facts["change"] = self.take_expected() or {"tracked_write": True}
        wanted = self._can_sample and (sample or step < writes.habit_until)
        if not (wanted or self._sampling):
            return
        sampler = self._live.sampler
        try:
            if self._report_gain:
                gain, self._report_gain = sampler.update_gain(), False
                if math.isfinite(gain):
                    reading.facts["update_gain"] = gain
            self._sampling = wanted
            if wanted:
                sampler.before_update()
            else:
                sampler.clear()
        except Exception as error:
            self._stop_sampling(error)

    def note_clip(self, step: int, rate: float, loss_scale: float, suspected: bool) -> None:
        """Has the first clipped updates measured, and now and then one if the clip is `suspected`.

        Only the latter are reported, which costs one more read from the device.
        """
        if not self._can_sample:
            return
        self._report_gain = suspected and step >= self._gain_due
        if self._report_gain:
            self._gain_due, self._gain_wait = step + self._gain_wait, 2 * self._gain_wait
        elif not self.first_gains:
            return
        self.first_gains = max(self.first_gains - 1, 0)
        try:
            if not self._sampling:
                self._sampling = True
                self._live.sampler.before_update()
            self._live.sampler.keep_gradient(step, rate, loss_scale)
        except Exception as error:
            self._stop_sampling(error)

    def after_update(self) -> None:
        self._live.writes.mark(with_values=self._sampling)
        if self._sampling:
            try:
                self._live.sampler.after_update()
            except Exception as error:
                self._stop_sampling(error)

    def _stop_sampling(self, error: Exception) -> None:
        self._can_sample = self._sampling = self._report_gain = False
        self._live.sampler.clear()
        self._warn(
            f"the updates cannot be sampled ({type(error).__name__}: {error}), so writes through "
            ".data and a clip that is too tight may go unnamed"
        )
