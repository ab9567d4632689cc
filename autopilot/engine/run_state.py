"""The counts and verdicts of a run that a rollback does not take back."""

import math
from dataclasses import dataclass, field

from autopilot.engine.stored_state import StoredProgress

_RELAPSE_STEPS = 300  # long enough for a temporary cut of the rate to have ended


@dataclass(slots=True)
class RunState:
    """How many decisions and healthy steps there have been, the best validation, and any stop."""

    decisions: int = 0
    healthy_steps: int = 0  # steps with neither a fault nor a suspicion
    healthy_at_fault: int = 0  # `healthy_steps` at the latest intervention
    rollbacks: int = 0  # in a row, each within `_RELAPSE_STEPS` of the one before
    rollback_step: int = 0
    healthy_at_rollback: int = 0
    best_step: int | None = None
    best_value: float = math.nan
    stop_reason: str | None = None
    gave_up: bool = False
    muted: list[str] = field(default_factory=list)  # detectors that would have ended a dry run
    mistakes: list[str] = field(default_factory=list)  # detectors that have named one
    damaging_mistake: bool = False  # one of those blows runs up, at whatever rate
    latest_metrics: dict[str, float] = field(default_factory=dict)

    def note_validation(self, step: int, value: float, sign: float) -> bool:
        """Returns whether it is the best so far. `sign` makes lower values the better ones."""
        best = math.isfinite(value) and not sign * value >= sign * self.best_value
        if best:
            self.best_step, self.best_value = step, value
        return best

    def forget_best(self) -> None:
        self.best_step, self.best_value = None, math.nan

    def relapses(self, step: int) -> int:
        """How many rollbacks in a row have led up to a fault at `step`."""
        return self.rollbacks if step - self.rollback_step <= _RELAPSE_STEPS else 0

    def note_rollback(self, step: int, counts: bool) -> bool:
        """Returns whether the fault came back, which puts the last rollback's target in doubt."""
        relapses = self.relapses(step)
        # With no healthy step since the last rollback, its target is not what is wrong.
        returned = relapses > 0 and self.healthy_steps > self.healthy_at_rollback
        self.rollbacks, self.rollback_step = relapses + counts, step
        self.healthy_at_rollback = self.healthy_steps
        return returned

    def store(self) -> StoredProgress:
        return StoredProgress(
            decisions=self.decisions,
            healthy_steps=self.healthy_steps,
            healthy_steps_at_last_fault=self.healthy_at_fault,
            rollbacks_in_a_row=self.rollbacks,
            last_rollback_step=self.rollback_step,
            healthy_steps_at_last_rollback=self.healthy_at_rollback,
            best_step=self.best_step,
            best_value=self.best_value,
            stop_reason=self.stop_reason,
            gave_up=self.gave_up,
            muted_detectors=self.muted,
            mistakes=self.mistakes,
            damaging_mistake=self.damaging_mistake,
            latest_metrics=self.latest_metrics,
        )

    def load(self, stored: StoredProgress) -> None:
        self.decisions = stored.decisions
        self.healthy_steps = stored.healthy_steps
        self.healthy_at_fault = stored.healthy_steps_at_last_fault
        self.rollbacks = stored.rollbacks_in_a_row
        self.rollback_step = stored.last_rollback_step
        self.healthy_at_rollback = stored.healthy_steps_at_last_rollback
        self.best_step, self.best_value = stored.best_step, stored.best_value
        self.stop_reason, self.gave_up = stored.stop_reason, stored.gave_up
        self.muted = list(stored.muted_detectors)
        self.mistakes, self.damaging_mistake = list(stored.mistakes), stored.damaging_mistake
        self.latest_metrics = dict(stored.latest_metrics)
