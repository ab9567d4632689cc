"""The detectors that name a mistake in the script, from what `training.checks` has measured."""

from autopilot.engine.detectors.mistakes import data, gradients, loss, modes, parameters, schedule
from autopilot.engine.detectors.mistakes.base import MistakeDetector

MODULES = (data, gradients, loss, modes, parameters, schedule)
NAMES = frozenset(detector.name for detector in MistakeDetector.__subclasses__())
