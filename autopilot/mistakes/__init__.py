"""The checks for silent mistakes in a training script, with the detectors that name them."""

from autopilot.mistakes import families

__all__ = ["families"]
