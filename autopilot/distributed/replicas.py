"""Detecting that DDP's replicas of the weights have drifted apart.

DDP shares gradients and never weights, so finite damage on one rank stays there for good.
"""

import math
from collections.abc import Callable

import torch

from autopilot._torch import private
from autopilot._torch.tensors import plain_tensors, total_norm
from autopilot.distributed.step_metrics import StepMetrics
from autopilot.state.objects import TrainingObjects

_TOLERANCE = 1e-4  # of the norm; unlike devices may round differently


def replicas_should_agree(objects: TrainingObjects) -> bool:
    """Whether DDP keeps the weights equal: not with local SGD, experts or renormed embeddings."""
    ddp = objects.ddp
    return (
        ddp is not None
        and not (ddp.parameters_to_ignore or private.has_comm_hook(ddp))
        and not any(getattr(module, "max_norm", None) for module in objects.model.modules())
    )


class Replicas:
    """Compares the norm of each rank's weights, whenever a snapshot is due."""

    def __init__(self, objects: TrainingObjects, warn: Callable[[str], None]) -> None:
        self._objects = objects
        self._warn = warn
        self.comparable = replicas_should_agree(objects)
        self._last_common_norm = self._norm() if self.comparable else math.nan
        # An infinite mask among the weights would hide any difference in the rest.
        self.comparable = math.isfinite(self._last_common_norm)
        self._drifted = False

    def sign(self, reading: StepMetrics) -> None:
        """Adds this rank's norm to its measurements, ahead of the merge."""
        if self.comparable:
            reading.weight_norm = self._norm()

    def compare(self, merged: StepMetrics) -> None:
        """Adds the facts of damage to the merged measurements, if the ranks' norms differ."""
        norms = merged.weight_norms
        if merged.joined:  # from now on the ranks' optimizers have made different numbers of steps
            self.comparable, norms = False, None
        if not norms or merged.facts.get("damaged") or any(map(math.isnan, norms)):
            return
        if max(norms) - min(norms) <= _TOLERANCE * min(norms):
            self._last_common_norm, self._drifted = norms[0], False
        elif merged.gradients_differ:  # not damage, and no rollback would mend it
            self._drifted = True
        elif self._drifted:
            self.comparable = False
            self._warn("the ranks' weights differ again, so this is taken to be by design")
        else:
            self._drifted = True
            usual = sorted([*norms, self._last_common_norm])[len(norms) // 2]
            rank = max(range(len(norms)), key=lambda rank: abs(norms[rank] - usual))
            merged.facts.update(
                damaged="one rank's copy of the weights", replicas_differ=True, rank=rank
            )

    def _norm(self) -> float:
        with torch.no_grad():
            trained = (p for p in self._objects.model.parameters() if p.requires_grad)
            parts = [t for p in trained for t in plain_tensors(p) if t.element_size() > 1]
            try:
                return float(total_norm([t for t in parts if t.is_floating_point()]))
            except RuntimeError:  # no norm exists for these tensors, so they are not compared
                return math.nan
