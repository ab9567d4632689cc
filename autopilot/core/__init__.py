"""The pure part of autopilot: observations in, decisions out, with no torch, clock or file."""

from autopilot.core import built_ins

__all__ = ["built_ins"]
