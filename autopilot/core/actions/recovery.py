"""Actions that change which updates count, or whether there are any more."""

from pydantic import Field

from autopilot.core.actions.base import Action, ActionContext, Run
from autopilot.core.records import Decision
from autopilot.core.registry import register


@register
class SkipStep(Action):
    """Drops the update in hand, and what its forward pass did to BatchNorm's statistics."""

    name = "skip_step"

    def plan(self, turn: ActionContext) -> str:
        turn.withhold = True
        return "skipped the update" if turn.seen.kind == "step" else "found no update to skip"


@register
class Rollback(Action):
    """Restores weights, buffers, optimizer state, scaler and `state` objects from the newest
    trusted snapshot before the trouble began, or from an older one if damage returns soon after a
    rollback. Data moves on. With no snapshot to go to, the run is stopped."""

    name = "rollback"

    rewind_schedule: bool = False
    """Take the scheduler back too. It then ends later than the loop does."""

    def plan(self, turn: ActionContext) -> str:
        turn.withhold = True
        turn.decision.restored_step = step = turn.rewind()
        if step is not None:
            return f"rolled back to step {step}"
        if turn.decision.dry_run:
            return "rolled back"
        turn.stop = turn.decision.gave_up = True
        return "found no good state to roll back to, and stopped the run"

    def apply(self, run: Run, decision: Decision) -> None:
        if decision.restored_step is not None:
            run.restore(decision.restored_step, self.rewind_schedule)


@register
class RestoreBest(Action):
    """Loads the weights and buffers of the best validation so far, by `overfitting.monitor`."""

    name = "restore_best"

    def plan(self, turn: ActionContext) -> str:
        if turn.best is None:
            return "found no validation to restore"
        turn.withhold = True
        turn.decision.restored_step, value = turn.best
        return f"restored the best weights, from step {turn.best[0]} ({value:.4g})"

    def apply(self, run: Run, decision: Decision) -> None:
        run.restore_best()


@register
class Stop(Action):
    """Ends training: `should_stop` turns true and `pilot.batches` ends."""

    name = "stop"
    while_stuck = True

    def plan(self, turn: ActionContext) -> str:
        turn.withhold = turn.stop = True
        return "stopped the run"


@register
class Restart(Action):
    """Exits, so that torchrun or Slurm starts the job again from its last checkpoint."""

    name = "restart"
    while_stuck = True

    exit_code: int = Field(75, ge=1, le=255)
    """The process's exit status."""

    def plan(self, turn: ActionContext) -> str:
        turn.withhold = True
        return f"exited with status {self.exit_code}, to be restarted"

    def apply(self, run: Run, decision: Decision) -> None:
        run.restart(self.exit_code)


@register
class HalveBatch(Action):
    """Halves the micro-batch and accumulates, from the batch in hand on. No row is dropped, and the
    effective batch and the schedule stay. It needs `pilot.step` or a trainer's callback."""

    name = "halve_batch"

    def plan(self, turn: ActionContext) -> str:
        facts = turn.seen.facts
        rows = facts.get("rows")
        if not rows or rows == 1 or facts.get("obstacle"):
            return "could not halve the batch"
        turn.overrides.micro_batch = half = (rows + 1) // 2
        return f"halved the micro-batch from {rows} to {half} rows"
