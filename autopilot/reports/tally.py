"""Decisions of one kind, counted."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace


@dataclass(slots=True)
class Tally:
    """Decisions with the same detector and the same actions, or the episodes that they ended."""

    detector: str
    actions: list[str]
    intervention: bool
    dry_run: bool
    count: int
    first_step: int
    last_step: int
    outcomes: dict[str, int]  # by verdict; decisions not judged are absent
    after: dict[str, int] = field(default_factory=dict)  # in episodes: what was tried first


def add_up(tallies: Iterable[Tally | None]) -> Tally | None:
    parts = [tally for tally in tallies if tally]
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


def cure(actions: list[str]) -> str:
    return " + ".join(actions) or "no action"
