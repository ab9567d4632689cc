"""Notices what the script writes to the weights between two updates.

Any such change is the script's own doing, unless it leaves values that only corrupted memory holds.
Version counters show an ordinary in-place write. One through `.data` or NumPy moves no counter, so
a sample of every tensor is copied after each update and again before the next. All the weights
are read only when that has shown a write, or when a suspicion is tested.
"""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from itertools import starmap
from operator import attrgetter, itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from autopilot._torch import private
from autopilot._torch.tensors import read_all
from autopilot.engine.baseline import WINDOW
from autopilot.engine.blame import FAR
from autopilot.records import Facts
from autopilot.state.compare import is_plain
from autopilot.state.objects import TrainingObjects

_WHOLE = 4096  # elements; up to here, copying all of a tensor costs no more than picking from it
_LONGEST_LINE = 2**18  # elements, which is enough for every row of a vocabulary
_KEPT_BYTES = 2**26  # views keep their storage alive, so those of a larger model are not kept
_NOT_FINITE = 1e15  # stands for NaN and infinity, so that a tensor that holds them equals itself
_WILD_GROWTH = 1e5  # of a norm; a flipped top bit gives 1e38, and no init or rescaling comes near
_LEAST_WILD = 250.0  # a smaller move leaves nothing wild, even in float16
_ROUNDINGS = 64  # schedule-free optimizers swap by arithmetic, which leaves a few such errors
_MOST_ROUNDING = 0.01  # of a tensor's size, in 16 bits
_HABIT_STEPS = 10  # writes this close together, such as a clamp at each step, can be a habit
_EARLY_STEPS = 2 * WINDOW  # in these, damage is put down to the rate, which is then cut hard
_LEAP = 10 * FAR

_parameters_in = itemgetter("params")
_shape = attrgetter("shape")


class _Line(NamedTuple):
    """Evenly spaced elements of a tensor, as the arguments of `_view`."""

    tensor: Tensor
    length: int
    stride: int
    offset: int


def _view(tensor: Tensor, length: int, stride: int, offset: int) -> Tensor:
    return tensor.detach().as_strided((length,), (stride,), offset)


