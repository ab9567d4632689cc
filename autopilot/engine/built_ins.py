"""Imports every module of built-in detectors and actions, which registers their classes."""

from autopilot.engine.actions import hyperparams, recovery, reporting
from autopilot.engine.detectors import (
    damage,
    gradients,
    mistakes,
    nan,
    overfitting,
    resources,
    stall,
)

MODULES = (
    *(hyperparams, recovery, reporting),
    *(damage, gradients, nan, overfitting, resources, stall),
    *mistakes.MODULES,
)
