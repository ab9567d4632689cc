"""The built-in actions. Importing a module registers those in it."""

from autopilot.core.actions import course, knobs, telling

__all__ = ["course", "knobs", "telling"]
