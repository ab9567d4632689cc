"""Where the run stands. A rollback does not change it."""

import math

from autopilot.core.stateful import Stateful

_RELAPSE_STEPS = 300  # long enough for a cut rate to have been given back


class RunState(Stateful):
    def __init__(self) -> None:
        self.decisions = 0
        self.healthy = 0  # steps without a fault or a suspicion
        self.last_fault = 0  # `healthy` at the latest intervention
        self.rollbacks = 0  # in the present series
        self.rollback_step = 0
        self.rollback_healthy = 0
        self.best_step: int | None = None
        self.best_value = math.nan
        self.stop_reason: str | None = None
        self.gave_up = False
        self.muted: list[str] = []  # detectors that would have ended a dry run
        self.latest: dict[str, float] = {}  # the metrics that guards read

    @property
    def best(self) -> tuple[int, float] | None:
        return None if self.best_step is None else (self.best_step, self.best_value)

    def note_validation(self, step: int, value: float, sign: float) -> None:
        if math.isfinite(value) and not sign * value >= sign * self.best_value:
            self.best_step, self.best_value = step, value

    def relapses(self, step: int) -> int:
        return self.rollbacks if step - self.rollback_step <= _RELAPSE_STEPS else 0

    def note_rollback(self, step: int) -> bool:
        """True where the fault has returned, so that the last target is in doubt too."""
        relapses = self.relapses(step)
        # With no healthy step since the last rollback, its target is not what is wrong.
        returned = relapses > 0 and self.healthy > self.rollback_healthy
        self.rollbacks, self.rollback_step, self.rollback_healthy = relapses + 1, step, self.healthy
        return returned
