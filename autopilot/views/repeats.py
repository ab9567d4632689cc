"""Groups decisions that repeat one another, so that a view shows only the first few."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from time import monotonic

from autopilot.journal.timeline import Episode, Event, EventRecord, Timeline, kind
from autopilot.records import Decision, Outcome

_FULL = 3
_FULL_NOTES = 20  # notes of one topic can be about quite different things
_QUIET_SECONDS = 60.0
_REMEMBERED = 10_000  # of the decisions that were held back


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


@dataclass(slots=True)
class _Count:
    """How many records of one kind came, and how many were printed."""

    seen: int = 0
    told: int = 0
    told_at: float = -math.inf


class RateLimiter:
    """Decides which of a run's repeated decisions and warnings a live view prints."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, _Count] = defaultdict(_Count)
        self._untold: deque[int] = deque(maxlen=_REMEMBERED)  # their ids

    def due(self, record: EventRecord) -> bool:
        """True for the first few of a kind, the 10th, the 100th and so on, and once a minute."""
        count, now = self._counts[kind(record)], monotonic()
        count.seen += 1
        allowed = shown_in_full(record, _FULL) if isinstance(record, Decision) else _FULL_NOTES
        round_number = str(count.seen).rstrip("0") == "1"
        if count.seen <= allowed or round_number or now - count.told_at >= _QUIET_SECONDS:
            count.told, count.told_at = count.told + 1, now
            return True
        if isinstance(record, Decision):
            self._untold.append(record.id)
        return False

    def decision_to_judge(self, outcome: Outcome, timeline: Timeline) -> Decision | None:
        """An outcome's decision, if that was printed and the outcome is worth a line of its own.

        A relapse is told by the decision that comes with it, and a stop or a skipped update is
        complete in itself, unless the loss then says otherwise.
        """
        event = timeline.find(outcome.decision)
        if event is None or outcome.verdict == "recurred" or "stop" in event.decision.actions:
            return None
        needless = outcome.verdict == "recovered" and event.decision.actions == ["skip_step"]
        return None if needless or outcome.decision in self._untold else event.decision

    def so_far(self, decision: Decision) -> tuple[int, int]:
        """How many of its kind there have been, and how many of those were held back."""
        count = self._counts[kind(decision)]
        return count.seen, count.seen - count.told
