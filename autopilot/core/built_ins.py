"""Imports every module of built-in detectors and actions, which registers their classes."""

from autopilot.core.actions import hyperparams, recovery, reporting
from autopilot.core.detectors import (
    divergence,
    explosion,
    gradients,
    liveness,
    loss_spike,
    mistakes,
    nan,
    oscillation,
    overfitting,
    resources,
    scale_collapse,
    stall,
)

MODULES = (
    *(hyperparams, recovery, reporting),
    *(divergence, explosion, gradients, liveness, loss_spike, nan, oscillation, overfitting),
    *(resources, scale_collapse, stall),
    *mistakes.MODULES,
)
