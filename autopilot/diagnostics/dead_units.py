"""Units that never fire."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autopilot.diagnostics.hooks import Hooks
from autopilot.diagnostics.modules import CONVOLUTIONS, ROOT, is_compiled, named_modules
from autopilot.diagnostics.tensors import values

SILENT = 1e-6  # GELU and SiLU approach zero without reaching it
MIN_ROWS = 64  # with fewer, a healthy but selective unit looks dead
MAX_CALLS = 64  # for each layer, so that a forgotten sampler costs nothing

# By name, to include other libraries' versions. Leaky kinds keep a gradient and cannot die.
_CAN_DIE = re.compile(r"(?<!leaky)(?<![pr])relu|gelu|silu|mish|swish", re.IGNORECASE)
_CHANNELS_FIRST = (*CONVOLUTIONS, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass(slots=True)
class _Tally:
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


class UnitWatch:
    """Keeps each unit's largest output, on the device, while its hooks are on."""

    def __init__(self, modules: dict[str, nn.Module], training_only: bool = False) -> None:
        self._tallies: dict[tuple[str, str, int], _Tally] = {}
        self._feeder = ("", -1)  # the layer that ran last, and the axis of its units
        self._training_only = training_only
        self._hooks = Hooks()
        activations = {name: module for name, module in modules.items() if _can_die(module)}
        for name, module in modules.items() if activations else ():
            if name in activations:
                self._hooks.after(module, partial(self._tally, name, module))
            elif isinstance(module, (nn.Linear, *_CHANNELS_FIRST)):
                axis = -1 if isinstance(module, nn.Linear) else -1 - len(module.kernel_size)
                self._hooks.after(module, partial(self._note_feeder, name, axis))

    def close(self) -> None:
        self._hooks.close()

    def read(self) -> list[DeadUnitStats]:
        names = [name for name, _, _ in self._tallies]
        return [
            DeadUnitStats(
                f"{name} after {feeder}" if feeder and names.count(name) > 1 else name or ROOT,
                units,
                int((tally.peaks <= SILENT).sum()),
                tally.rows,
            )
            for (name, feeder, units), tally in self._tallies.items()
        ]

    def _note_feeder(self, name: str, axis: int, _output: Any) -> None:
        self._feeder = (name, axis)

    def _tally(self, name: str, module: nn.Module, output: Any) -> None:
        if self._training_only and not (module.training and torch.is_grad_enabled()):
            return
        data = values(output)
        if data.ndim < 2 or not data.numel():
            return
        feeder, axis = self._feeder
        axis = axis if -axis <= data.ndim else -1  # flattened since
        units = data.shape[axis]
        key = (name, feeder, units)  # one activation module often serves several layers
        tally = self._tallies.get(key)
        if tally is not None and tally.calls >= MAX_CALLS:
            return
        peaks = data.abs().amax([d for d in range(data.ndim) if d != axis % data.ndim])
        tally = self._tallies.setdefault(key, _Tally(peaks))
        tally.peaks = torch.maximum(tally.peaks, peaks)
        tally.rows += data.numel() // units
        tally.calls += 1


def _can_die(module: nn.Module) -> bool:
    return not module._modules and bool(_CAN_DIE.search(type(module).__name__))


class DeadUnitSampler:
    """Measures dead units over a few training passes, at no cost in between."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._watch: UnitWatch | None = None

    def arm(self) -> None:
        """Starts to watch. Does nothing for a compiled model, which hooks could recompile."""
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
        self._watch = UnitWatch(modules, training_only=True)

    def collect(self) -> tuple[float, str] | None:
        """Stops, and returns the worst layer's share of dead units and its name, if known."""
        watch = self._watch
        self.close()
        layers = [layer for layer in watch.read() if layer.rows >= MIN_ROWS] if watch else []
        worst = max(layers, key=lambda layer: layer.share, default=None)
        return (worst.share, worst.layer) if worst else None

    def close(self) -> None:
        if self._watch is not None:
            self._watch.close()
            self._watch = None
