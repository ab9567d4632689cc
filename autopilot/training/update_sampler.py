"""Measures updates on a small sample of the weights, to see what the optimizer really does."""

import math
from collections import deque

import torch
from torch import Tensor

from autopilot.torch_utils import compat
from autopilot.training.objects import TrainingObjects
from autopilot.training.snapshot_comparison import is_plain

_TENSORS = 12
_ELEMENTS = 128  # of each
_UPDATES_KEPT = 10


class UpdateSampler:
    """Keeps the sampled weights from before and after the latest updates, on the device.

    Nothing is read from the device until a question is asked.
    """

    def __init__(self, objects: TrainingObjects) -> None:
        self._objects = objects
        self._parameters: list[Tensor] = []
        self._samples: deque[Tensor] = deque(maxlen=2 * _UPDATES_KEPT + 1)  # before, after, ...
        self._gradient: Tensor | None = None
        self._awaits_update = False

    def clear(self) -> None:
        self._samples.clear()
        self._gradient, self._awaits_update = None, False

    def before_update(self) -> None:
        if self._awaits_update:  # the last one was never made, as when a GradScaler skips it
            self._samples.append(self._samples[-1])
        if not self._samples:
            self._choose_parameters()
        if self._parameters:
            self._samples.append(_sample(self._parameters))
            self._awaits_update = True

    def keep_gradient(self) -> None:
        """Samples the gradients as the optimizer is about to get them, for `update_gain`."""
        gradients = [p.grad for p in self._parameters]
        usable = [g for g in gradients if g is not None and is_plain(compat.local(g))]
        whole = self._awaits_update and len(usable) == len(gradients)
        self._gradient = _sample(usable) if whole else None

    def after_update(self) -> None:
        if self._awaits_update:
            self._samples.append(_sample(self._parameters))
            self._awaits_update = False

    def written_outside(self) -> bool:
        """Whether the weights have lately moved further between two updates than in any."""
        if len(self._samples) < 3 or not self._awaits_update:
            return False
        moves = torch.stack(list(self._samples)).diff(dim=0).norm(dim=1).tolist()
        return bool(max(moves[1::2]) > max(moves[::2]))

    def update_gain(self, rate: float) -> float:
        """How many times `rate` times the gradient the last update moved along the gradient.

        It is about 1 for SGD whatever the gradient's size, and grows as that shrinks for Adam.
        """
        gradient, self._gradient = self._gradient, None
        if gradient is None or self._awaits_update or len(self._samples) < 2:
            return math.nan
        update = self._samples[-2] - self._samples[-1]
        along, size = torch.stack([update @ gradient, gradient @ gradient]).tolist()
        return float(along / size / rate) if size > 0 and rate > 0 else math.nan

    def _choose_parameters(self) -> None:
        device = self._objects.device
        usable = [
            p
            for p in self._objects.optimized()
            if p.grad is not None and p.device == device and is_plain(compat.local(p))
        ]
        self._parameters = usable[:: math.ceil(len(usable) / _TENSORS) or 1]


def _sample(tensors: list[Tensor]) -> Tensor:
    """The first elements in memory of each, which needs no copy of a tensor of any layout."""
    parts = (compat.local(tensor).detach() for tensor in tensors)
    return torch.cat(
        [part.as_strided((min(part.numel(), _ELEMENTS),), (1,)) for part in parts]
    ).float()
