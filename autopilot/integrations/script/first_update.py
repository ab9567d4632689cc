"""What happens before an optimizer's first update, when it has no run yet to see it."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from autopilot._torch import loop_hooks, private
from autopilot.loop.loss_capture import LossCapture
from autopilot.state.objects import TrainingObjects

_MOST_PASSES = 5000  # more than any accumulation, so the optimizer is not in use


class FirstUpdate(LossCapture):
    """Keeps the loss and the clips of the coming update, without keeping the optimizer alive."""

    def __init__(self, optimizer: Optimizer) -> None:
        unknown = nn.Module()  # the capture reads only the optimizer's parameters
        objects = TrainingObjects(unknown, unknown, None, weakref.proxy(optimizer), None, None, {})
        super().__init__(objects, warn=lambda _: None)
        self.clips: list[loop_hooks.ClipCall] = []
        self._passes_heard = 0
        self.start(on_backward=lambda: None)

    def after_backward(self, tensors: Sequence[Any], gradients: Sequence[Any]) -> None:
        super().after_backward(tensors, gradients)
        self.clips = []
        self._passes_heard += 1
        if self._passes_heard == _MOST_PASSES:
            self.stop()

    def after_clip(self, call: loop_hooks.ClipCall) -> None:
        super().after_clip(call)
        self.clips.append(call)


def reset_broken_statistics(model: nn.Module) -> list[str]:
    """Resets each BatchNorm whose running statistics are not finite, and returns their names.

    A first batch with a NaN leaves them so, and there is no earlier copy to go back to.
    """
    broken = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, private.BatchNorm)
        if any(not buffer.isfinite().all() for buffer in module.buffers() if _has_values(buffer))
    }
    for module in broken.values():
        module.reset_running_stats()
    return list(broken)


def _has_values(buffer: Any) -> bool:
    return not (nn.parameter.is_lazy(buffer) or buffer.is_meta)
