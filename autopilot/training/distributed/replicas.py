"""Notices that DDP's copies of the weights have parted.

DDP shares gradients and never weights, so damage on one rank that is finite stays there for good.
"""

import math
from collections.abc import Callable

import torch

from autopilot.training.gradients import total_norm
from autopilot.training.objects import TrainingObjects
from autopilot.training.step_metrics import StepMetrics

_TOLERANCE = 1e-4  # of the norm; unlike devices may round differently


class Replicas:
    def __init__(self, objects: TrainingObjects, warn: Callable[[str], None]) -> None:
        self._objects = objects
        self._warn = warn
        ddp = objects.ddp
        # Local SGD, experts and renormed embeddings differ between ranks by design.
        self._alike = (
            ddp is not None
            and not (ddp.parameters_to_ignore or ddp._comm_hooks)
            and not any(getattr(module, "max_norm", None) for module in objects.model.modules())
        )
        self._agreed = self._norm() if self._alike else math.nan
        self._alike = math.isfinite(self._agreed)  # a mask among the weights hides the rest
        self._parted = False

    def sign(self, reading: StepMetrics) -> None:
        if self._alike:
            reading.weight_norm = self._norm()

    def compare(self, merged: StepMetrics) -> None:
        """Adds the facts of damage to a reading whose ranks disagree."""
        norms = merged.weight_norms
        if not norms or merged.facts.get("damaged"):
            return
        if max(norms) - min(norms) <= _TOLERANCE * min(norms):
            self._agreed, self._parted = norms[0], False
        elif self._parted:
            self._alike = False
            self._warn("the ranks' weights differ again, so this is taken to be by design")
        else:
            self._parted = True
            usual = sorted([*norms, self._agreed])[len(norms) // 2]
            rank = max(range(len(norms)), key=lambda rank: abs(norms[rank] - usual))
            merged.facts.update(damaged="one rank's copy of the weights", parted=True, rank=rank)

    def _norm(self) -> float:
        with torch.no_grad():
            return float(
                total_norm([p for p in self._objects.model.parameters() if p.requires_grad])
            )
