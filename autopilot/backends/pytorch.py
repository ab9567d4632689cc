"""The backend for plain torch: `.grad`, `optimizer.state` and a GradScaler.

It serves DDP, FSDP2, tensor parallelism and ZeroRedundancyOptimizer too, which keep to those.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter, is_
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from autopilot._torch import private
from autopilot._torch.stepping import step_bypassed
from autopilot._torch.tensors import chunks, extremes, read_all, total_norm
from autopilot._torch.wrappers import delegates_of, parameters_of
from autopilot.backends import optimizer_state as states
from autopilot.backends.base import Backend, GradientMarks, Gradients, Layout

# A rollback leaves these group values alone, since the schedule stays on the loop's clock.
_SCHEDULED = {"params", "param_names", "lr", "initial_lr", "momentum", "betas", "weight_decay"}
_SQUARES_OVERFLOW = 1e18  # the square of a larger norm is near the limit of float32
_ORDINARY_DTYPES = (torch.float32, torch.float64, torch.bfloat16)
_is_sparse = attrgetter("is_sparse")


class TorchObjects(Protocol):
    """The part of `TrainingObjects` that this backend reads."""

    optimizer: Optimizer
    scaler: GradScaler | None
    norm_by_group: bool

    def named_parameters(self) -> dict[str, Tensor]: ...


class TorchBackend(Backend):
    """Reads the optimizer and the scaler from `objects` each time, since either may come late."""

    def __init__(self, objects: TorchObjects) -> None:
        self._objects = objects

    def gradients(self, layout: Layout, member: Optimizer | None = None) -> Gradients:
        return TorchGradients(self._objects, layout, member)

    def gradient(self, parameter: Tensor) -> Tensor | None:
        return parameter.grad

    def gradient_marks(self, parameters: Iterable[Tensor]) -> GradientMarks:
        marks: GradientMarks = []
        for parameter in parameters:
            if (grad := parameter.grad) is None:
                marks.append(None)
            else:
                data = grad if type(grad) is Tensor else private.local(grad)
                marks.append((id(grad), private.version(data)))
        return marks

    @contextlib.contextmanager
    def without_gradients(self, parameters: Iterable[Tensor]) -> Iterator[None]:
        hidden = [(parameter, parameter.grad) for parameter in parameters]
        try:
            for parameter, _ in hidden:
                parameter.grad = None
            yield
        finally:
            for parameter, gradient in hidden:
                parameter.grad = gradient

    def drop_gradients(self) -> None:
        self._objects.optimizer.zero_grad()

    @contextlib.contextmanager
    def skipped_step(self, member: Optimizer) -> Iterator[None]:
        """Zeroes the gradients in place, since a CUDA graph or a flat buffer goes on using them."""
        parameters = parameters_of(member)
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.detach().zero_()
        # Where the body cannot be left out, it runs with nothing to do.
        with step_bypassed(member) as done, self.without_gradients(() if done else parameters):
            yield

    @property
    def optimizer_state(self) -> Mapping[Tensor, dict[str, Any]]:
        return self._objects.optimizer.state

    def state_view(self, parameters: Mapping[str, Tensor]) -> dict[str, Any]:
        optimizer = self._objects.optimizer
        return {
            "optimizer": states.state_by_name(optimizer, parameters),
            "delegates": {
                name: states.state_by_name(delegate, parameters)
                for name, delegate in delegates_of(optimizer).items()
            },
            "groups": [
                {key: value for key, value in group.items() if key not in _SCHEDULED}
                for group in optimizer.param_groups
            ],
            "scaler": self._scaler_state(),
        }

    def restore_state(self, parameters: Mapping[str, Tensor], saved: dict[str, Any]) -> None:
        optimizer = self._objects.optimizer
        states.restore_group_values(optimizer, saved["groups"])
        states.restore_by_name(optimizer, parameters, saved["optimizer"])
        delegates = delegates_of(optimizer)
        for name, state in saved.get("delegates", {}).items():
            states.restore_by_name(delegates[name], parameters, state)
        # A snapshot from before the first scaled loss has no scale, and the present one stays.
        for live, value in zip(self._scaler_state(), saved["scaler"], strict=True):
            if live is not None and value is not None:
                live.copy_(value)

    def state_dict(self) -> dict[str, Any]:
        return states.local_state_dict(self._objects.optimizer)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        states.load_state_dict(self._objects.optimizer, saved)

    def loss_scale(self) -> Tensor | None:
        scaler = self._objects.scaler
        return None if scaler is None else private.loss_scale(scaler)

    def set_loss_scale(self, scale: float | None) -> None:
        scaler, (live, growth) = self._objects.scaler, self._scaler_state()
        if scaler is not None and live is not None and growth is not None:
            live.fill_(scale or max(private.initial_loss_scale(scaler), 1.0))
            growth.zero_()

    def gradients_are_scaled(self, member: Optimizer | None = None) -> bool:
        if (scaler := self._objects.scaler) is None:
            return False
        return private.scaler_stage(scaler, member or self._objects.optimizer) is OptState.READY

    def _scaler_state(self) -> list[Tensor | None]:
        """The live scale, and the count of updates since it last changed."""
        if (scaler := self._objects.scaler) is None:
            return [None, None]
        return [private.loss_scale(scaler), private.growth_tracker(scaler)]


class TorchGradients(Gradients):
    """Takes the norms of the `.grad` tensors once, for both the measurement and the clip."""

    def __init__(self, objects: TorchObjects, layout: Layout, member: Optimizer | None) -> None:
        self._objects, self._layout, self._member = objects, layout, member
        self._listed: list[Tensor] = []  # the optimizer's parameters, in its order
        self._parameters: list[Tensor] = []
        self._copies: list[int] = []  # for each, the ranks that count it towards the norm
        self._comparisons = 0  # that the layout had made when those were counted
        self._uniform = False  # plain parameters of one ordinary dtype, on one device
        self._grads: list[Tensor] = []
        self._norms: list[Tensor] = []
        self._had_grads = False
        self._ever_had_grad: set[int] = set()
        self._never_had_grad: list[Tensor] = []

    def collect(self) -> list[Tensor]:
        held: list[Tensor] = []
        for group in (self._member or self._objects.optimizer).param_groups:
            held += group["params"]
        same = len(held) == len(self._listed) and all(map(is_, held, self._listed))
        if not same or self._comparisons != self._layout.comparisons:
            self._list_parameters(held)
        grads = self._grads = [grad for p in self._parameters if (grad := p.grad) is not None]
        self.grew = False
        if self._never_had_grad:
            self._notice_first_gradients()
        self.plain = self._uniform and True not in map(_is_sparse, grads)
        self._norms = []
        return grads

    def norms(self) -> list[Tensor]:
        grads = self._grads
        if self._norms or not grads:
            return self._norms
        if self.plain:
            self._norms = list(private.foreach_norm(grads))
        else:
            pairs = zip(self._parameters, self._copies, strict=True)
            counted = [(_counted(p.grad, p), copies) for p, copies in pairs if p.grad is not None]
            self._norms = [total_norm([v for v, _ in counted], [copies for _, copies in counted])]
        return self._norms

    def exact_norm(self, measured: float) -> float:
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
        """With the `whole` norm, it gives the bits of `clip_grad_norm_(model.parameters())`."""
        norm *= self._layout.own_share
        if not 0.98 * limit - 1e-6 < norm < math.inf or not self.norms():  # bfloat16 rounds by 1%
            return
        factor: Tensor | float = min(1.0, limit / (norm + 1e-6))
        if whole and self._layout.has_whole_gradient and norm * scale < _SQUARES_OVERFLOW:
            total = torch.linalg.vector_norm(torch.stack(self._norms))
            factor = (limit / ((total if scale == 1 else total / scale) + 1e-6)).clamp(max=1.0)
        if self.plain:
            private.foreach_mul_(self._grads, factor)
            return
        for grad in map(private.local, self._grads):
            grad.mul_(factor.to(grad.device) if isinstance(factor, Tensor) else factor)

    def release(self) -> None:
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
