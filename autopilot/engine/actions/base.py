"""The base class of actions, and what an action is given to work with."""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from autopilot.config.settings import Settings
from autopilot.engine.detectors.base import RunStats
from autopilot.engine.overrides import Overrides
from autopilot.records import Decision, Observation


class Restorer(Protocol):
    """The engine's ways back to an earlier state."""

    def roll_back(self, rewind_schedule: bool) -> int | None:
        """Returns the step that the run goes back to, or None where there is no snapshot."""

    def restore_best(self) -> tuple[int, float] | None:
        """Returns the step and value of the best validation, or None where there is none."""


@dataclass(slots=True)
class ActionContext:
    """A decision in the making, as the `plan` of each of its actions sees and changes it."""

    decision: Decision
    seen: Observation
    overrides: Overrides
    stats: RunStats
    restorer: Restorer
    skip_update: bool = False  # the update whose gradients are in place is not applied
    stop: bool = False
    mute: bool = False  # the detector's later findings go unanswered


class Run(Protocol):
    """The live run, as an action's `apply` sees it."""

    @property
    def model(self) -> Any: ...
    @property
    def optimizer(self) -> Any: ...
    @property
    def scheduler(self) -> Any: ...
    def set_loss_scale(self, scale: float | None) -> None: ...
    def request_checkpoint(self) -> None: ...
    def restart(self, exit_code: int) -> None: ...


class Action(Settings):
    """Something that a policy can do. Its fields are its settings in YAML.

    `name: value` sets the first field. `plan` is pure and runs in replays too. `apply` runs only
    in a live run that is not a dry run, after the decision is in the journal.
    """

    name: ClassVar[str]
    intervenes: ClassVar[bool] = True  # false where it only reports or records
    needs: ClassVar[str | None] = None  # clip_norm, scaler, dropout or weight_decay
    while_stuck: ClassVar[bool] = False  # safe from another thread, so it can answer a hang

    def plan(self, context: ActionContext) -> str:
        """Changes the overrides or the context, and says in a few words what is done."""
        return self.name.replace("_", " ")

    def apply(self, run: Run, decision: Decision) -> None:
        """Changes the run itself."""
