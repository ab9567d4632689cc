"""Counts of the decisions that share a detector and actions, as `pilot.summary()` lists them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace


@dataclass(slots=True)
class DecisionCount:
    """How often a detector led to the same actions, over which steps, and with what outcomes.

    It counts either single decisions or whole episodes. An episode is counted under the decision
    that ended it.
    """

    detector: str
    actions: list[str]
    intervention: bool
    dry_run: bool
    count: int
    first_step: int
    last_step: int
    outcomes: dict[str, int]  # by verdict; decisions without an outcome are absent
    after: dict[str, int] = field(default_factory=dict)  # the actions that episodes tried first
    informational: bool = False  # these decisions report no fault; see `is_informational`


def add_up(counts: Iterable[DecisionCount | None]) -> DecisionCount | None:
    """Merges counts of one kind. Returns None where there is nothing to merge."""
    parts = [counted for counted in counts if counted]
    if not parts:
        return None
    outcomes, after = Counter[str](), Counter[str]()
    for part in parts:
        outcomes.update(part.outcomes)
        after.update(part.after)
    return replace(
        parts[0],
        count=sum(part.count for part in parts),
        first_step=min(part.first_step for part in parts),
        last_step=max(part.last_step for part in parts),
        outcomes=dict(outcomes),
        after=dict(after),
    )


def join_actions(actions: list[str]) -> str:
    return " + ".join(actions) or "no action"
