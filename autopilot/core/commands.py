"""What the engine hands back."""

from dataclasses import dataclass

from autopilot.core.actions.base import Action
from autopilot.core.records import Decision, Outcome


@dataclass(slots=True)
class Ruling:
    """A decision or an outcome, with what a live run has to do about it."""

    record: Decision | Outcome
    actions: tuple[Action, ...] = ()
    withhold: bool = False  # do not apply the update in hand
    trial: bool = False  # keep the present state first; an `Outcome.restored_step` asks for it
