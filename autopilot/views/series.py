"""The curve of one metric, downsampled so that a run of any length fits in bounded memory."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# A bucket is a run of neighbouring readings, held as one column of these rows.
# COUNT, TOTAL, LOW and HIGH cover its finite readings; BAD counts the others.
FIRST, LAST, COUNT, TOTAL, LOW, HIGH, BAD = range(7)
_MERGE = (np.minimum, np.maximum, np.add, np.add, np.fmin, np.fmax, np.add)

_CAPACITY = 8192  # buckets; downsampling brings them down to half
_FRESH = 128  # the newest readings stay unmerged, since a decision may follow that needs them


class Series:
    """One metric's readings, in ever wider buckets that keep their mean, extremes and any NaN."""

    def __init__(self, full_detail: Sequence[tuple[int, int]] = ()) -> None:
        self.last = math.nan
        self._full_detail = full_detail  # step ranges never merged; the caller adds to it
        self._blocks: list[Floats] = [np.empty((len(_MERGE), 0))]
        self._size = 0
        self._width = 1.0

    def extend(self, steps: Floats, values: Floats) -> None:
        finite = np.isfinite(values)
        good = np.where(finite, values, np.nan)
        total = np.where(finite, values, 0.0)
        self._blocks.append(np.array([steps, steps, finite, total, good, good, ~finite]))
        self._size += len(steps)
        self.last = float(values[-1])
        if self._size > _CAPACITY:
            self._downsample()

    def buckets(self) -> Floats:
        """Rows `FIRST` to `BAD`, with the buckets in step order."""
        if len(self._blocks) > 1:
            joined = np.concatenate(self._blocks, axis=1)
            if (joined[FIRST, 1:] < joined[FIRST, :-1]).any():
                joined = joined[:, joined[FIRST].argsort(kind="stable")]
            self._blocks = [joined]
        return self._blocks[0]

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
        self._blocks, self._size = [kept], kept.shape[1]
        self.last = float(means(kept)[-1]) if self._size else math.nan

    def copy(self) -> "Series":
        """A copy that shares the data, which is safe because no block is changed in place."""
        copied = Series()
        copied.last, copied._blocks, copied._size = self.last, [self.buckets()], self._size
        return copied

    def __len__(self) -> int:
        return self._size

    def _downsample(self) -> None:
        buckets = self.buckets()
        old, fresh = buckets[:, :-_FRESH], buckets[:, -_FRESH:]
        steps = old[FIRST]
        unmerged = np.zeros(len(steps), dtype=bool)
        for first, last in self._full_detail:
            unmerged[steps.searchsorted(first) : steps.searchsorted(last, "right")] = True
        while True:
            keys = np.where(unmerged, steps + 0.5, np.floor(steps / self._width) * self._width)
            if np.count_nonzero(np.diff(keys)) < _CAPACITY // 2 or self._width > 2**63:
                break
            self._width *= 2
        self._blocks = [np.concatenate([merge(old, keys), fresh], axis=1)]
        self._size = self._blocks[0].shape[1]


def merge(buckets: Floats, keys: Floats) -> Floats:
    """Joins the neighbours that have equal keys."""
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
