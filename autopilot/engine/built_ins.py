"""Imports every module of built-in detectors and actions, which registers their classes."""

import autopilot.mistakes  # noqa: F401 (it may be the import that is under way)
from autopilot.engine.actions import hyperparams, recovery, reporting
from autopilot.engine.detectors import (
    damage,
    gradients,
    nan,
    overfitting,
    resources,
    stall,
)

MODULES = (
    *(hyperparams, recovery, reporting),
    *(damage, gradients, nan, overfitting, resources, stall),
)
