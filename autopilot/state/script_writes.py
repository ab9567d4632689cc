"""Notices what the script writes to the weights between two updates.

Any such change is the script's own doing, unless it leaves values that only corrupted memory holds.
Version counters show an ordinary in-place write, and `WeightAliases` one through `.data` or NumPy.
Samples from after each update and before the next give its size. On a quiet run they shrink to a
glance. All the weights are read only after a write, or when a suspicion is tested.
"""

import math
import statistics
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from autopilot._torch import private
from autopilot._torch.tensors import read_all
from autopilot.engine.baseline import WINDOW
from autopilot.engine.thresholds import FAR
from autopilot.records import Facts
from autopilot.state.objects import TrainingObjects
from autopilot.state.weight_aliases import WeightAliases
from autopilot.state.weight_sample import Sample, WeightSample, differs, distances

_LEAST_WILD = 250.0  # a smaller move leaves nothing wild, even in float16
_RECURRING_STEPS = 10  # writes this close together, such as a clamp at each step, recur
_EARLY_STEPS = 2 * WINDOW  # in these, damage is put down to the rate, which is then cut hard
_LEAP = 10 * FAR


class _Update(NamedTuple):
    length: float
    rate: float
    grad_norm: float


class EarlyLeap:
    """Finds an update that is far longer than its rate and gradient explain, by the earlier ones.

    Only the first counts. One that comes again is the optimizer's way, as with RAdam.
    """

    def __init__(self) -> None:
        self._earlier: list[_Update] = []
        self._in_hand = (math.nan, math.nan)  # the rate and the norm of the update yet to be made
        self._found_at: int | None = None
        self._undone = False

    def add(self, step: int, last_length: float, rate: float, grad_norm: float) -> None:
        """Before update `step`, with how far the one before it moved the weights."""
        if step > _EARLY_STEPS or self._found_at is not None:
            return
        last, self._in_hand = _Update(last_length, *self._in_hand), (rate, grad_norm)
        if not all(0 < value < math.inf for value in last):
            return
        explained = (
            one.length * max(last.rate / one.rate, 1.0) * max(last.grad_norm / one.grad_norm, 1.0)
            for one in self._earlier
        )
        if last.length > _LEAP * max(explained, default=math.inf):
            self._found_at = step
        self._earlier.append(last)

    def note_rollback(self) -> None:
        self._undone = self._found_at is not None

    def is_recent(self, step: int) -> bool:
        return self._found_at is not None and not self._undone and step <= self._found_at + WINDOW


