"""The pure part of autopilot: observations in, decisions out, with no torch, clock or file."""

# Importing a module of detectors or actions registers its classes.
import autopilot.mistakes  # noqa: F401 (it may be the import that is under way)
from autopilot.engine import actions
from autopilot.engine.detectors import (
    damage,
    data,
    learning_rate,
    nan,
    overfitting,
    resources,
    restarts,
    stall,
)

__all__ = [
    "actions",
    "damage",
    "data",
    "learning_rate",
    "nan",
    "overfitting",
    "resources",
    "restarts",
    "stall",
]
