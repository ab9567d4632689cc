"""Notices what the script writes to the weights between two updates.

Any such change is the script's own doing, unless it leaves values that only corrupted memory holds.
"""

import math
import statistics
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from autopilot.core.attribution import FAR
from autopilot.core.loss_stats import WINDOW
from autopilot.core.records import Facts
from autopilot.torch_utils import compat
from autopilot.training.early_leap import EarlyLeap
from autopilot.training.objects import TrainingObjects
from autopilot.training.weight_fingerprint import WeightFingerprint

_HABIT_STEPS = 10  # writes this close together, such as a clamp at each step, can be a habit
_LEAST_WILD = 250.0  # a smaller move leaves nothing wild, even in float16


class _Moves(NamedTuple):
    """How far the fingerprint moved in an update, and after it by a habitual write."""

    update: float
    write: float


class ScriptWrites:
    """Compares the weights before each update with those that the last one left.

    Weights that were swapped out and back, as for the validation of an average, count as not
    written. An error turns the comparison off.
    """

    def __init__(self, objects: TrainingObjects, warn: Callable[[str], None]) -> None:
        self._objects, self._warn = objects, warn
        self._works = True
        self._fingerprint: WeightFingerprint | None = None
        self._versions: dict[int, int] = {}  # by the parameter's id, at the mark
        self._marked = self._before_update = torch.zeros(0)  # fingerprints
        self._moves: deque[_Moves] = deque(maxlen=WINDOW)
        self._habit_sizes: deque[float] = deque(maxlen=_HABIT_STEPS)  # of its latest writes
        self._habit_until = self._corrupted_until = -1
        self.early_leap = EarlyLeap()
        self.found_write = False  # in the latest check

    def mark(self) -> None:
        """Called after each update."""
        if not self._works:
            return
        try:
            before, self._versions = self._versions, self._read_versions()
            if self._fingerprint is None or before.keys() != self._versions.keys():
                self._fingerprint = WeightFingerprint(self._objects)
                self._marked = self._before_update = self._fingerprint.take()
            else:
                self._marked = self._fingerprint.take()
        except Exception as error:
            self._fail(error)

    def forget(self) -> None:
        """Called when autopilot itself has replaced the weights, or other ones begin to train."""
        self._fingerprint, self._corrupted_until = None, -1
        self._moves.clear()
        self.early_leap.note_rollback()
        self.mark()

    def measure(self) -> list[Tensor]:
        """For `check`, on the device: how far the last update moved them, and anything since."""
        if self._fingerprint is None:
            self.mark()
        elif self._works:
            try:
                earlier, self._before_update = self._before_update, self._fingerprint.take()
                return [_distance(self._marked, each) for each in (earlier, self._before_update)]
            except Exception as error:
                self._fail(error)
        return []

    def check(self, step: int, distances: list[float]) -> Facts | None:
        """The facts of a change, if the script has written the weights other than by habit."""
        if not distances:
            return None
        try:
            return self._judge(step, *distances)
        except Exception as error:
            self._fail(error)
            return None
        finally:
            self._marked = self._before_update  # a GradScaler may skip the update and its mark

    def habitual(self, step: int) -> bool:
        return step <= self._habit_until

    def corrupted(self, step: int) -> bool:
        """Whether values have lately appeared between two updates that no script would write."""
        return step <= self._corrupted_until

    def outweigh_updates(self) -> bool:
        """Whether habitual writes have lately moved the weights further than the updates."""
        return sum(each.write for each in self._moves) > sum(each.update for each in self._moves)

    def resume(self, step: int, habitual: bool) -> None:
        """Goes on from `step`. Otherwise a habit's first write after a resume would be a change."""
        self._habit_until = step + _HABIT_STEPS if habitual else 0
        self._habit_sizes.extend([math.inf, math.inf])

    def _judge(self, step: int, update: float, size: float) -> Facts | None:
        self._moves.append(_Moves(update, 0.0))
        tracked = self._take_tracked()
        self.found_write = bool(size or tracked)
        if not self.found_write:
            return None
        if not self.habitual(step):
            self._habit_sizes.clear()
        if size > _LEAST_WILD and self._is_corruption(tracked):
            self._corrupted_until = step + WINDOW
        if self.corrupted(step):  # a snapshot of the change would hold the corruption
            return None
        if not self._habit_sizes and self._swapped_back(size, tracked):
            return None
        routine = self._is_routine(size)
        self._habit_sizes.append(size)
        self._habit_until = step + _HABIT_STEPS
        if routine:
            self._moves[-1] = _Moves(update, size)
            return None
        usual = sum(each.update for each in self._moves) / 2  # their path is not a straight one
        return Facts(tracked_write=True, distance=size, reference_distance=usual)

    def _is_routine(self, size: float) -> bool:
        """Whether the write is a part of training, which a rollback takes back with the updates."""
        *earlier, latest = updates = [each.update for each in self._moves]
        if sizes := sorted(self._habit_sizes):
            seen_twice = sizes[-2] if sizes[1:] else 0.0
            return size <= max(FAR * seen_twice, *updates[-_HABIT_STEPS:])
        # A constraint, such as a clamp, may first bind when an update has thrown the weights far.
        return size <= latest and latest > FAR * statistics.median(earlier or [0.0])

    def _is_corruption(self, tracked: set[int]) -> bool:
        """A version counter proves a write to be the script's, unless a habit moves it anyway."""
        assert self._fingerprint is not None
        wild = self._fingerprint.grown_wildly(self._marked, self._before_update)
        return bool(wild if self._habit_sizes else wild - tracked)

    def _swapped_back(self, size: float, tracked: set[int]) -> bool:
        assert self._fingerprint is not None
        if size:
            return self._fingerprint.only_rounded(self._marked, self._before_update)
        sampled = self._fingerprint.sampled
        return bool(sampled) and all(id(parameter) in tracked for parameter in sampled)

    def _take_tracked(self) -> set[int]:
        """The ids of the parameters whose version counters have moved since the mark."""
        marked, now = self._versions, self._read_versions()
        if now == marked:
            return set()
        self._versions = {key: now.get(key, version) for key, version in marked.items()}
        return {key for key, version in marked.items() if self._versions[key] != version}

    def _read_versions(self) -> dict[int, int]:
        versions: dict[int, int] = {}
        for group in self._objects.optimizer.param_groups:
            parameters = group["params"]
            versions.update(zip(map(id, parameters), map(compat.version, parameters), strict=True))
        return versions

    def _fail(self, error: Exception) -> None:
        self._works = False
        self._warn(
            f"writes to the weights cannot be noticed ({type(error).__name__}: {error}); call "
            "pilot.expect_change() when you reset or load them"
        )


def _distance(one: Tensor, other: Tensor) -> Tensor:
    if one.shape != other.shape:  # a tensor was resized, or a mask was added
        return one.new_full((), math.inf)
    return torch.dist(one, other.to(one.device))
