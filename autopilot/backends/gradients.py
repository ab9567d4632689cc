"""Measuring the gradient norm and clipping to it, with one walk over the gradients for both."""

import math
from collections import defaultdict
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from autopilot._torch import private
from autopilot._torch.tensors import chunks, extremes, read_all
from autopilot.distributed.layout import RankLayout
from autopilot.state.objects import TrainingObjects

_SQUARES_OVERFLOW = 1e18  # the square of a larger norm is near the limit of float32
_ORDINARY_DTYPES = (torch.float32, torch.float64, torch.bfloat16)
_is_sparse = attrgetter("is_sparse")


class Gradients:
    """The gradients of the optimizer's parameters, held from `collect` until `release`."""

    def __init__(self, objects: TrainingObjects, layout: RankLayout) -> None:
        self._objects = objects
        self._layout = layout
        self._listed: list[Tensor] = []  # the optimizer's parameters, in its order
        self._parameters: list[Tensor] = []
        self._copies: list[int] = []  # for each, the ranks that count it towards the norm
        self._comparisons = 0  # that the layout had made when those were counted
        self._uniform = False  # plain parameters of one ordinary dtype, on one device
        self._grads: list[Tensor] = []
        self._fast = False  # `_uniform`, and no gradient is sparse
        self._norms: list[Tensor] = []
        self._had_grads = False
        self._ever_had_grad: set[int] = set()
        self._never_had_grad: list[Tensor] = []
        self.grew = False
        """Whether a parameter has just had its first gradient, later than the others."""

    @property
    def plain(self) -> bool:
        """Whether the collected gradients' own norms are all that their total norm needs."""
        return self._fast

    def collect(self) -> list[Tensor]:
        """Takes hold of the gradients that are in place, and returns them."""
        held: list[Tensor] = []
        for group in self._objects.optimizer.param_groups:
            held += group["params"]
        same = len(held) == len(self._listed) and all(map(is_, held, self._listed))
        if not same or self._comparisons != self._layout.comparisons:
            self._list_parameters(held)
        grads = self._grads = [grad for p in self._parameters if (grad := p.grad) is not None]
        self.grew = False
        if self._never_had_grad:
            self._notice_first_gradients()
        self._fast = self._uniform and True not in map(_is_sparse, grads)
        self._norms = []
        return grads

    def norms(self) -> list[Tensor]:
        """Norms, on the device, whose squares add up to the square of this rank's part."""
        grads = self._grads
        if self._norms or not grads:
            return self._norms
        if self._fast:
            self._norms = list(private.foreach_norm(grads))
        else:
            pairs = zip(self._parameters, self._copies, strict=True)
            counted = [(_counted(p.grad, p), copies) for p, copies in pairs if p.grad is not None]
            self._norms = [total_norm([v for v, _ in counted], [copies for _, copies in counted])]
        return self._norms

    def exact_norm(self, measured: float) -> float:
        """The norm of finite gradients whose squares overflowed. Otherwise `measured`."""
        values = [chunk for grad in self._grads for chunk in chunks(_local_values(grad))]
        ends = [abs(end) for pair in read_all([*map(extremes, values)]) for end in pair]
        if not ends or not all(map(math.isfinite, ends)):
            return measured
        largest: float = max(ends)
        if not largest:  # the overflow came from another rank's term of a partial gradient
            return measured
        squares = sum(read_all([(v / largest).abs().float().square().sum() for v in values]))
        return largest * math.sqrt(squares)

    def clip(self, limit: float, norm: float, scale: float, whole: bool) -> None:
        """Scales the gradients down to `limit`, given their unscaled `norm` over all ranks.

        Where this rank measured the `whole` norm, the result has the same bits as that of
        `clip_grad_norm_(model.parameters())`.
        """
        norm *= self._layout.own_share
        if not 0.98 * limit - 1e-6 < norm < math.inf or not self.norms():  # bfloat16 rounds by 1%
            return
        factor: Tensor | float = min(1.0, limit / (norm + 1e-6))
        if whole and self._layout.has_whole_gradient and norm * scale < _SQUARES_OVERFLOW:
            total = torch.linalg.vector_norm(torch.stack(self._norms))
            factor = (limit / ((total if scale == 1 else total / scale) + 1e-6)).clamp(max=1.0)
        if self._fast:
            private.foreach_mul_(self._grads, factor)
            return
        for grad in map(private.local, self._grads):
            grad.mul_(factor.to(grad.device) if isinstance(factor, Tensor) else factor)

    def release(self) -> None:
        """Drops the references to the gradients, so that `zero_grad` can free their memory."""
        self._grads = []

    def _list_parameters(self, held: list[Tensor]) -> None:
        named = self._objects.named_parameters()
        optimized = set(map(id, held))
        self._parameters = [p for p in named.values() if id(p) in optimized]
        if self._objects.norm_by_group:
            self._parameters = held
        names = {id(p): name for name, p in named.items()}
        self._copies = [self._layout.copies_of(p, names.get(id(p), "")) for p in self._parameters]
        self._ever_had_grad &= optimized  # a new parameter may get the id of one that has left
        self._never_had_grad = [p for p in self._parameters if id(p) not in self._ever_had_grad]
        self._listed, self._comparisons = held, self._layout.comparisons
        self._uniform = self._is_uniform()

    def _notice_first_gradients(self) -> None:
        waiting = [p for p in self._never_had_grad if p.grad is None]
        if len(waiting) < len(self._never_had_grad):
            self.grew, self._had_grads = self._had_grads, True
            self._ever_had_grad.update(id(p) for p in self._never_had_grad if p.grad is not None)
            self._never_had_grad, self._uniform = waiting, self._is_uniform()

    def _is_uniform(self) -> bool:
        trained = [p for p in self._parameters if p.requires_grad]
        return (
            len({(p.device, p.dtype) for p in trained}) == 1
            and trained[0].dtype in _ORDINARY_DTYPES
            and not any(map(private.is_dtensor, trained))
            and set(self._copies) == {1}
        )


def total_norm(tensors: list[Tensor], copies: list[int] | None = None) -> Tensor:
    """The norm over any mix of devices and dtypes. Each square is divided by its `copies`."""
    groups: dict[tuple[torch.device, torch.dtype, int], list[Tensor]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        groups[tensor.device, tensor.dtype, copies[index] if copies else 1].append(tensor)
    norms = []
    for (_, dtype, count), group in groups.items():
        wide = torch.float32 if dtype == torch.float16 else None  # its norm overflows easily
        each = torch.stack(private.foreach_norm(group, 2, dtype=wide)).to(tensors[0].device)
        norms.append(each if count == 1 else each / math.sqrt(count))
    norm: Tensor = torch.linalg.vector_norm(torch.cat(norms))
    return norm


def _counted(grad: Any, parameter: Any) -> Tensor:
    """This rank's values of a gradient, laid out over the ranks as its parameter is.

    Under sequence parallelism each rank holds one term of a sum, and a sum's norm does not follow
    from those of its terms. So a copy is reduced, which is a collective.
    """
    if private.is_dtensor(grad) and grad.placements != parameter.placements:
        grad = grad.redistribute(placements=parameter.placements)
    return _local_values(grad)


def _local_values(grad: Tensor) -> Tensor:
    return grad.coalesce().values() if grad.is_sparse else private.local(grad)
