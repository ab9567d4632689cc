"""Forward hooks that record statistics of each layer's output."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from autopilot._torch import private
from autopilot._torch.forward_hooks import ForwardHooks
from autopilot._torch.tensors import chunks, named_tensors
from autopilot._torch.wrappers import named_modules
from autopilot.diagnostics.module_names import ROOT
from autopilot.diagnostics.tensor_stats import TensorStats, measure, values

MAX_CALLS = 4  # recorded for each module, since a recurrent cell is called hundreds of times


@dataclass(frozen=True, slots=True)
class Activation:
    """The statistics of one module's output on one call."""

    layer: str
    kind: str
    shape: tuple[int, ...]
    stats: TensorStats
    saturated: float  # the share of a sigmoid's or tanh's outputs that are within 1% of a limit


class ActivationRecorder:
    """Records the first output tensor of each leaf module. Each call waits for the device."""

    def __init__(self, model: nn.Module) -> None:
        self.seen: list[Activation] = []
        self._calls: dict[str, int] = {}
        self._hooks = ForwardHooks()
        for name, module in named_modules(model).items():
            if not private.child_table(module) or list(module.parameters(recurse=False)):
                self._hooks.after(module, partial(self._measure, name or ROOT, module))

    def close(self) -> None:
        self._hooks.close()

    def _measure(self, name: str, module: nn.Module, output: Any) -> None:
        call = self._calls[name] = self._calls.get(name, 0) + 1
        data = next((values(t) for _, t in named_tensors(output) if t.is_floating_point()), None)
        if data is None or call > MAX_CALLS:
            return
        saturated = 0.0
        if isinstance(module, nn.Sigmoid | nn.Tanh):
            centred = (c * 2 - 1 if isinstance(module, nn.Sigmoid) else c for c in chunks(data))
            flat = sum((chunk.abs() > 0.99).count_nonzero() for chunk in centred)
            saturated = int(flat) / max(data.numel(), 1)
        layer = name if call == 1 else f"{name} #{call}"
        kind = type(module).__name__
        self.seen.append(Activation(layer, kind, tuple(data.shape), measure(data), saturated))
