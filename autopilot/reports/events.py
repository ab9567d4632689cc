"""What happened in a run besides its steps, in bounded memory."""

from collections import Counter, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import count

from autopilot.core.records import Decision, End, Note, Outcome, Start, Verdict

_KEPT = 100  # of each kind, this many of the first and as many of the latest

Told = Decision | Note | Start | End


@dataclass(slots=True)
class Event:
    record: Told
    order: int
    outcome: Outcome | None = None
    superseded: bool = False  # a resume went back to before it

    @property
    def verdict(self) -> Verdict | None:
        if self.outcome:
            return self.outcome.verdict
        return self.record.outcome if isinstance(self.record, Decision) else None


@dataclass(slots=True)
class Tally:
    """All the decisions of one kind: the same detector and the same actions."""

    detector: str
    actions: list[str]
    intervention: bool
    dry_run: bool
    count: int
    first_step: int
    last_step: int
    outcomes: dict[str, int]  # by verdict; decisions not judged yet are absent


def kind(record: Told) -> Hashable:
    """Equal for records that repeat one another."""
    if isinstance(record, Decision):
        return record.detector, tuple(record.actions), record.dry_run, record.gave_up
    return record.topic if isinstance(record, Note) else type(record).__name__


class _Shelf:
    """The events of one kind. Those that fall out of the middle are only counted."""

    def __init__(self) -> None:
        self.first: list[Event] = []
        self.latest: deque[Event] = deque()
        self.omitted: Counter[Verdict | None] = Counter()

    def add(self, event: Event) -> None:
        (self.first if len(self.first) < _KEPT else self.latest).append(event)
        if len(self.latest) > _KEPT and not (dropped := self.latest.popleft()).superseded:
            self.omitted[dropped.verdict] += 1

    def kept(self) -> list[Event]:
        return [*self.first, *self.latest]


class Events:
    def __init__(self) -> None:
        self._shelves: dict[Hashable, _Shelf] = {}
        self._order = count()

    def add(self, record: Told) -> None:
        if (key := kind(record)) not in self._shelves:
            self._shelves[key] = _Shelf()
        self._shelves[key].add(Event(record, next(self._order)))

    def judge(self, outcome: Outcome) -> None:
        if event := self.find(outcome.decision):
            event.outcome = outcome

    def find(self, decision: int) -> Event | None:
        for shelf in list(self._shelves.values()):
            for event in reversed(shelf.kept()):
                if isinstance(event.record, Decision) and not event.superseded:
                    if event.record.id == decision:
                        return event
                    if event.record.id < decision:
                        break
        return None

    def supersede_after(self, step: int) -> None:
        for event in self.in_order():
            if event.record.step > step:
                event.superseded = True
            elif event.outcome and event.outcome.step > step:
                event.outcome = None

    def in_order(self) -> list[Event]:
        kept = (event for shelf in list(self._shelves.values()) for event in shelf.kept())
        return sorted(kept, key=lambda event: event.order)

    def tally(self, group: list[Event]) -> Tally:
        """Of a group from `collapse`. One of several also stands for those that were not kept."""
        whole = len(group) > 1 and not group[0].superseded
        return _tally(group, self._shelves[kind(group[0].record)].omitted if whole else Counter())

    def tallies(self) -> list[Tally]:
        found = []
        for shelf in list(self._shelves.values()):
            standing = [event for event in shelf.kept() if not event.superseded]
            if standing and isinstance(standing[0].record, Decision):
                found.append(_tally(standing, shelf.omitted))
        return found


def _tally(events: list[Event], omitted: Counter[Verdict | None]) -> Tally:
    first, last = events[0].record, events[-1].record
    assert isinstance(first, Decision)
    verdicts = Counter(event.verdict for event in events) + omitted
    return Tally(
        first.detector,
        list(first.actions),
        first.intervention,
        first.dry_run,
        verdicts.total(),
        first.step,
        last.step,
        {verdict: times for verdict, times in verdicts.items() if verdict},
    )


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
