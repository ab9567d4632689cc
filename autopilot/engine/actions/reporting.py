"""Actions that report or record, and leave training as it is."""

from autopilot.engine.actions.base import Action, ActionContext, Run
from autopilot.engine.registry import register
from autopilot.records import Decision


@register
class Alert(Action):
    """Prints the finding and sends it to the trackers, as every decision is, and no more."""

    name = "alert"
    intervenes = False
    while_stuck = True

    message: str | None = None
    """Your own words to go with it."""

    def plan(self, context: ActionContext) -> str:
        return f"raised an alert: {self.message}" if self.message else "raised an alert"


@register
class Mute(Action):
    """Raises an alert, lets the update go ahead, and ignores the detector for the rest of the run.

    Unlike `alert`, it lets through even an update that is not finite.
    """

    name = "mute"
    intervenes = False

    def plan(self, context: ActionContext) -> str:
        context.skip_update, context.mute = False, True
        return "raised an alert, and left the run to itself"


@register
class Checkpoint(Action):
    """Writes a checkpoint at the next clean point."""

    name = "checkpoint"
    intervenes = False
    while_stuck = True

    def plan(self, context: ActionContext) -> str:
        return "asked for a checkpoint"

    def apply(self, run: Run, decision: Decision) -> None:
        run.request_checkpoint()


@register
class Diagnose(Action):
    """Looks at the layers before any other action runs, and adds what it finds to the evidence.

    It does nothing for `hang`, `no_updates` and `oom`, which have no gradients to look at.
    """

    name = "diagnose"
    intervenes = False

    def plan(self, context: ActionContext) -> str:
        return "looked for the cause"
