"""Keeps PyTorch training runs alive. Start with `autopilot.wrap`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autopilot.api import preflight, wrap
    from autopilot.core.actions.base import Action
    from autopilot.core.config.model import Config
    from autopilot.core.config.policy import Policy
    from autopilot.core.detectors.base import Detector
    from autopilot.core.errors import AutopilotError, ConfigError, TrainingStopped
    from autopilot.core.records import Decision
    from autopilot.core.registry import register
    from autopilot.pilot import Pilot

__version__ = "0.2.0"
__all__ = [
    "Action",
    "AutopilotError",
    "Config",
    "ConfigError",
    "Decision",
    "Detector",
    "Pilot",
    "Policy",
    "TrainingStopped",
    "preflight",
    "register",
    "wrap",
]

# Imported on first use, so that the commands that only read a run start quickly.
_HOMES = {
    "Action": "core.actions.base",
    "AutopilotError": "core.errors",
    "Config": "core.config.model",
    "ConfigError": "core.errors",
    "Decision": "core.records",
    "Detector": "core.detectors.base",
    "Pilot": "pilot",
    "Policy": "core.config.policy",
    "TrainingStopped": "core.errors",
    "preflight": "api",
    "register": "core.registry",
    "wrap": "api",
}


def __getattr__(name: str) -> Any:
    if name == "diagnostics":
        return import_module("autopilot.diagnostics")
    if name not in _HOMES:
        raise AttributeError(f"module 'autopilot' has no attribute '{name}'")
    return getattr(import_module(f"autopilot.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
