"""What an action is, and what it may touch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from autopilot.core.detectors.base import RunStats
from autopilot.core.overrides import Overrides
from autopilot.core.records import Decision, Observation
from autopilot.core.registry import ACTIONS
from autopilot.core.settings import Settings


@dataclass(slots=True)
class ActionContext:
    """A decision in the making."""

    decision: Decision
    seen: Observation
    overrides: Overrides
    context: RunStats
    best: tuple[int, float] | None  # the step and value of the best validation
    rewind: Callable[[], int | None]  # picks a snapshot and takes the detectors back to it
    withhold: bool = False  # the update in hand is not applied
    stop: bool = False


class Run(Protocol):
    """The live run, as an action sees it."""

    @property
    def model(self) -> Any: ...
    @property
    def optimizer(self) -> Any: ...
    @property
    def scheduler(self) -> Any: ...
    def restore(self, step: int, rewind_schedule: bool) -> None: ...
    def restore_best(self) -> None: ...
    def set_loss_scale(self, scale: float | None) -> None: ...
    def request_checkpoint(self) -> None: ...
    def restart(self, exit_code: int) -> None: ...


class Action(Settings):
    """A remedy. Its fields are its settings in YAML; `name: value` sets the first.

    `plan` is pure and runs in replays too. `apply` runs only in a live run that is not a dry run,
    after the decision is in the journal.
    """

    name: ClassVar[str]
    intervenes: ClassVar[bool] = True  # false where it only tells or records
    needs: ClassVar[str | None] = None  # clip_norm, scaler, dropout or weight_decay
    while_stuck: ClassVar[bool] = False  # safe from another thread, so it can answer a hang

    def plan(self, turn: ActionContext) -> str:
        """Turns the controls, and says in a few words what is done."""
        return self.name.replace("_", " ")

    def apply(self, run: Run, decision: Decision) -> None:
        """Changes the run itself."""

    @staticmethod
    def _table() -> dict[str, Any]:
        return ACTIONS
