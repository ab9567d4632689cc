"""Groups decisions that repeat one another, so that a finished view shows only the first few."""

from collections import Counter
from collections.abc import Hashable, Iterable

from autopilot.core.records import Decision
from autopilot.journal.timeline import Episode, Event, Timeline, kind


def group_repeats(events: Iterable[Event], shown: int) -> list[list[Event]]:
    """The first `shown` events of each kind stand alone; the rest of that kind form one group."""
    groups: list[list[Event]] = []
    seen: Counter[Hashable] = Counter()
    rest: dict[Hashable, list[Event]] = {}
    for event in events:
        record = event.record
        key = kind(record), event.superseded
        seen[key] += 1
        if not isinstance(record, Decision) or seen[key] <= shown_in_full(record, shown):
            groups.append([event])
        elif key in rest:
            rest[key].append(event)
        else:
            rest[key] = [event]
            groups.append(rest[key])
    return groups


def group_episodes(timeline: Timeline, shown: int) -> list[list[Episode]]:
    """As `group_repeats`, for the episodes, whose kind is that of their last decision."""
    episodes = {episode.last.order: episode for episode in timeline.episodes()}
    groups = group_repeats((episode.last for episode in episodes.values()), shown)
    return [[episodes[event.order] for event in group] for group in groups]


def shown_in_full(decision: Decision, usual: int) -> int:
    """How many decisions of this kind a view shows in full. Those that discard work get more."""
    return usual if decision.restored_step is None else 4 * usual
