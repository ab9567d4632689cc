"""What happened in a run besides its steps, in bounded memory.

An episode is one fault and what was done about it: an intervention, with those just before it
that the fault outlasted at once, such as two skipped updates and then a rollback.
"""

from collections import Counter, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from itertools import count

from autopilot.core.records import Decision, End, Note, Outcome, Start, Verdict
from autopilot.reports.tally import Tally, add_up, cure

_KEPT = 100  # of each kind, this many of the first and as many of the latest

Told = Decision | Note | Start | End


@dataclass(slots=True)
class Event:
    record: Told
    order: int
    outcome: Outcome | None = None
    superseded: bool = False  # a resume went back to before it
    opener: "Event | None" = None  # the first of its episode, where that is another
    after: dict[str, int] = field(default_factory=dict)  # the cures that its episode tried before
    continued_by: int | None = None  # the id of the next decision in its episode

    @property
    def verdict(self) -> Verdict | None:
        return self.outcome.verdict if self.outcome else None

    @property
    def decision(self) -> Decision:
        assert isinstance(self.record, Decision)
        return self.record

    def tally(self) -> Tally:
        d = self.decision
        outcomes: dict[str, int] = {self.verdict: 1} if self.verdict else {}
        return Tally(
            d.detector, list(d.actions), d.intervention, d.dry_run, 1, d.step, d.step, outcomes
        )

    def episode(self) -> Tally | None:
        """The episode that it ends, if it ends one."""
        if self.continued_by is not None:
            return None
        began = (self.opener or self).record.step
        return replace(self.tally(), first_step=began, after=self.after)


def kind(record: Told) -> Hashable:
    """Equal for records that repeat one another."""
    if isinstance(record, Decision):
        return record.detector, tuple(record.actions), record.dry_run, record.gave_up
    return record.topic if isinstance(record, Note) else type(record).__name__


def is_news(decision: Decision, outcome: Outcome) -> bool:
    """False for an outcome that only repeats its own decision or the next one."""
    return "stop" not in decision.actions and not outcome.persisted(decision)


class _Shelf:
    """The events of one kind. Decisions that fall out of the middle are only counted."""

    def __init__(self) -> None:
        self.first: list[Event] = []
        self.latest: deque[Event] = deque()
        self.omitted: Tally | None = None
        self.omitted_episodes: Tally | None = None

    def add(self, event: Event) -> None:
        (self.first if len(self.first) < _KEPT else self.latest).append(event)
        if len(self.latest) <= _KEPT:
            return
        dropped = self.latest.popleft()
        if isinstance(dropped.record, Decision) and not dropped.superseded:
            self.omitted = add_up([self.omitted, dropped.tally()])
            self.omitted_episodes = add_up([self.omitted_episodes, dropped.episode()])

    def kept(self) -> list[Event]:
        return [*self.first, *self.latest]

    def standing(self) -> list[Event]:
        return [e for e in self.kept() if isinstance(e.record, Decision) and not e.superseded]


class Events:
    def __init__(self) -> None:
        self._shelves: dict[Hashable, _Shelf] = {}
        self._order = count()
        self._outlasted: Event | None = None  # the next decision goes on with its episode

    def add(self, record: Told) -> None:
        event = Event(record, next(self._order))
        before = self._outlasted
        if not isinstance(record, Note):  # other threads write those at any moment
            self._outlasted = None
        if before and isinstance(record, Decision):
            before.continued_by = record.id
            event.opener = before.opener or before
            tried = cure(before.decision.actions)
            event.after = before.after | {tried: before.after.get(tried, 0) + 1}
        if (key := kind(record)) not in self._shelves:
            self._shelves[key] = _Shelf()
        self._shelves[key].add(event)

    def judge(self, outcome: Outcome) -> None:
        if (event := self.find(outcome.decision)) is None:
            return
        if not outcome.is_moot(event.decision):
            event.outcome = outcome
        if outcome.persisted(event.decision):
            self._outlasted = event

    def find(self, decision: int) -> Event | None:
        for shelf in list(self._shelves.values()):
            for event in reversed(shelf.kept()):
                if isinstance(event.record, Decision) and not event.superseded:
                    if event.record.id == decision:
                        return event
                    if event.record.id < decision:
                        break
        return None

    def resume(self, step: int, decisions: int) -> None:
        """Supersedes what followed a checkpoint, taken after so many steps and decisions."""
        for event in self.in_order():
            if not isinstance(event.record, Decision) or event.superseded:
                continue
            if event.record.id > decisions:
                event.superseded = True
            elif (event.continued_by or 0) > decisions:
                event.continued_by = event.outcome = None
            elif event.outcome and event.outcome.step > step and not event.continued_by:
                event.outcome = None

    def in_order(self) -> list[Event]:
        kept = (event for shelf in list(self._shelves.values()) for event in shelf.kept())
        return sorted(kept, key=lambda event: event.order)

    def tally(self, group: list[Event], episodes: bool = False) -> Tally:
        """Of a group from `collapse`. One of several also stands for those that were not kept."""
        parts = [event.episode() if episodes else event.tally() for event in group]
        if len(group) > 1 and not group[0].superseded:
            shelf = self._shelves[kind(group[0].record)]
            parts.append(shelf.omitted_episodes if episodes else shelf.omitted)
        total = add_up(parts)
        assert total is not None
        return total

    def tallies(self) -> list[Tally]:
        """The decisions of each kind."""
        shelves = list(self._shelves.values())
        totals = (add_up([*map(Event.tally, s.standing()), s.omitted]) for s in shelves)
        return [total for total in totals if total]

    def episodes(self) -> list[Tally]:
        """The episodes, by the kind of decision that ended them."""
        shelves = list(self._shelves.values())
        totals = (add_up([*map(Event.episode, s.standing()), s.omitted_episodes]) for s in shelves)
        return sorted(filter(None, totals), key=lambda total: total.first_step)


def collapse(events: Iterable[Event], shown: int) -> list[list[Event]]:
    """The first `shown` events of each kind stand alone; the rest of that kind form one group."""
    groups: list[list[Event]] = []
    seen: Counter[Hashable] = Counter()
    rest: dict[Hashable, list[Event]] = {}
    for event in events:
        record = event.record
        key = kind(record), event.superseded
        seen[key] += 1
        if not isinstance(record, Decision) or seen[key] <= allowance(record, shown):
            groups.append([event])
        elif key in rest:
            rest[key].append(event)
        else:
            rest[key] = [event]
            groups.append(rest[key])
    return groups


def allowance(decision: Decision, shown: int) -> int:
    """How many of a kind are told in full. Those that discard work deserve more room."""
    return shown if decision.restored_step is None else 4 * shown
