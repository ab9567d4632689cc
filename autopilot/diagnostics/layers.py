"""Names a model's layers, and records their outputs: statistics, saturation and dead units."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autopilot._torch import private
from autopilot._torch.forward_hooks import ForwardHooks
from autopilot._torch.tensors import chunks, named_tensors
from autopilot._torch.wrappers import is_compiled, named_modules
from autopilot.diagnostics.tensor_stats import TensorStats, measure, values
from autopilot.views.wording import listed

ROOT = "model"
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)

ZERO_OUTPUT = 1e-6  # GELU and SiLU approach zero without reaching it
MIN_ROWS = 64  # with fewer, a healthy but selective unit looks dead
_MAX_PEAK_CALLS = 64  # for each layer, so that hooks that are left on stop costing time
_MAX_MEASURED_CALLS = 4  # for each module, since a recurrent cell is called hundreds of times

# By name, to include other libraries' versions. Leaky kinds keep a gradient and cannot die.
_CAN_DIE = re.compile(r"(?<!leaky)(?<![pr])relu|gelu|silu|mish|swish", re.IGNORECASE)
_CHANNELS_FIRST = (*CONVOLUTIONS, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def layer_of(parameter: str) -> str:
    """The name of a parameter's module, or its own name if it is on the root module."""
    return parameter.rpartition(".")[0] or parameter


def display_name(name: str, noun: str = "layer") -> str:
    """A module's name for use in a sentence: a Sequential's `3` becomes `layer 3`."""
    return f"{noun} {name}" if name.isdigit() else name or ROOT


def join_names(names: list[str], limit: int = 3) -> str:
    """Joins names for a sentence, as in `a, b, c and 4 more`."""
    rest = [f"{len(names) - limit} more"] if len(names) > limit else []
    return listed(names[:limit] + rest)


@dataclass(frozen=True, slots=True)
class Activation:
    """The statistics of one module's output on one call."""

    layer: str
    kind: str
    stats: TensorStats
    saturated: float  # the share of a sigmoid's or tanh's outputs that are within 1% of a limit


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


class OutputRecorder:
    """Forward hooks that record statistics of each layer's output, and each unit's largest one.

    The statistics wait for the device. A `live` recorder, which watches the loop's own passes,
    leaves them out, and reads nothing until `dead_units` is called.
    """

    def __init__(self, modules: dict[str, nn.Module], live: bool = False) -> None:
        self.activations: list[Activation] = []
        self._calls: Counter[str] = Counter()
        self._peaks: dict[tuple[str, str, int], _UnitPeaks] = {}
        self._previous_layer = ("", -1)  # the layer that ran last, and the axis of its units
        self._live = live
        self._hooks = ForwardHooks()
        has_units = any(map(_can_die, modules.values()))
        for name, module in modules.items():
            is_layer = not private.child_table(module) or list(module.parameters(recurse=False))
            if is_layer and not live:
                self._hooks.after(module, partial(self._measure, name or ROOT, module))
            if _can_die(module):
                self._hooks.after(module, partial(self._record_peaks, name, module))
            elif has_units and isinstance(module, (nn.Linear, *_CHANNELS_FIRST)):
                axis = -1 if isinstance(module, nn.Linear) else -1 - len(module.kernel_size)
                self._hooks.after(module, partial(self._note_layer, name, axis))

    def close(self) -> None:
        self._hooks.close()

    def dead_units(self) -> list[DeadUnitStats]:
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

    def _measure(self, name: str, module: nn.Module, output: Any) -> None:
        self._calls[name] += 1
        call = self._calls[name]
        data = next((values(t) for _, t in named_tensors(output) if t.is_floating_point()), None)
        if data is None or call > _MAX_MEASURED_CALLS:
            return
        saturated = 0.0
        if isinstance(module, nn.Sigmoid | nn.Tanh):
            centred = (c * 2 - 1 if isinstance(module, nn.Sigmoid) else c for c in chunks(data))
            flat = sum((chunk.abs() > 0.99).count_nonzero() for chunk in centred)
            saturated = int(flat) / max(data.numel(), 1)
        layer = name if call == 1 else f"{name} #{call}"
        self.activations.append(Activation(layer, type(module).__name__, measure(data), saturated))

    def _note_layer(self, name: str, axis: int, _output: Any) -> None:
        self._previous_layer = (name, axis)

    def _record_peaks(self, name: str, module: nn.Module, output: Any) -> None:
        if self._live and not (module.training and torch.is_grad_enabled()):
            return
        data = values(output)
        if data.ndim < 2 or not data.numel():
            return
        previous_layer, axis = self._previous_layer
        axis = axis if -axis <= data.ndim else -1  # the tensor was flattened after that layer
        units = data.shape[axis]
        key = (name, previous_layer, units)  # one activation module often serves several layers
        unit_peaks = self._peaks.get(key)
        if unit_peaks is not None and unit_peaks.calls >= _MAX_PEAK_CALLS:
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
        self._recorder: OutputRecorder | None = None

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
        self._recorder = OutputRecorder(modules, live=True)

    def collect(self) -> tuple[float, str] | None:
        """Removes the hooks, and returns the highest share of dead units with its layer."""
        recorder = self._recorder
        self.close()
        found = recorder.dead_units() if recorder else []
        layers = [layer for layer in found if layer.rows >= MIN_ROWS]
        worst = max(layers, key=lambda layer: layer.share, default=None)
        return (worst.share, worst.layer) if worst else None

    def close(self) -> None:
        if self._recorder is not None:
            self._recorder.close()
            self._recorder = None
