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
from operator import attrgetter
from typing import NamedTuple

import numpy as np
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
_RECURRING_STEPS = 10  # writes this close together, such as a clamp at each step, recur
_MEASURE_EVERY = 20  # steps between updates whose length is taken, while nothing is written
_EARLY_STEPS = 2 * WINDOW  # in these, damage is put down to the rate, which is then cut hard
_LEAP = 10 * FAR

_shape = attrgetter("shape")
_SAME_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# On the CPU it is raw bytes, which are copied and compared in a fraction of one torch call's time.
Sample = Tensor | tuple[torch.dtype, bytes]


class _Line(NamedTuple):
    """Evenly spaced elements of a tensor, as the arguments of `_view`."""

    owner: Tensor  # a parameter or a mask
    length: int
    stride: int
    offset: int


def _view(owner: Tensor, length: int, stride: int, offset: int) -> Tensor:
    return private.local(owner).detach().as_strided((length,), (stride,), offset)


def _lines(owner: Tensor, longest: int) -> list[_Line]:
    """All of a small tensor. Of a large one, a line along each dimension, through its middle.

    Every row, column or other slice crosses one of them. The first row would do less well, since
    it is often the zeros of a padding token.
    """
    tensor = private.local(owner)
    start = int(tensor.storage_offset())
    if tensor.numel() <= _WHOLE:
        return [_Line(owner, tensor.numel(), 1, start)]
    axes = list(zip(tensor.shape, tensor.stride(), strict=True))
    middle = start + sum(size // 2 * stride for size, stride in axes)
    lines = []
    for size, stride in axes:
        if size > 1:
            gap = math.ceil(size / longest)
            lines.append(_Line(owner, size // gap, gap * stride, middle - size // 2 * stride))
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
        self._tables = [private.buffer_table(module) for module in self._model.modules()]
        self._buffer_count = 0
        self._masks: list[tuple[Mapping[str, Tensor | None], str]] = []
        self._addresses: list[object] = []  # of the tensors, when the lines were laid out
        self._groups: list[list[_Line]] = []  # each can be copied by one fast call
        self._views: list[list[Tensor]] = []  # of the groups, where they may be kept
        self._memory: list[memoryview] = []  # the same, if on the CPU and of one dtype
        self._dtype = torch.float32  # of that memory
        self._norms = self._read_norms()

    def take(self) -> Sample:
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
        if self._memory:
            return self._dtype, b"".join(map(memoryview.tobytes, self._memory))
        views = self._views or [list(starmap(_view, group)) for group in self._groups]
        first, *others = list(map(torch.cat, views)) or [torch.zeros(0)]
        return torch.cat([first, *(part.to(first.device) for part in others)]) if others else first

    def grown_wildly(self, earlier: Sample) -> set[int]:
        """The ids of the tensors that hold values far outside anything that they held.

        It reads all the weights. Their norms are compared with those of its last call, and with
        what the `earlier` sample shows of growth by updates since then.
        """
        norms, self._norms = self._norms, self._read_norms()
        samples, wild = self._by_tensor(_values(earlier)), set()
        for parameter in self.trained:
            if (key := id(parameter)) in norms:
                sample = samples.get(key, torch.zeros(1))
                share = len(sample) / max(private.local(parameter).numel(), 1)
                usual = max(norms[key], float(sample.norm()) / math.sqrt(share), 1.0)
                growth = min(_WILD_GROWTH, math.sqrt(torch.finfo(parameter.dtype).max))
                if self._norms[key] > growth * usual:
                    wild.add(key)
        return wild

    def only_rounded(self, earlier: Sample, later: Sample) -> bool:
        """Whether most tensors have changed, and none by more than a rounding error."""
        then, now = _values(earlier), _values(later)
        if then.shape != now.shape:
            return False
        precision = max(torch.finfo(tensor.dtype).eps for tensor in self.trained)
        tolerance = min(_ROUNDINGS * precision, _MOST_ROUNDING)
        before, after = self._by_tensor(then), self._by_tensor(now)
        changed = [key for key in before if not torch.equal(before[key], after[key])]
        close = (torch.dist(before[k], after[k]) <= tolerance * before[k].norm() for k in changed)
        return 2 * len(changed) >= len(before) and all(close)

    def _lay_out(self, owners: list[Tensor], tensors: list[Tensor]) -> None:
        groups: dict[object, list[_Line]] = defaultdict(list)
        for owner in owners:
            for line in _lines(owner, _WHOLE if id(owner) in self._sparse else _LONGEST_LINE):
                groups[owner.device, owner.dtype, line.stride == 1].append(line)
        self._groups = list(groups.values())
        has_storage = private.PLAIN_TYPES.issuperset(map(type, tensors))
        keeps = has_storage and sum(t.untyped_storage().nbytes() for t in tensors) <= _KEPT_BYTES
        self._views = [list(starmap(_view, group)) for group in self._groups] if keeps else []
        self._memory = []
        if len({(t.device, t.dtype) for t in tensors}) == 1 and tensors[0].is_cpu:
            # NumPy lacks bfloat16, and `Tensor.numpy` would forbid the storage to be resized.
            self._dtype, raw = tensors[0].dtype, _SAME_SIZE[tensors[0].element_size()]
            self._memory = [
                np.from_dlpack(v.view(raw)).data for group in self._views for v in group
            ]

    def _by_tensor(self, sample: Tensor) -> dict[int, Tensor]:
        """On the host, by the tensor's id. Empty for a sample from before a tensor was resized."""
        lines = [line for group in self._groups for line in group]
        lengths = [line.length for line in lines]
        parts = defaultdict(list)
        if sum(lengths) == len(sample):
            for line, part in zip(lines, sample.cpu().split(lengths), strict=False):
                parts[id(line.owner)].append(part)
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


def _values(sample: Sample) -> Tensor:
    """As finite float32 numbers."""
    if not isinstance(sample, Tensor):
        sample = torch.frombuffer(bytearray(sample[1]), dtype=sample[0])
    return sample.float().nan_to_num(_NOT_FINITE, _NOT_FINITE, -_NOT_FINITE)


def _differs(one: Sample, other: Sample) -> Tensor | None:
    """On the device, 1 if any bit differs. None unless both are tensors of one kind."""
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return None
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return None
    raw = _SAME_SIZE[one.element_size()]
    return (one.view(raw) != other.view(raw)).any().float()


def _distances(sample: Sample, *others: Sample) -> list[Tensor]:
    """On the device. One is infinite where a tensor was resized, or a mask was added."""
    one = _values(sample)
    return [
        torch.dist(one, other.to(one.device))
        if other.shape == one.shape
        else one.new_full((), math.inf)
        for other in map(_values, others)
    ]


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
            if self._sample is None:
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

    def measure(self, step: int) -> list[Tensor]:
        """Before an update: the numbers that `check` needs, to be read with the update's others.

        They are how far the last update moved the sample and how far it has moved since. At most
        steps it is enough to know whether it has: one number, or none where that is known here.
        """
        if self._sample is None:
            self.mark()
            return []
        try:
            self._earlier, self._now = self._now, self._sample.take()
            marked, now = self._marked, self._now
            quiet = step > _EARLY_STEPS and step > self._recurring_until
            if quiet and step % _MEASURE_EVERY and len(self._updates) == WINDOW:
                if type(marked) is type(now) is tuple and marked == now:
                    return []
                if (differs := _differs(marked, now)) is not None:
                    return [differs]
            return _distances(marked, self._earlier, now)
        except Exception as error:
            self._fail(error)
            return []

    def check(self, step: int, measured: list[float], rate: float, norm: float) -> Facts | None:
        """The facts of a change, if the script has written the weights other than routinely.

        `rate` and the gradient's `norm` are those of the update in hand.
        """
        if (sample := self._sample) is None:
            return None
        try:
            marks, self._versions = self._versions, list(map(private.version, sample.optimized))
            self.found_write = marks != self._versions
            if len(measured) < 2:
                if not (self.found_write or any(measured)):
                    self._writes.clear()
                    return None
                measured = read_all(_distances(self._marked, self._earlier, self._now))
            update, size = measured
            self.early_leap.add(step, update, rate, norm)
            self._updates.append(update)
            self._writes.append(0.0)
            self.found_write |= bool(size)
            if not self.found_write:
                return None
            counters = zip(sample.optimized, marks, self._versions, strict=True)
            return self._judge(step, sample, size, {id(p) for p, a, b in counters if a != b})
        except Exception as error:
            self._fail(error)
            return None
        finally:
            self._marked = self._now  # a GradScaler may skip the update and its mark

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
        self, step: int, sample: WeightSample, size: float, tracked: set[int]
    ) -> Facts | None:
        """`tracked` has the ids of the parameters whose version counters have moved."""
        if not self.are_recurring(step):
            self._recurring_sizes.clear()
        if not self._recurring_sizes and self._swapped_back(sample, size, tracked):
            return None
        routine = self._is_routine(size)
        if size > _LEAST_WILD or not routine:
            # A version counter proves a write to be the script's, unless recurring ones move it.
            wild = sample.grown_wildly(self._marked)
            if wild if self._recurring_sizes else wild - tracked:
                self._corrupted_until = step + WINDOW
        if step <= self._corrupted_until:  # a snapshot of the change would hold the corruption
            return None
        self._recurring_sizes.append(size)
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
        return bool(sample.trained) and tracked.issuperset(map(id, sample.trained))

    def _fail(self, error: Exception) -> None:
        self._works, self._sample = False, None
        self._warn(
            f"writes to the weights cannot be noticed ({type(error).__name__}: {error}); call "
            "pilot.expect_change() when you reset or load them"
        )
