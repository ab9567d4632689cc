"""Small copies of the weights, which show whether they have changed and roughly how far."""

import ctypes
import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import starmap
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from autopilot._torch import private
from autopilot._torch.tensors import read_all
from autopilot.state.compare import is_plain
from autopilot.state.objects import TrainingObjects

_WHOLE = 4096  # elements; up to here, copying all of a tensor costs no more than picking from it
_LONGEST_LINE = 2**18  # elements, which is enough for every row of a vocabulary
_GLANCE = 256  # elements
_NOT_FINITE = 1e15  # stands for NaN and infinity, so that a tensor that holds them equals itself
_WILD_GROWTH = 1e5  # of a norm; a flipped top bit gives 1e38, and no init or rescaling comes near
_ROUNDINGS = 64  # schedule-free optimizers swap by arithmetic, which leaves a few such errors
_MOST_ROUNDING = 0.01  # of a tensor's size, in 16 bits

_shape = attrgetter("shape")
_SAME_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# A glance on the CPU is raw bytes, which are copied and compared faster than one call to torch.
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


def _is_whole(line: _Line) -> bool:
    return type(line.owner) in private.PLAIN_TYPES and line.length == line.owner.numel()


@torch.no_grad()
def _copy(lines: list[_Line]) -> Tensor:
    """The values of lines of one kind, in one vector."""
    if len(lines) > 1 and _is_whole(lines[0]):
        copied: Tensor = private.flatten([line.owner for line in lines])
        return copied
    return torch.cat(list(starmap(_view, lines)))


def sample_of(tensor: Tensor) -> Tensor:
    return torch.cat(list(starmap(_view, _lines(tensor, _WHOLE))))


class WeightSample:
    """Copies the same few elements of each trained tensor and pruning mask into one vector."""

    def __init__(self, objects: TrainingObjects) -> None:
        self._model, self._sharded = objects.model, objects.sharded
        self._overwritten = objects.backend.has_master_weights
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
        self._glanced_place = (0, 0)  # the address and the size of the tensor
        self._glanced_bytes: ctypes.Array[ctypes.c_char] | None = None  # a view would hold it alive
        self._norms = self._read_norms()

    def may_glance(self) -> bool:
        """False where a write can leave no other sign than in the sample: on shards and masks."""
        if sum(map(len, self._tables)) != self._buffer_count:
            self._find_masks()
        return bool(self.trained) and not (self._sharded or self._overwritten or self._masks)

    def glance(self) -> Sample:
        """The start of the last tensor, which shows a write to all of them, such as a broadcast."""
        last = self.trained[-1]
        if (place := (last.data_ptr(), last.nbytes)) != self._glanced_place:
            self._glanced_place, self._glanced_bytes = place, None
            if type(last) in private.PLAIN_TYPES and last.is_cpu and place[0]:
                size = min(last.nbytes, _GLANCE * last.element_size())
                self._glanced_bytes = (ctypes.c_char * size).from_address(place[0])
        if self._glanced_bytes is not None:
            return last.dtype, self._glanced_bytes.raw
        return last.detach().as_strided((min(last.numel(), _GLANCE),), (1,)).clone()

    def take(self) -> Sample:
        if sum(map(len, self._tables)) != self._buffer_count:
            self._find_masks()
        owners = self.trained + self._live_masks() if self._masks else self.trained
        tensors = list(map(private.local, owners)) if self._sharded else owners
        addresses = [*map(Tensor.data_ptr, tensors), *map(_shape, tensors)]
        if addresses != self._addresses:
            self._addresses = addresses
            self._lay_out(owners)
        first, *others = list(map(_copy, self._groups)) or [torch.zeros(0)]
        return torch.cat([first, *(part.to(first.device) for part in others)]) if others else first

    def covers(self, tensors: set[int]) -> bool:
        """Whether `take` copies the whole of each of the tensors with these ids."""
        return all(p.numel() <= _WHOLE for p in self.optimized if id(p) in tensors)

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
        before, after = self._by_tensor(then) or {0: then}, self._by_tensor(now) or {0: now}
        changed = [key for key in before if not torch.equal(before[key], after[key])]
        close = (torch.dist(before[k], after[k]) <= tolerance * before[k].norm() for k in changed)
        return 2 * len(changed) >= len(before) and all(close)

    def _lay_out(self, owners: list[Tensor]) -> None:
        groups: dict[object, list[_Line]] = defaultdict(list)
        for owner in owners:
            for line in _lines(owner, _WHOLE if id(owner) in self._sparse else _LONGEST_LINE):
                groups[owner.device, owner.dtype, _is_whole(line), line.stride == 1].append(line)
        self._groups = list(groups.values())

    def _by_tensor(self, sample: Tensor) -> dict[int, Tensor]:
        """On the host, by the tensor's id. Empty for a glance, or if a tensor has been resized."""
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

    def _find_masks(self) -> None:
        """`torch.nn.utils.prune` leaves the weights as they are, and adds or replaces a buffer."""
        self._buffer_count = sum(map(len, self._tables))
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


def differs(one: Sample, other: Sample) -> Tensor | None:
    """On the device, 1 if any bit differs. None unless both are tensors of one kind."""
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return None
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return None
    raw = _SAME_SIZE[one.element_size()]
    return (one.view(raw) != other.view(raw)).any().float()


def distances(sample: Sample, *others: Sample) -> list[Tensor]:
    """On the device. One is infinite where a tensor was resized, or a mask was added."""
    one = _values(sample)
    return [
        torch.dist(one, other.to(one.device))
        if other.shape == one.shape
        else one.new_full((), math.inf)
        for other in map(_values, others)
    ]
