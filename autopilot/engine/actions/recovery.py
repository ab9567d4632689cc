"""Actions that skip an update, restore earlier weights, split a batch or end the run."""

from pydantic import Field

from autopilot.engine.actions.base import Action, ActionContext, Run
from autopilot.engine.registry import register
from autopilot.records import Decision


@register
class SkipStep(Action):
    """Drops the update in hand, and what its forward pass did to BatchNorm's statistics."""

    name = "skip_step"

    def plan(self, context: ActionContext) -> str:
        context.skip_update = True
        return "skipped the update" if context.seen.kind == "step" else "found no update to skip"


@register
class Rollback(Action):
    """Restores weights, buffers, optimizer state, scaler and `state` objects from the newest
    trusted snapshot before the trouble began, or from an older one if damage returns soon after a
    rollback. Data moves on. With no snapshot to go to, the run is stopped."""

    name = "rollback"

    rewind_schedule: bool = False
    """Take the scheduler back too. It then ends later than the loop does."""

    def plan(self, context: ActionContext) -> str:
        context.skip_update = True
        context.decision.restored_step = step = context.restorer.roll_back(self.rewind_schedule)
        if step is not None:
            return f"rolled back to step {step}"
        if context.decision.dry_run:
            return "rolled back"
        context.stop = context.decision.gave_up = True
        return "found no good state to roll back to, and stopped the run"


@register
class RestoreBest(Action):
    """Loads the weights and buffers of the best validation so far, by `overfitting.monitor`."""

    name = "restore_best"

    def plan(self, context: ActionContext) -> str:
        best = context.restorer.restore_best()
        if best is None:
            return "found no validation to restore"
        context.skip_update = True
        step, value = best
        context.decision.restored_step = step
        return f"restored the best weights, from step {step} ({value:.4g})"


@register
class Stop(Action):
    """Ends training: `should_stop` turns true and `pilot.batches` ends."""

    name = "stop"
    while_stuck = True

    def plan(self, context: ActionContext) -> str:
        context.skip_update = context.stop = True
        return "stopped the run"


@register
class Restart(Action):
    """Exits, so that torchrun or Slurm starts the job again from its last checkpoint."""

    name = "restart"
    while_stuck = True

    exit_code: int = Field(75, ge=1, le=255)
    """The process's exit status."""

    def plan(self, context: ActionContext) -> str:
        context.skip_update = True
        return f"exited with status {self.exit_code}, to be restarted"

    def apply(self, run: Run, decision: Decision) -> None:
        run.restart(self.exit_code)


@register
class HalveBatch(Action):
    """Halves the micro-batch and accumulates, from the batch in hand on. No row is dropped, and the
    effective batch and the schedule stay. It needs `pilot.step` or a trainer's callback."""

    name = "halve_batch"

    def plan(self, context: ActionContext) -> str:
        facts = context.seen.facts
        rows = facts.get("rows")
        if not rows or rows == 1 or facts.get("obstacle"):
            return "could not halve the batch"
        context.overrides.micro_batch = half = (rows + 1) // 2
        return f"halved the micro-batch from {rows} to {half} rows"
