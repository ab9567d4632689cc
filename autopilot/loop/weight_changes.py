"""Finds out when the user has changed the weights on purpose, and samples updates when needed."""

import math
from collections.abc import Callable
from typing import Any

from autopilot.records import Facts
from autopilot.state.live_run import LiveRun

_FIRST_GAINS = 3
_GAIN_EVERY = 20  # steps; the wait doubles after each report


class WeightChanges:
    """The part of each update's cycle that watches the weights rather than the gradients.

    An error in the sampling turns it off, with a warning.
    """

    def __init__(self, live: LiveRun, warn: Callable[[str], None]) -> None:
        self._live, self._warn = live, warn
        self.has_facts = False  # for `add_facts`
        self.is_sampling = False  # the update in hand, so it needs `after_update`
        self._can_sample = True
        self._expected: str | None = None
        self.first_gains = _FIRST_GAINS  # clipped updates that are yet to be measured in any case
        self._report_gain = False
        self._gain_due, self._gain_wait = 0, _GAIN_EVERY

    def expect(self, reason: str) -> None:
        """The engine hears of it with the next update or validation, when the change is made."""
        self._expected, self.has_facts = reason, True

    def take_expected(self) -> Facts | None:
        """The change that `expect_change` has announced, if there is one."""
        reason, self._expected = self._expected, None
        return None if reason is None else {"reason": reason}

    def add_facts(self, facts: dict[str, Any]) -> None:
        """Adds an announced change, and a measured update, to the facts of the update in hand."""
        self.has_facts = False
        if expected := self.take_expected():
            facts["expected"] = expected
        if self._report_gain:
            gain, self._report_gain = self._live.sampler.update_gain(), False
            if math.isfinite(gain):
                facts["update_gain"] = gain

    def note_clip(self, step: int, rate: float, loss_scale: float, suspected: bool) -> None:
        """Has the first clipped updates measured, and now and then one if the clip is `suspected`.

        Only the latter are reported, which costs one more read from the device.
        """
        if not self._can_sample:
            return
        self._report_gain = suspected and step >= self._gain_due
        if self._report_gain:
            self.has_facts = True
            self._gain_due, self._gain_wait = step + self._gain_wait, 2 * self._gain_wait
        elif not self.first_gains:
            return
        self.first_gains = max(self.first_gains - 1, 0)
        self.is_sampling = True
        try:
            self._live.sampler.before_update(step, rate, loss_scale)
        except Exception as error:
            self._stop_sampling(error)

    def after_update(self) -> None:
        self.is_sampling = False
        try:
            self._live.sampler.after_update()
        except Exception as error:
            self._stop_sampling(error)

    def _stop_sampling(self, error: Exception) -> None:
        self._can_sample = self._report_gain = False
        self._live.sampler.clear()
        self._warn(
            f"the updates cannot be sampled ({type(error).__name__}: {error}), so a clip that "
            "is too tight may go unnamed"
        )
