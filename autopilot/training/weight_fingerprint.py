"""A short vector that changes when the weights do, by whatever means they were written."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from autopilot.torch_utils import compat
from autopilot.training.objects import TrainingObjects
from autopilot.training.snapshot_comparison import is_plain
from autopilot.training.update_sampler import choose_sampled, sample_each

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
        self._tables = [compat.buffer_table(module) for module in objects.model.modules()]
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
            tensors = [compat.local(tensor) for tensor in tensors]
        wide = torch.float32 if tensors[0].element_size() < 4 else None
        return torch.stack(compat.foreach_norm(tensors, 2, dtype=wide))

    def _pruning_masks(self) -> Iterator[Tensor]:
        """`torch.nn.utils.prune` leaves the weights as they are, and adds or replaces a buffer."""
        if (count := sum(map(len, self._tables))) != self._buffer_count:
            self._buffer_count = count
            self._masks = [
                (compat.buffer_table(module), key)
                for module in self._objects.model.modules()
                for key in compat.buffer_table(module)
                if key.endswith("_mask") and hasattr(module, key.removesuffix("mask") + "orig")
            ]
        masks = (table.get(key) for table, key in self._masks)
        return (mask for mask in masks if mask is not None and is_plain(mask))


def _is_trained(parameter: Tensor) -> bool:
    return parameter.requires_grad or parameter.grad is not None


def _is_worth_a_norm(parameter: Tensor) -> bool:
    """A walk over a table with sparse gradients would cost far more than its update."""
    sparse = parameter.grad is not None and parameter.grad.is_sparse
    return _is_trained(parameter) and not sparse and is_plain(compat.local(parameter))