class ScriptWrites:
    """Compares the weights before each update with those that the last one left.

    Weights that were swapped out and back, as for the validation of an average, count as not
    written. An error turns the comparison off.
    """

    def __init__(self, objects: TrainingObjects, warn: Callable[[str], None]) -> None:
        self._objects, self._warn = objects, warn
        self._works = True
        self._sample: WeightSample | None = None
        self._aliases: WeightAliases | None = None
        self._quiet = False  # no write or long update is recent, so the moves are not measured
        self._glancing = False  # the samples are only glances
        self._longest = 0.0  # the highest product of the rate and the gradient's norm
        self._measure_until = _EARLY_STEPS
        self._versions: list[int] = []  # of the optimizer's parameters, at the mark
        # The samples from before the last update, from after it, and from before the one in hand.
        self._earlier: Sample = torch.zeros(0)
        self._marked: Sample = self._earlier
        self._now: Sample = self._earlier
        self._updates: deque[float] = deque(maxlen=WINDOW)  # how far the measured ones moved it
        self._writes: deque[float] = deque(maxlen=WINDOW)  # and the recurring write after each
        self._recurring_sizes: deque[float] = deque(maxlen=_RECURRING_STEPS)  # of the latest writes
        self._recurring_until = self._corrupted_until = -1
        self.early_leap = EarlyLeap()
        self.found_write = False  # in the latest check

    def mark(self) -> None:
        """Called after each update."""
        if not self._works:
            return
        try:
            if self._sample is None or self._aliases is None:
                self._sample = WeightSample(self._objects)
                # Beside master weights they share one buffer, and each would be summed every step.
                has_masters = self._objects.backend.has_master_weights
                self._aliases = WeightAliases([] if has_masters else self._sample.trained)
                self._marked = self._now = self._sample.take()
            else:
                self._marked = self._sample.glance() if self._glancing else self._sample.take()
                if self._aliases.any_taken:
                    self._aliases.mark()
            self._versions = [*map(private.version, self._sample.optimized)]
        except Exception as error:
            self._fail(error)

    def forget(self) -> None:
        """Called when autopilot itself has replaced the weights, or other ones begin to train."""
        self.close()
        self._corrupted_until, self._quiet, self._glancing = -1, False, False
        self._updates.clear()
        self._writes.clear()
        self.early_leap.note_rollback()
        self.mark()

    def close(self) -> None:
        if self._aliases is not None:
            self._aliases.close()
        self._sample = self._aliases = None

    def measure(self) -> list[Tensor]:
        """Before an update: the numbers that `check` needs, to be read with the update's others.

        They are how far the last update moved the sample and how far it has moved since. On a quiet
        run it is enough to know whether it has: one number, or none where that is known here.
        """
        if (sample := self._sample) is None:
            self.mark()
            return []
        try:
            glances = self._glancing and sample.may_glance()
            self._earlier, self._now = self._now, sample.glance() if glances else sample.take()
            marked, now = self._marked, self._now
            if self._quiet:
                if type(marked) is type(now) is tuple and marked == now:
                    return []
                if (changed := differs(marked, now)) is not None:
                    return [changed]
            return distances(marked, self._earlier, now)
        except Exception as error:
            self._fail(error)
            return []

    def check(self, step: int, measured: list[float], rate: float, norm: float) -> Facts | None:
        """The facts of a change, if the script has written the weights other than routinely.

        `rate` and the gradient's `norm` are those of the update in hand.
        """
        if (sample := self._sample) is None or self._aliases is None:
            return None
        try:
            marks, self._versions = self._versions, [*map(private.version, sample.optimized)]
            tracked: set[int] = set()
            changed: set[int] = set()
            if self._aliases.any_taken:
                tracked, changed = self._aliases.written(), self._aliases.changed()
            if marks != self._versions:
                counters = zip(sample.optimized, marks, self._versions, strict=True)
                tracked |= {id(p) for p, then, now in counters if then != now}
            self.found_write, facts = bool(tracked or changed), None
            if self.found_write or len(measured) > 1 or any(measured):
                if len(measured) < 2:
                    measured = read_all(distances(self._marked, self._earlier, self._now))
                update, size = measured
                self.early_leap.add(step, update, rate, norm)
                self._updates.extend([update] * (WINDOW if self._quiet else 1))
                self._writes.append(0.0)
                self.found_write |= bool(size)
                if self.found_write:
                    facts = self._judge(step, sample, size, tracked, changed)
            if self.found_write or not self._quiet or rate * norm > self._longest:
                self._plan_samples(step, sample, rate * norm)
            return facts
        except Exception as error:
            self._fail(error)
            return None
        finally:
            self._marked = self._now  # a GradScaler may skip the update and its mark

    def _plan_samples(self, step: int, sample: WeightSample, length: float) -> None:
        """What a long update does must be measured, or it could pass for corrupted memory."""
        if self._longest < length < math.inf:
            if length > FAR * self._longest:
                self._measure_until = max(self._measure_until, step + WINDOW)
            self._longest = length
        quiet = step >= self._measure_until and step >= self._recurring_until
        if quiet != self._quiet or (self._glancing and self.found_write):
            self._quiet, was_glancing = quiet, self._glancing
            self._glancing = quiet and sample.may_glance()
            self._writes.clear()
            if was_glancing or self._glancing:
                self._now = sample.glance() if self._glancing else sample.take()
                self._updates.clear()

    def are_recurring(self, step: int) -> bool:
        return step <= self._recurring_until

    def corrupted(self, step: int) -> bool:
        """Whether values have lately appeared between two updates that no script would write.

        It reads all the weights, since a few such values may lie outside the sample.
        """
        if self._sample is not None and self._sample.grown_wildly(self._marked):
            self._corrupted_until = step + WINDOW
        return step <= self._corrupted_until

    def outweigh_updates(self) -> bool:
        """Whether recurring writes have lately moved the weights further than the updates."""
        return sum(self._writes) > sum(self._updates)

    def resume(self, step: int, recurring: bool) -> None:
        """Goes on from `step`. Otherwise the first recurring write would count as a change."""
        self._recurring_until = step + _RECURRING_STEPS if recurring else 0
        self._recurring_sizes.extend([math.inf, math.inf])

    def _judge(
        self, step: int, sample: WeightSample, size: float, tracked: set[int], changed: set[int]
    ) -> Facts | None:
        """The sets have the ids of parameters: `tracked` where a version counter has moved."""
        if not self.are_recurring(step):
            self._recurring_sizes.clear()
        unmoved = changed and not size  # outside the sample, and not put back
        if not (self._recurring_sizes or unmoved) and self._swapped_back(sample, size, tracked):
            return None
        routine = self._is_routine(size)
        if size > _LEAST_WILD or not routine:
            # A version counter proves a write to be the script's, unless recurring ones move it.
            wild = sample.grown_wildly(self._marked)
            if wild if self._recurring_sizes else wild - tracked:
                self._corrupted_until = step + WINDOW
        if step <= self._corrupted_until:  # a snapshot of the change would hold the corruption
            return None
        self._recurring_sizes.append(math.inf if self._glancing else size)  # of another scale
        self._recurring_until = step + _RECURRING_STEPS
        if routine:
            self._writes[-1] = size
            return None
        usual = sum(self._updates) / 2  # their path is not a straight one
        return Facts(tracked_write=True, distance=size, reference_distance=usual)

    def _is_routine(self, size: float) -> bool:
        """Whether the write is a part of training, which a rollback takes back with the updates."""
        *earlier, latest = updates = list(self._updates)
        if sizes := sorted(self._recurring_sizes):
            seen_twice = sizes[-2] if sizes[1:] else 0.0
            return size <= max(FAR * seen_twice, *updates[-_RECURRING_STEPS:])
        # A constraint, such as a clamp, may first bind when an update has thrown the weights far.
        return size <= latest and latest > FAR * statistics.median(earlier or [0.0])

    def _swapped_back(self, sample: WeightSample, size: float, tracked: set[int]) -> bool:
        if size:
            return sample.only_rounded(self._marked, self._now)
        seen_whole = not self._glancing and sample.covers(tracked)
        return seen_whole or (bool(sample.trained) and tracked.issuperset(map(id, sample.trained)))

    def _fail(self, error: Exception) -> None:
        self._works = False
        self.close()
        self._warn(
            f"writes to the weights cannot be noticed ({type(error).__name__}: {error}); call "
            "pilot.expect_change() when you reset or load them"
        )
