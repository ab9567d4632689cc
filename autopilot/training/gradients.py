"""One walk over the gradients, shared by judging and clipping."""

import math
from collections import defaultdict
from operator import attrgetter

import torch
from torch import Tensor

from autopilot.training.objects import TrainingObjects, is_sharded, local

_SQUARES_OVERFLOW = 1e18
_is_sparse = attrgetter("is_sparse")
_ORDINARY = (torch.float32, torch.float64, torch.bfloat16)


class Gradients:
    def __init__(self, objects: TrainingObjects) -> None:
        self._objects = objects
        self._size = -1
        self._parameters: list[Tensor] = []
        self._uniform = False
        self._grads: list[Tensor] = []
        self._plain = False  # dense, and of one ordinary type on one device
        self._norms: list[Tensor] = []
        self._active: set[int] = set()  # the parameters that have ever had a gradient
        self._idle: list[Tensor] = []
        self.grew = False  # one has just had its first, and the run had begun without it

    def measure(self) -> list[Tensor]:
        """Norms, on the device, whose squares add up to the square of the whole."""
        size = 0
        for group in self._objects.optimizer.param_groups:
            size += len(group["params"])
        if size != self._size:
            self._list_parameters(size)
        grads = self._grads = [grad for p in self._parameters if (grad := p.grad) is not None]
        self.grew = False
        if self._idle and len(idle := [p for p in self._idle if p.grad is None]) < len(self._idle):
            self.grew = bool(self._active)
            self._active.update(id(p) for p in self._idle if p.grad is not None)
            self._idle, self._uniform = idle, _uniform(self._parameters)
        self._plain = self._uniform and True not in map(_is_sparse, grads)
        if not grads:
            self._norms = []
        elif self._plain:
            self._norms = list(torch._foreach_norm(grads))
        else:
            self._norms = [total_norm([_values(grad) for grad in grads], _replicas(grads))]
        return self._norms

    def exact_norm(self, measured: float) -> float:
        """Finite gradients can have a norm that overflows; this tells them from infinite ones."""
        values = [_values(grad) for grad in self._grads if grad.numel()]
        if not all(bool(torch.isfinite(value).all()) for value in values):
            return measured
        largest = max(float(value.abs().max()) for value in values if value.numel())
        squares = sum(float(((value / largest).float().abs() ** 2).sum()) for value in values)
        return largest * math.sqrt(squares)

    def clip(self, limit: float, norm: float, scale: float, whole: bool) -> None:
        """`norm` is unscaled. Where this rank measured the `whole` of it, the result has the bits
        that `clip_grad_norm_(model.parameters())` gives."""
        if not 0.98 * limit - 1e-6 < norm < math.inf or not self._norms:  # bfloat16 rounds by 1%
            return
        factor: Tensor | float = min(1.0, limit / (norm + 1e-6))
        if whole and norm * scale < _SQUARES_OVERFLOW:
            total = torch.linalg.vector_norm(torch.stack(self._norms))
            factor = (limit / ((total if scale == 1 else total / scale) + 1e-6)).clamp(max=1.0)
        if self._plain:
            torch._foreach_mul_(self._grads, factor)
            return
        for grad in self._grads:
            local(grad).mul_(factor.to(grad.device) if isinstance(factor, Tensor) else factor)

    def release(self) -> None:
        """Lets go of them, so that `zero_grad` frees their memory as it would without us."""
        self._grads = []

    def _list_parameters(self, size: int) -> None:
        held = {id(p) for p in self._objects.optimized()}
        self._parameters = [p for p in self._objects.named_parameters().values() if id(p) in held]
        if self._objects.norm_by_group:
            self._parameters = list(self._objects.optimized())
        self._idle = [p for p in self._parameters if id(p) not in self._active]
        self._size = size
        self._uniform = _uniform(self._parameters)


def total_norm(tensors: list[Tensor], replicas: list[int] | None = None) -> Tensor:
    """Over any mix of devices and types. What several ranks hold counts for its share."""
    groups: dict[tuple[torch.device, torch.dtype, int], list[Tensor]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        groups[tensor.device, tensor.dtype, replicas[index] if replicas else 1].append(tensor)
    norms = []
    for (_, dtype, copies), group in groups.items():
        wide = torch.float32 if dtype == torch.float16 else None  # its norm overflows easily
        each = torch.stack(torch._foreach_norm(group, 2, dtype=wide)).to(tensors[0].device)
        norms.append(each if copies == 1 else each / math.sqrt(copies))
    norm: Tensor = torch.linalg.vector_norm(torch.cat(norms))
    return norm


def _uniform(parameters: list[Tensor]) -> bool:
    kinds = {(p.device, p.dtype, is_sharded(p)) for p in parameters if p.requires_grad}
    return len(kinds) == 1 and all(dtype in _ORDINARY and not cut for _, dtype, cut in kinds)


def _values(grad: Tensor) -> Tensor:
    return grad.coalesce().values() if grad.is_sparse else local(grad)


def _replicas(grads: list[Tensor]) -> list[int] | None:
    """With sharding, the ranks' squared norms are added, so each element must count once."""
    if not any(map(is_sharded, grads)):
        return None
    world = torch.distributed.get_world_size()
    return [world // _shards(grad) for grad in grads]


def _shards(grad: Tensor) -> int:
    placements = enumerate(getattr(grad, "placements", ()))
    mesh = getattr(grad, "device_mesh", None)
    return math.prod(mesh.size(i) for i, p in placements if mesh and not p.is_replicate())
