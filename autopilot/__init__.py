"""Keeps PyTorch training runs alive. Start with `autopilot.wrap`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from autopilot._torch import state_loads

if TYPE_CHECKING:
    from autopilot.config.model import Config
    from autopilot.config.policy import Policy
    from autopilot.diagnostics.preflight import preflight
    from autopilot.engine.actions import Action
    from autopilot.engine.detectors.base import Detector
    from autopilot.engine.registry import register
    from autopilot.errors import AutopilotError, ConfigError, TrainingStopped
    from autopilot.pilot import Pilot, wrap
    from autopilot.records import Decision

__version__ = "0.3.0"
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
    "Action": "engine.actions",
    "AutopilotError": "errors",
    "Config": "config.model",
    "ConfigError": "errors",
    "Decision": "records",
    "Detector": "engine.detectors.base",
    "Pilot": "pilot",
    "Policy": "config.policy",
    "TrainingStopped": "errors",
    "preflight": "diagnostics.preflight",
    "register": "engine.registry",
    "wrap": "pilot",
}

state_loads.listen()


def __getattr__(name: str) -> Any:
    if name == "diagnostics":
        return import_module("autopilot.diagnostics")
    if name not in _HOMES:
        raise AttributeError(f"module 'autopilot' has no attribute '{name}'")
    return getattr(import_module(f"autopilot.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