def _lines(tensor: Tensor, longest: int) -> list[_Line]:
    """All of a small tensor. Of a large one, a line along each dimension, through its middle.

    Every row, column or other slice crosses one of them. The first row would do less well, since
    it is often the zeros of a padding token.
    """
    start = int(tensor.storage_offset())
    if tensor.numel() <= _WHOLE:
        return [_Line(tensor, tensor.numel(), 1, start)]
    axes = list(zip(tensor.shape, tensor.stride(), strict=True))
    middle = start + sum(size // 2 * stride for size, stride in axes)
    lines = []
    for size, stride in axes:
        if size > 1:
            gap = math.ceil(size / longest)
            lines.append(_Line(tensor, size // gap, gap * stride, middle - size // 2 * stride))
    return lines


class WeightSample:
    """Copies the same few elements of each trained tensor and pruning mask into one vector."""

    def __init__(self, objects: TrainingObjects) -> None:
        self._model, self._sharded = objects.model, objects.sharded
        self.optimized = list(objects.optimized())
        self.trained: list[Tensor] = []
        self._sparse: set[int] = set()  # a walk over such a table costs far more than its update
        for parameter in self.optimized:
            gradient = objects.backend.gradient(parameter)
            is_trained = parameter.requires_grad or gradient is not None
            if is_trained and is_plain(private.local(parameter)):
                self.trained.append(parameter)
                if gradient is not None and gradient.is_sparse:
                    self._sparse.add(id(parameter))
        self.counts_infinities = False  # whether `take` puts finite numbers in their place
        self._tables = [private.buffer_table(module) for module in self._model.modules()]
        self._buffer_count = 0
        self._masks: list[tuple[Mapping[str, Tensor | None], str]] = []
        self._addresses: list[object] = []  # of the tensors, when the lines were laid out
        self._groups: list[list[_Line]] = []  # each can be copied by one fast call
        self._owners: list[int] = []  # for each line, the id of its parameter or mask
        self._views: list[list[Tensor]] = []  # of the groups, where they may be kept
        self._norms = self._read_norms()

    def take(self) -> Tensor:
        if (count := sum(map(len, self._tables))) != self._buffer_count:
            self._find_masks(count)
        owners = self.trained + self._live_masks() if self._masks else self.trained
        tensors = list(map(private.local, owners)) if self._sharded else owners
        addresses: list[object] = list(map(Tensor.data_ptr, tensors))
        if not self._views:  # nothing then keeps another tensor from getting an old address
            addresses += map(_shape, tensors)
        if addresses != self._addresses:
            self._addresses = addresses
            self._lay_out(owners, tensors)
        views = self._views or [list(starmap(_view, group)) for group in self._groups]
        parts = list(map(torch.cat, views)) or [torch.zeros(0)]
        if len(parts) > 1:
            parts = [torch.cat([part.to(parts[0].device) for part in parts])]
        values = parts[0].float()
        return _made_finite(values) if self.counts_infinities else values

    def grown_wildly(self, earlier: Tensor) -> set[int]:
        """The ids of the tensors that hold values far outside anything that they held.

        It reads all the weights. Their norms are compared with those of its last call, and with
        what the `earlier` sample shows of growth by updates since then.
        """
        norms, self._norms = self._norms, self._read_norms()
        samples, wild = self._by_tensor(earlier), set()
        for parameter in self.trained:
            if (key := id(parameter)) in norms:
                sample = samples.get(key, torch.zeros(1))
                share = len(sample) / max(private.local(parameter).numel(), 1)
                usual = max(norms[key], float(sample.norm()) / math.sqrt(share), 1.0)
                growth = min(_WILD_GROWTH, math.sqrt(torch.finfo(parameter.dtype).max))
                if self._norms[key] > growth * usual:
                    wild.add(key)
        return wild

    def only_rounded(self, then: Tensor, now: Tensor) -> bool:
        """Whether most tensors have changed, and none by more than a rounding error."""
        if then.shape != now.shape:
            return False
        precision = max(torch.finfo(tensor.dtype).eps for tensor in self.trained)
        tolerance = min(_ROUNDINGS * precision, _MOST_ROUNDING)
        before, after = self._by_tensor(then), self._by_tensor(now)
        changed = [key for key in before if not torch.equal(before[key], after[key])]
        close = (torch.dist(before[k], after[k]) <= tolerance * before[k].norm() for k in changed)
        return 2 * len(changed) >= len(before) and all(close)

    def _lay_out(self, owners: list[Tensor], tensors: list[Tensor]) -> None:
        groups: dict[object, list[tuple[int, _Line]]] = defaultdict(list)
        for owner, tensor in zip(owners, tensors, strict=True):
            for line in _lines(tensor, _WHOLE if id(owner) in self._sparse else _LONGEST_LINE):
                groups[tensor.device, tensor.dtype, line.stride == 1].append((id(owner), line))
        self._owners = [owner for group in groups.values() for owner, _ in group]
        self._groups = [[line for _, line in group] for group in groups.values()]
        storages = {s.data_ptr(): s.nbytes() for s in map(Tensor.untyped_storage, tensors)}
        kept = self._groups if sum(storages.values()) <= _KEPT_BYTES else []
        self._views = [list(starmap(_view, group)) for group in kept]

    def _by_tensor(self, sample: Tensor) -> dict[int, Tensor]:
        """On the host, by the tensor's id. Empty for a sample from before a tensor was resized."""
        lengths = [line.length for group in self._groups for line in group]
        parts = defaultdict(list)
        if sum(lengths) == len(sample):
            for owner, part in zip(self._owners, sample.cpu().split(lengths), strict=False):
                parts[owner].append(part)
        return {owner: torch.cat(own) for owner, own in parts.items()}

    def _read_norms(self) -> dict[int, float]:
        dense = [parameter for parameter in self.trained if id(parameter) not in self._sparse]
        tensors = (private.local(parameter).detach() for parameter in dense)
        norms = [t.norm(dtype=torch.promote_types(t.dtype, torch.float32)) for t in tensors]
        finite = (norm if math.isfinite(norm) else _NOT_FINITE for norm in read_all(norms))
        return dict(zip(map(id, dense), finite, strict=True))

    def _find_masks(self, buffer_count: int) -> None:
        """`torch.nn.utils.prune` leaves the weights as they are, and adds or replaces a buffer."""
        self._buffer_count = buffer_count
        self._masks = [
            (private.buffer_table(module), key)
            for module in self._model.modules()
            for key in private.buffer_table(module)
            if key.endswith("_mask") and hasattr(module, key.removesuffix("mask") + "orig")
        ]

    def _live_masks(self) -> list[Tensor]:
        masks = (table.get(key) for table, key in self._masks)
        return [mask for mask in masks if mask is not None and is_plain(mask)]


def _made_finite(sample: Tensor) -> Tensor:
    return sample.nan_to_num_(_NOT_FINITE, _NOT_FINITE, -_NOT_FINITE)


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
        self._versions: list[int] = []  # of the optimizer's parameters, at the mark
        # The samples from before the last update, from after it, and from before the one in hand.
        self._earlier = self._marked = self._now = torch.zeros(0)
        self._updates: deque[float] = deque(maxlen=WINDOW)  # how far each moved the sample
        self._writes: deque[float] = deque(maxlen=WINDOW)  # and the habitual write after each
        self._habit_sizes: deque[float] = deque(maxlen=_HABIT_STEPS)  # of its latest writes
        self._habit_until = self._corrupted_until = -1
        self.early_leap = EarlyLeap()
        self.found_write = False  # in the latest check

    def mark(self) -> None:
        """Called after each update."""
        if not self._works:
            return
        try:
            count = sum(map(len, map(_parameters_in, self._objects.optimizer.param_groups)))
            if self._sample is None or count != len(self._versions):
                self._sample = WeightSample(self._objects)
                self._marked = self._now = self._sample.take()
            else:
                self._marked = self._sample.take()
            self._versions = list(map(private.version, self._sample.optimized))
        except Exception as error:
            self._fail(error)

    def forget(self) -> None:
        """Called when autopilot itself has replaced the weights, or other ones begin to train."""
        self._sample, self._corrupted_until = None, -1
        self._updates.clear()
        self._writes.clear()
        self.early_leap.note_rollback()
        self.mark()

    def measure(self) -> list[Tensor]:
        """For `check`, on the device: how far the last update moved them, and anything since."""
        if self._sample is None:
            self.mark()
            return []
        try:
            self._earlier, self._now = self._now, self._sample.take()
            return [_distance(self._marked, self._earlier), _distance(self._marked, self._now)]
        except Exception as error:
            self._fail(error)
            return []

    def check(self, step: int, distances: list[float]) -> Facts | None:
        """The facts of a change, if the script has written the weights other than by habit."""
        if not distances or (sample := self._sample) is None:
            return None
        try:
            update, size = distances
            if not math.isfinite(update + size) and not sample.counts_infinities:
                sample.counts_infinities = True
                earlier, marked, now = map(_made_finite, (self._earlier, self._marked, self._now))
                update, size = float(_distance(marked, earlier)), float(_distance(marked, now))
            self._updates.append(update)
            self._writes.append(0.0)
            marks, self._versions = self._versions, list(map(private.version, sample.optimized))
            self.found_write = bool(size) or marks != self._versions
            if not self.found_write:
                return None
            counters = zip(sample.optimized, marks, self._versions, strict=True)
            return self._judge(step, sample, size, {id(p) for p, a, b in counters if a != b})
        except Exception as error:
            self._fail(error)
            return None
        finally:
            self._marked = self._now  # a GradScaler may skip the update and its mark

    def habitual(self, step: int) -> bool:
        return step <= self._habit_until

    def corrupted(self, step: int) -> bool:
        """Whether values have lately appeared between two updates that no script would write.

        It reads all the weights, since a few such values may lie outside the sample.
        """
        if self._sample is not None and self._sample.grown_wildly(self._marked):
            self._corrupted_until = step + WINDOW
        return step <= self._corrupted_until

    def outweigh_updates(self) -> bool:
        """Whether habitual writes have lately moved the weights further than the updates."""
        return sum(self._writes) > sum(self._updates)

    def resume(self, step: int, habitual: bool) -> None:
        """Goes on from `step`. Otherwise a habit's first write after a resume would be a change."""
        self._habit_until = step + _HABIT_STEPS if habitual else 0
        self._habit_sizes.extend([math.inf, math.inf])

    def _judge(
        self, step: int, sample: WeightSample, size: float, tracked: set[int]
    ) -> Facts | None:
        """`tracked` has the ids of the parameters whose version counters have moved."""
        if not self.habitual(step):
            self._habit_sizes.clear()
        if not self._habit_sizes and self._swapped_back(sample, size, tracked):
            return None
        routine = self._is_routine(size)
        if size > _LEAST_WILD or not routine:
            # A version counter proves a write to be the script's, unless a habit moves it anyway.
            wild = sample.grown_wildly(self._marked)
            if wild if self._habit_sizes else wild - tracked:
                self._corrupted_until = step + WINDOW
        if step <= self._corrupted_until:  # a snapshot of the change would hold the corruption
            return None
        self._habit_sizes.append(size)
        self._habit_until = step + _HABIT_STEPS
        if routine:
            self._writes[-1] = size
            return None
        usual = sum(self._updates) / 2  # their path is not a straight one
        return Facts(tracked_write=True, distance=size, reference_distance=usual)

    def _is_routine(self, size: float) -> bool:
        """Whether the write is a part of training, which a rollback takes back with the updates."""
        *earlier, latest = updates = list(self._updates)
        if sizes := sorted(self._habit_sizes):
            seen_twice = sizes[-2] if sizes[1:] else 0.0
            return size <= max(FAR * seen_twice, *updates[-_HABIT_STEPS:])
        # A constraint, such as a clamp, may first bind when an update has thrown the weights far.
        return size <= latest and latest > FAR * statistics.median(earlier or [0.0])

    def _swapped_back(self, sample: WeightSample, size: float, tracked: set[int]) -> bool:
        if size:
            return sample.only_rounded(self._marked, self._now)
        return bool(sample.trained) and tracked.issuperset(map(id, sample.trained))

    def _fail(self, error: Exception) -> None:
        self._works, self._sample = False, None
        self._warn(
            f"writes to the weights cannot be noticed ({type(error).__name__}: {error}); call "
            "pilot.expect_change() when you reset or load them"
        )


def _distance(one: Tensor, other: Tensor) -> Tensor:
    if one.shape != other.shape:  # a tensor was resized, or a mask was added
        return one.new_full((), math.inf)
    return torch.dist(one, other.to(one.device))
