"""The only place where the golden traces touch the engine. Adapt it when the engine's API moves."""

from autopilot.config.loading import load_config
from autopilot.engine.commands import RunTest, SkipUpdate, records_in
from autopilot.engine.engine import Engine
from autopilot.engine.state import RULES_REVISION

__all__ = ["RULES_REVISION", "EngineAdapter", "load_config"]


class EngineAdapter:
    """The engine, seen as observations in, and records and plain numbers out."""

    def __init__(self, config, setup):
        self._engine = Engine(load_config(config, strict=False), setup)

    def observe(self, observation):
        """Returns the decisions and outcomes, and whether the update is withheld."""
        commands = self._engine.observe(observation)
        self.wants_test = any(isinstance(command, RunTest) for command in commands)
        return records_in(commands), SkipUpdate() in commands

    def finish(self, step):
        """Returns the outcomes that are judged when the run ends."""
        return records_in(self._engine.finish(step, 0.0))

    def in_force(self, rate):
        """The overrides for the next update, for which the loop has set `rate`."""
        overrides = self._engine.overrides
        return {
            "lr_factor": self._engine.lr_factor(rate),
            "clip_norm": overrides.clip_norm,
            "micro_batch": overrides.micro_batch,
            "dropout_scale": overrides.dropout_scale,
            "weight_decay_scale": overrides.scale_of("weight_decay"),
        }
