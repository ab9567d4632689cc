"""Forward hooks that count dead units: those whose activation is always zero."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autopilot._torch import private
from autopilot._torch.forward_hooks import ForwardHooks
from autopilot._torch.wrappers import is_compiled, named_modules
from autopilot.diagnostics.module_names import CONVOLUTIONS, ROOT
from autopilot.diagnostics.tensor_stats import values

ZERO_OUTPUT = 1e-6  # GELU and SiLU approach zero without reaching it
MIN_ROWS = 64  # with fewer, a healthy but selective unit looks dead
MAX_CALLS = 64  # recorded for each layer, so that hooks that are left on stop costing time

# By name, to include other libraries' versions. Leaky kinds keep a gradient and cannot die.
_CAN_DIE = re.compile(r"(?<!leaky)(?<![pr])relu|gelu|silu|mish|swish", re.IGNORECASE)
_CHANNELS_FIRST = (*CONVOLUTIONS, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass(slots=True)
class _UnitPeaks:
    """The largest output so far of each unit of one layer."""

    peaks: Tensor
    rows: int = 0
    calls: int = 0


@dataclass(frozen=True, slots=True)
class DeadUnitStats:
    """How many of an activation's units never fired."""

    layer: str
    units: int
    dead: int
    rows: int

    @property
    def share(self) -> float:
        return self.dead / self.units


class DeadUnitRecorder:
    """Hooks that record each unit's largest output. Nothing leaves the device until `read`."""

    def __init__(self, modules: dict[str, nn.Module], training_only: bool = False) -> None:
        self._peaks: dict[tuple[str, str, int], _UnitPeaks] = {}
        self._previous_layer = ("", -1)  # the layer that ran last, and the axis of its units
        self._training_only = training_only
        self._hooks = ForwardHooks()
        activations = {name: module for name, module in modules.items() if _can_die(module)}
        for name, module in modules.items() if activations else ():
            if name in activations:
                self._hooks.after(module, partial(self._record_output, name, module))
            elif isinstance(module, (nn.Linear, *_CHANNELS_FIRST)):
                axis = -1 if isinstance(module, nn.Linear) else -1 - len(module.kernel_size)
                self._hooks.after(module, partial(self._note_layer, name, axis))

    def close(self) -> None:
        self._hooks.close()

    def read(self) -> list[DeadUnitStats]:
        names = [name for name, _, _ in self._peaks]
        return [
            DeadUnitStats(
                f"{name} after {previous_layer}"
                if previous_layer and names.count(name) > 1
                else name or ROOT,
                units,
                int((unit_peaks.peaks <= ZERO_OUTPUT).sum()),
                unit_peaks.rows,
            )
            for (name, previous_layer, units), unit_peaks in self._peaks.items()
        ]

    def _note_layer(self, name: str, axis: int, _output: Any) -> None:
        self._previous_layer = (name, axis)

    def _record_output(self, name: str, module: nn.Module, output: Any) -> None:
        if self._training_only and not (module.training and torch.is_grad_enabled()):
            return
        data = values(output)
        if data.ndim < 2 or not data.numel():
            return
        previous_layer, axis = self._previous_layer
        axis = axis if -axis <= data.ndim else -1  # the tensor was flattened after that layer
        units = data.shape[axis]
        key = (name, previous_layer, units)  # one activation module often serves several layers
        unit_peaks = self._peaks.get(key)
        if unit_peaks is not None and unit_peaks.calls >= MAX_CALLS:
            return
        others = [d for d in range(data.ndim) if d != axis % data.ndim]
        peaks = torch.maximum(data.amax(others).abs(), data.amin(others).abs())  # with no copy
        unit_peaks = self._peaks.setdefault(key, _UnitPeaks(peaks))
        unit_peaks.peaks = torch.maximum(unit_peaks.peaks, peaks)
        unit_peaks.rows += data.numel() // units
        unit_peaks.calls += 1


def _can_die(module: nn.Module) -> bool:
    return not private.child_table(module) and bool(_CAN_DIE.search(type(module).__name__))


class DeadUnitSampler:
    """Measures dead units over a few training passes, at no cost in between."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._recorder: DeadUnitRecorder | None = None

    def arm(self) -> None:
        """Adds the hooks, except to a compiled model, which they could make recompile."""
        self.close()
        if is_compiled(self._model):
            return
        # A hook inside these turns off their fused evaluation, and so changes validation.
        fused = {
            id(part)
            for layer in self._model.modules()
            if isinstance(layer, nn.TransformerEncoderLayer)
            for part in layer.modules()
        }
        modules = {n: m for n, m in named_modules(self._model).items() if id(m) not in fused}
        self._recorder = DeadUnitRecorder(modules, training_only=True)

    def collect(self) -> tuple[float, str] | None:
        """Removes the hooks, and returns the highest share of dead units with its layer."""
        recorder = self._recorder
        self.close()
        layers = [layer for layer in recorder.read() if layer.rows >= MIN_ROWS] if recorder else []
        worst = max(layers, key=lambda layer: layer.share, default=None)
        return (worst.share, worst.layer) if worst else None

    def close(self) -> None:
        if self._recorder is not None:
            self._recorder.close()
            self._recorder = None
