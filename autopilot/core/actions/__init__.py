"""The built-in actions. Importing a module registers those in it."""

from autopilot.core.actions import hyperparams, recovery, reporting

__all__ = ["hyperparams", "recovery", "reporting"]
