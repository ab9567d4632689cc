"""The built-in detectors. Importing a module registers those in it."""

from autopilot.core.detectors import (
    divergence,
    explosion,
    gradients,
    liveness,
    loss_spike,
    nan,
    oscillation,
    overfitting,
    resources,
    scale_collapse,
    stall,
)

__all__ = [
    "divergence",
    "explosion",
    "gradients",
    "liveness",
    "loss_spike",
    "nan",
    "oscillation",
    "overfitting",
    "resources",
    "scale_collapse",
    "stall",
]
