"""A run's curves in bounded memory, and what the loss's curve says about its learning."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields

import numpy as np
import numpy.ma  # `median` imports it, and a fork during that leaves the child stuck
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# A bucket is a run of neighbouring readings, held as one column of these rows.
# COUNT, TOTAL, LOW and HIGH cover its finite readings; BAD counts the others.
FIRST, LAST, COUNT, TOTAL, LOW, HIGH, BAD = range(7)
_MERGE = (np.minimum, np.maximum, np.add, np.add, np.fmin, np.fmax, np.add)

_CAPACITY = 8192  # buckets; downsampling brings them down to half
_FRESH = 128  # the newest readings stay unmerged, since a decision may follow that needs them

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


class Series:
    """One metric's readings, in ever wider buckets that keep their mean, extremes and any NaN."""

    def __init__(self, full_detail: Sequence[tuple[int, int]] = ()) -> None:
        self.last = math.nan
        self._full_detail = full_detail  # step ranges never merged; the caller adds to it
        self._pieces: list[Floats] = [np.empty((len(_MERGE), 0))]
        self._size = 0
        self._width = 1.0

    def extend(self, steps: Floats, values: Floats) -> None:
        finite = np.isfinite(values)
        good = np.where(finite, values, np.nan)
        total = np.where(finite, values, 0.0)
        self._pieces.append(np.array([steps, steps, finite, total, good, good, ~finite]))
        self._size += len(steps)
        self.last = float(values[-1])
        if self._size > _CAPACITY:
            self._downsample()

    def buckets(self) -> Floats:
        """Rows `FIRST` to `BAD`, with the buckets in step order."""
        if len(self._pieces) > 1:
            whole = np.concatenate(self._pieces, axis=1)
            if (whole[FIRST, 1:] < whole[FIRST, :-1]).any():
                whole = whole[:, whole[FIRST].argsort(kind="stable")]
            self._pieces = [whole]
        return self._pieces[0]

    def mean(self, after: float = -math.inf) -> float | None:
        """The mean of the finite readings later than step `after`, to the nearest bucket."""
        buckets = self.buckets()
        recent = buckets[:, buckets[LAST] > after]
        count = float(recent[COUNT].sum())
        return sum(recent[TOTAL].tolist()) / count if count else None

    def at(self, step: int) -> float | None:
        """The reading of that step, or the mean of the bucket that holds it."""
        buckets = self.buckets()
        holding = buckets[:, (buckets[FIRST] <= step) & (buckets[LAST] >= step)]
        return float(means(holding)[-1]) if holding.size else None

    def drop_after(self, step: int) -> None:
        buckets = self.buckets()
        kept = buckets[:, buckets[FIRST] <= step]
        kept[LAST] = np.minimum(kept[LAST], step)
        self._pieces, self._size = [kept], kept.shape[1]
        self.last = float(means(kept)[-1]) if self._size else math.nan

    def even_buckets(self) -> Floats:
        """As `buckets`, with the newest readings merged as widely as the older ones."""
        buckets = self.buckets()
        return merge(buckets, self._keys(buckets)) if self._width > 1 else buckets

    def copy(self) -> "Series":
        """A copy that shares the data, which is safe because no array is changed in place."""
        copied = copy.copy(self)
        copied._pieces = [self.buckets()]
        return copied

    def __len__(self) -> int:
        return self._size

    def _downsample(self) -> None:
        buckets = self.buckets()
        old, fresh = buckets[:, :-_FRESH], buckets[:, -_FRESH:]
        while np.count_nonzero(np.diff(self._keys(old))) >= _CAPACITY // 2 and self._width < 2**63:
            self._width *= 2
        self._pieces = [np.concatenate([merge(old, self._keys(old)), fresh], axis=1)]
        self._size = self._pieces[0].shape[1]

    def _keys(self, buckets: Floats) -> Floats:
        """Keys that are equal for the buckets that merge at the present width."""
        steps = buckets[FIRST]
        unmerged = np.zeros(len(steps), dtype=bool)
        for first, last in self._full_detail:
            unmerged[steps.searchsorted(first) : steps.searchsorted(last, "right")] = True
        keys: Floats = np.where(unmerged, steps + 0.5, np.floor(steps / self._width) * self._width)
        return keys


def merge(buckets: Floats, keys: Floats) -> Floats:
    """Merges the neighbours that have equal keys."""
    starts = np.flatnonzero(np.diff(keys, prepend=np.nan))
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array([op.reduceat(row, starts) for op, row in zip(_MERGE, buckets, strict=True)])


def means(buckets: Floats) -> Floats:
    """The mean of each bucket, or NaN where it has no finite reading."""
    with np.errstate(invalid="ignore"):
        mean: Floats = np.clip(buckets[TOTAL] / buckets[COUNT], buckets[LOW], buckets[HIGH])
    return mean


def middles(buckets: Floats) -> Floats:
    middle: Floats = (buckets[FIRST] + buckets[LAST]) / 2
    return middle


@dataclass(frozen=True, slots=True)
class Learning:
    """Whether a run has learned, by the levels of its loss over the steps that were kept.

    NaN is unknown, and fails each test.
    """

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

    @property
    def got_worse(self) -> bool:
        """Whether a cross-entropy ended clearly above its start. Other losses may by design."""
        judged = self.count >= _ENOUGH_LOSSES and self.chance > 0 and not self.objective_moves
        return judged and self._exceeds_noise(self.last - self.first)

    def is_at_its_best_after(self, step: int) -> bool:
        """Whether the run went on from `step` to as low a loss as it has ever had."""
        near_best = self.last <= self.best + _NEAR_BEST * abs(self.first - self.best)
        return self.has_learned and near_best and self.last_since > step

    def _fell_to(self, level: float) -> bool:
        return self._exceeds_noise(self.first - level)

    def _exceeds_noise(self, change: float) -> bool:
        return change > max(_SIGMAS * self.error, _LEAST_FALL * abs(self.first))
