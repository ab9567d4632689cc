"""The one test for "this signal has risen", used on the loss, the gradient norm and validation."""

import math
from dataclasses import dataclass, replace

_MEMORY = 30  # values in the running level and noise
_ALARM = 5.0  # standard deviations by which values must, between them, exceed the level
_SD_PER_MEAN_RISE = math.sqrt(math.pi)  # for independent normal values


@dataclass(slots=True)
class ChangeDetector:
    """A one-sided CUSUM test: it adds up how far each value lies above the running level.

    Each value counts by its standard deviations less one, so a small lasting rise raises the alarm
    after a while. One value can raise it alone only by setting a record, since some losses have
    heavy tails. An alarm is only a suspicion.
    """

    warm_up: int  # values before the first alarm
    follows_rises: bool = True  # false keeps the level at the lowest so far, for slow climbs
    count: int = 0
    level: float = math.nan
    noise: float = 0.0  # from the upward moves alone, so that a falling curve does not inflate it
    previous: float = math.nan
    score: float = 0.0
    record: float = 0.0  # the highest rise so far
    onset: int = 0  # the step at which the score left zero
    base: float = math.nan  # the level and the noise just before that
    base_noise: float = 0.0

    def __deepcopy__(self, memo: object) -> "ChangeDetector":
        return replace(self)  # it holds only numbers, and each snapshot copies several

    def add(self, step: int, value: float, least_rise: float) -> bool:
        """Returns whether the alarm is on. A rise below `least_rise` is no matter, however sure."""
        if not math.isfinite(value):
            return False
        self.count += 1
        if self.count == 1:
            self.level = self.previous = value
            return False
        if not self.score:
            self.onset, self.base, self.base_noise = step, self.level, self.noise
        unit = max(self.base_noise, least_rise, 1e-30)
        if self.count > self.warm_up:
            height = value - self.base
            most = _ALARM if height > 1.5 * self.record else _ALARM / 2.5
            if self.score or not height <= unit:  # otherwise the score stays at zero
                self.score = min(max(self.score + min(height / unit - 1, most), 0.0), _ALARM)
            if height > self.record:
                self.record = height
            if value > (highest := self.level + 3 * unit):  # an outlier must not drag the level up
                value = highest
        settled = self.count > _MEMORY
        memory, rises = (_MEMORY, _MEMORY) if settled else (self.count, self.count - 1)
        rise = value - self.previous if value > self.previous else 0.0
        self.noise += (_SD_PER_MEAN_RISE * rise - self.noise) / rises
        self.previous = value
        if self.follows_rises:
            self.level += (value - self.level) / memory
        else:
            self.level = min(self.level, value)
        return self.score == _ALARM
