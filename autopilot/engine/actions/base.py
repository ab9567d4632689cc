"""The base class of actions, and what an action is given to work with."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from autopilot.config.settings import Settings
from autopilot.engine.baseline import RunStats
from autopilot.engine.overrides import Overrides
from autopilot.engine.registry import ACTIONS
from autopilot.records import Decision, Observation

if TYPE_CHECKING:
    from autopilot.engine.decisions import SnapshotRestorer


@dataclass(slots=True)
class ActionContext:
    """A decision in the making, as the `plan` of each of its actions sees and changes it."""

    decision: Decision
    seen: Observation
    overrides: Overrides
    stats: RunStats
    restorer: "SnapshotRestorer"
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
    needs: ClassVar[str | None] = None  # clip_norm, scaler, dropout, or a parameter-group key
    while_stuck: ClassVar[bool] = False  # safe from another thread, so it can answer a hang
    _registry: ClassVar[dict[str, Any]] = ACTIONS

    def plan(self, context: ActionContext) -> str:
        """Changes the overrides or the context, and says in a few words what is done."""
        return self.name.replace("_", " ")

    def apply(self, run: Run, decision: Decision) -> None:
        """Changes the run itself."""
