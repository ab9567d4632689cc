"""Whether a run has learned, as far as its training loss can show that."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields

import numpy as np

from autopilot.views.series import COUNT, LAST, Series, means

_ENOUGH_LOSSES = 100  # a shorter run is a smoke test, which need not learn
_OPENING = 10  # readings that give the first level
_WINDOWS = 10  # a later level is the median over a tenth of the run
_LEAST_WINDOW = 20  # steps
_NEAR_CHANCE = 0.98  # a model that only guesses stays above this share of the chance loss
_ABOVE_CHANCE = 1.1  # far above it, a run that once learned may have been given a harder task
_TRAINED = 0.8  # one that starts below this share has been trained before
_LEAST_FALL = 0.05  # of the first level
_SIGMAS = 3.0
_NEAR_BEST = 0.1  # of the whole fall


@dataclass(frozen=True, slots=True)
class Learning:
    """The levels of the loss over the steps that were kept. NaN is unknown, and fails each test."""

    count: float = 0.0  # of the losses
    first: float = math.nan
    best: float = math.nan
    last: float = math.nan
    last_since: float = math.nan  # the step from which `last` is measured
    error: float = math.nan  # the standard error of `first`, the least certain level
    chance: float = math.nan  # the loss of a model that guesses
    objectives: float = 1.0  # 2 for several, as in a GAN, where one loss shows nothing

    @classmethod
    def measure(
        cls,
        loss: Series,
        sign: int,
        discarded: list[tuple[int, int]],
        chance: float,
        objectives: int,
    ) -> "Learning":
        """`sign` is -1 for a loss that is maximized."""
        buckets = loss.buckets()
        kept = buckets[COUNT] > 0
        for restored, last in discarded:
            kept &= (buckets[LAST] <= restored) | (buckets[LAST] > last)
        steps, values = buckets[LAST, kept], sign * means(buckets[:, kept])
        if not len(steps):
            return cls()
        width = max((steps[-1] - steps[0]) / _WINDOWS, _LEAST_WINDOW)
        age = (steps[-1] - steps) // width
        windows = np.split(values, np.flatnonzero(np.diff(age)) + 1)
        with np.errstate(all="ignore"):
            levels = [float(np.median(window)) for window in windows]
            first, spread = float(values[:_OPENING].mean()), float(windows[-1].std())
        return cls(
            count=float(buckets[COUNT, kept].sum()),
            first=first,
            best=min(levels[1:] or levels),  # the oldest window may hold a single reading
            last=levels[-1],
            last_since=float(steps[-len(windows[-1])]),
            error=spread / math.sqrt(min(len(values), _OPENING)),
            chance=chance,
            objectives=float(objectives),
        )

    @classmethod
    def from_stored(cls, stored: Mapping[str, float]) -> "Learning":
        return cls(**{f.name: stored[f.name] for f in fields(cls) if f.name in stored})

    def stored(self) -> dict[str, float]:
        """For the end record, from which a view can judge without reading every step."""
        return {name: value for name, value in asdict(self).items() if math.isfinite(value)}

    @property
    def objective_moves(self) -> bool:
        return self.objectives > 1

    @property
    def at_chance(self) -> bool:
        new_task = self.best < _TRAINED * self.chance and self.last > _ABOVE_CHANCE * self.chance
        return self.last >= _NEAR_CHANCE * self.chance and not (self.objective_moves or new_task)

    @property
    def ended_at_chance(self) -> bool:
        """Whether the model is no better than a guess, although it has had the time to learn."""
        return self.at_chance and self.count >= _ENOUGH_LOSSES

    @property
    def began_trained(self) -> bool:
        """Whether it was good from start to end, as in fine-tuning, so that flat is no fault."""
        return self.first < _TRAINED * self.chance and self.last < _TRAINED * self.chance

    @property
    def has_learned(self) -> bool:
        return self.began_trained or (self._fell_to(self.last) and not self.at_chance)

    @property
    def lost_its_gain(self) -> bool:
        """Whether the loss came down, and then went back to where it began.

        One that changes its sign, as a policy gradient's does, is no measure of learning.
        """
        judged = self.count >= _ENOUGH_LOSSES and not (self.objective_moves or self.began_trained)
        return judged and self.best > 0 and self._fell_to(self.best) and self.last >= self.first

    def is_at_its_best_after(self, step: int) -> bool:
        """Whether the run went on from `step` to as low a loss as it has ever had."""
        near_best = self.last <= self.best + _NEAR_BEST * abs(self.first - self.best)
        return self.has_learned and near_best and self.last_since > step

    def _fell_to(self, level: float) -> bool:
        return self.first - level > max(_SIGMAS * self.error, _LEAST_FALL * abs(self.first))
