"""The pure part of autopilot: observations in, decisions out, with no torch, clock or file."""

from autopilot.engine import built_ins

__all__ = ["built_ins"]
