"""Notices what the script writes to the weights between two updates.

Any such change is the script's own doing, unless it leaves values that only corrupted memory holds.
"""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from autopilot._torch import private
from autopilot.engine.baseline import WINDOW
from autopilot.engine.blame import FAR
from autopilot.records import Facts
from autopilot.state.compare import choose_sampled, is_plain, sample_each
from autopilot.state.objects import TrainingObjects

_NOT_FINITE = 1e15  # stands for NaN and infinity, so that a tensor that holds them equals itself
_WILD_GROWTH = 1e5  # of a norm; a flipped top bit gives 1e38, and no init or rescaling comes near
_ROUNDINGS = 64  # schedule-free optimizers swap by arithmetic, which leaves a few such errors
_MOST_ROUNDING = 0.01  # of a tensor's size, in 16 bits


class WeightFingerprint:
    """Measures the norm of each trained tensor and pruning mask, and samples a few tensors.

    The norms show a write to a single row. The samples show one that keeps the norm, and how far
    the weights have moved. No view is kept, since the script may replace or offload a tensor.
    """

    def __init__(self, objects: TrainingObjects) -> None:
        self._objects = objects
        self.sampled = choose_sampled(objects, _is_trained)
        by_kind: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
        for parameter in filter(_is_worth_a_norm, objects.optimized()):
            by_kind[parameter.device, parameter.dtype].append(parameter)
        self._groups = list(by_kind.values())
        self._normed = [parameter for group in self._groups for parameter in group]
        self._sharded = objects.sharded
        self._tables = [private.buffer_table(module) for module in objects.model.modules()]
        self._buffer_count = 0
        self._masks: list[tuple[Mapping[str, Tensor | None], str]] = []

    def take(self) -> Tensor:
        """The norms of the weights, those of the masks, then the samples."""
        if not self.sampled:
            return torch.zeros(0)
        with torch.no_grad():
            samples = sample_each(self.sampled)
            groups = [*self._groups, *([mask] for mask in self._pruning_masks())]
            norms = [self._norms(group).to(samples[0].device) for group in groups]
            values = torch.cat(norms + samples).float()
            return values.nan_to_num_(_NOT_FINITE, _NOT_FINITE, -_NOT_FINITE)

    def grown_wildly(self, then: Tensor, now: Tensor) -> set[int]:
        """The ids of the tensors that now hold values far outside anything that they held."""
        return {
            id(tensor)
            for tensor, old, new in zip(self._normed, then.tolist(), now.tolist(), strict=False)
            if new > min(_WILD_GROWTH, math.sqrt(torch.finfo(tensor.dtype).max)) * max(old, 1.0)
        }

    def only_rounded(self, then: Tensor, now: Tensor) -> bool:
        """Whether most samples have changed, and nothing by more than a rounding error."""
        if then.shape != now.shape:
            return False
        precision = max(torch.finfo(tensor.dtype).eps for tensor in self.sampled)
        tolerance = min(_ROUNDINGS * precision, _MOST_ROUNDING)
        lengths = [len(sample) for sample in sample_each(self.sampled)]
        lengths = [1] * (len(now) - sum(lengths)) + lengths
        pairs = list(zip(then.cpu().split(lengths), now.cpu().split(lengths), strict=True))
        changed = sum(not torch.equal(old, new) for old, new in pairs[-len(self.sampled) :])
        close = (torch.dist(old, new) <= tolerance * old.norm() for old, new in pairs)
        return 2 * changed >= len(self.sampled) and all(close)

    def _norms(self, tensors: list[Tensor]) -> Tensor:
        if self._sharded:
            tensors = [private.local(tensor) for tensor in tensors]
        wide = torch.float32 if tensors[0].element_size() < 4 else None
        return torch.stack(private.foreach_norm(tensors, 2, dtype=wide))

    def _pruning_masks(self) -> Iterator[Tensor]:
        """`torch.nn.utils.prune` leaves the weights as they are, and adds or replaces a buffer."""
        if (count := sum(map(len, self._tables))) != self._buffer_count:
            self._buffer_count = count
            self._masks = [
                (private.buffer_table(module), key)
                for module in self._objects.model.modules()
                for key in private.buffer_table(module)
                if key.endswith("_mask") and hasattr(module, key.removesuffix("mask") + "orig")
            ]
        masks = (table.get(key) for table, key in self._masks)
        return (mask for mask in masks if mask is not None and is_plain(mask))


def _is_trained(parameter: Tensor) -> bool:
    return parameter.requires_grad or parameter.grad is not None


def _is_worth_a_norm(parameter: Tensor) -> bool:
    """A walk over a table with sparse gradients would cost far more than its update."""
    sparse = parameter.grad is not None and parameter.grad.is_sparse
    return _is_trained(parameter) and not sparse and is_plain(private.local(parameter))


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
            versions.update(zip(map(id, parameters), map(private.version, parameters), strict=True))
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
