"""The timeline of a run: its episodes, and what restores and resumes have taken back.

An episode is one fault and everything that was done about it. It is an intervention together with
those just before it that the fault outlasted at once, such as two skipped updates and a rollback.
A resume goes back to a checkpoint, so the decisions taken after that checkpoint no longer count.
Every view takes both from here.
"""

import math
from collections import Counter, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Literal, NamedTuple

from autopilot.engine.registry import DETECTORS
from autopilot.records import Decision, End, Note, Outcome, Start, Verdict

_KEPT = 100  # of each kind of event, this many of the first and as many of the latest

EventRecord = Decision | Note | Start | End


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

    @property
    def acted(self) -> bool:
        return self.intervention and not self.dry_run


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


@dataclass(slots=True)
class Event:
    """A record on the timeline, with what later records said about it."""

    record: EventRecord
    order: int
    outcome: Outcome | None = None
    superseded: bool = False  # a resume went back to before it
    retaken: bool = False  # it is superseded, and the resumed run took the same decision again
    opener: "Event | None" = None  # the first event of its episode, where that is another
    after: dict[str, int] = field(default_factory=dict)  # the actions that its episode tried before
    continued_by: int | None = None  # the id of the next decision in its episode

    @property
    def verdict(self) -> Verdict | None:
        return self.outcome.verdict if self.outcome else None

    @property
    def decision(self) -> Decision:
        assert isinstance(self.record, Decision)
        return self.record

    def as_count(self) -> DecisionCount:
        decision = self.decision
        return DecisionCount(
            decision.detector,
            list(decision.actions),
            decision.intervention,
            decision.dry_run,
            count=1,
            first_step=decision.step,
            last_step=decision.step,
            outcomes={self.verdict: 1} if self.verdict else {},
            informational=is_informational(decision),
        )

    def as_episode_count(self) -> DecisionCount | None:
        """The count of the episode that this event ends, or None if the episode goes on."""
        if self.continued_by is not None:
            return None
        began = (self.opener or self).record.step
        return replace(self.as_count(), first_step=began, after=self.after)


@dataclass(frozen=True, slots=True)
class Episode:
    """One fault and the decisions about it. The last decision's outcome is the episode's."""

    last: Event
    earlier: list[Event]  # those that are still kept, in order; `last.after` counts them all


def kind(record: EventRecord) -> Hashable:
    """A key that is equal for records that repeat one another."""
    if isinstance(record, Decision):
        flags = record.dry_run, record.gave_up, is_informational(record)
        return record.detector, tuple(record.actions), *flags
    if isinstance(record, Note):
        return record.topic, record.unprotected, bool(record.weights_file or record.crash)
    return type(record).__name__


def is_informational(decision: Decision) -> bool:
    """Whether a decision neither changed the run nor reports a fault.

    That is a rise that a test put down to the data, or a checkpoint that an operator asked for.
    """
    harmless = decision.evidence.get("cause") == "data" or decision.detector == "operator"
    return harmless and not decision.intervention


def names_a_mistake(decision: Decision) -> bool:
    """Whether a decision is about a mistake in the script, and not about the course of training."""
    return getattr(DETECTORS.get(decision.detector), "names_a_mistake", False)


def end_status(decision: Decision) -> Literal["gave_up", "stopped"] | None:
    """The status with which a decision ends the run, or in a dry run would have."""
    if decision.gave_up:
        return "gave_up"
    return "stopped" if "stop" in decision.actions else None


class _EventsOfOneKind:
    """Keeps the first and the latest events of a kind, and only counts the decisions between."""

    def __init__(self) -> None:
        self.first: list[Event] = []
        self.latest: deque[Event] = deque()
        self.omitted: DecisionCount | None = None
        self.omitted_episodes: DecisionCount | None = None

    def add(self, event: Event) -> None:
        (self.first if len(self.first) < _KEPT else self.latest).append(event)
        if len(self.latest) <= _KEPT:
            return
        dropped = self.latest.popleft()
        if isinstance(dropped.record, Decision) and not dropped.superseded:
            self.omitted = add_up([self.omitted, dropped.as_count()])
            self.omitted_episodes = add_up([self.omitted_episodes, dropped.as_episode_count()])

    def kept(self) -> list[Event]:
        return [*self.first, *self.latest]

    def valid_decisions(self) -> list[Event]:
        return [e for e in self.kept() if isinstance(e.record, Decision) and not e.superseded]

    def total(self, episodes: bool) -> DecisionCount | None:
        counted = Event.as_episode_count if episodes else Event.as_count
        omitted = self.omitted_episodes if episodes else self.omitted
        return add_up([*map(counted, self.valid_decisions()), omitted])


class Timeline:
    """All that happened in a run apart from its observations, in bounded memory."""

    def __init__(self) -> None:
        self._by_kind: dict[Hashable, _EventsOfOneKind] = {}
        self._order = count()
        self._persisting: Event | None = None  # the next decision continues this one's episode
        self._superseded: dict[Hashable, Event] = {}  # by `_identity`, until they are retaken

    def add(self, record: EventRecord | Outcome) -> bool:
        """Adds a record. Returns False for a decision that a resumed run has only taken again."""
        if isinstance(record, Outcome):
            self._add_outcome(record)
            return True
        if isinstance(record, Start):
            self._resume(record.step, record.decisions)
        event = Event(record, next(self._order))
        if (key := kind(record)) not in self._by_kind:
            self._by_kind[key] = _EventsOfOneKind()
        self._by_kind[key].add(event)
        if isinstance(record, Note):  # other threads write notes at any moment, also mid-episode
            return True
        previous, self._persisting = self._persisting, None
        if not isinstance(record, Decision):
            return True
        if previous:
            previous.continued_by = record.id
            event.opener = previous.opener or previous
            tried = " + ".join(previous.decision.actions) or "no action"
            event.after = previous.after | {tried: previous.after.get(tried, 0) + 1}
        if original := self._superseded.pop(_identity(record), None):
            original.retaken = True
        return original is None

    def find(self, decision_id: int) -> Event | None:
        """The event of a decision, unless it is superseded or no longer kept."""
        for events in list(self._by_kind.values()):
            for event in reversed(events.kept()):
                if isinstance(event.record, Decision) and not event.superseded:
                    if event.record.id == decision_id:
                        return event
                    if event.record.id < decision_id:
                        break
        return None

    def in_order(self) -> list[Event]:
        kept = (event for events in list(self._by_kind.values()) for event in events.kept())
        return sorted(kept, key=lambda event: event.order)

    def decisions(self) -> list[Event]:
        """The events of the kept decisions in order, superseded ones included."""
        return [event for event in self.in_order() if isinstance(event.record, Decision)]

    def notes(self) -> list[Note]:
        """The kept notes in order, also those about steps that a resume has repeated."""
        return [event.record for event in self.in_order() if isinstance(event.record, Note)]

    def episodes(self) -> list[Episode]:
        """The kept episodes, superseded ones included. An alert is an episode of one decision."""
        earlier: dict[tuple[int, bool], list[Event]] = {}
        episodes = []
        for event in self.decisions():
            key = (event.opener or event).order, event.superseded  # a resume can split one
            if event.continued_by is None:
                episodes.append(Episode(event, earlier.pop(key, [])))
            else:
                earlier.setdefault(key, []).append(event)
        return episodes

    def count_group(self, group: list[Event], episodes: bool = False) -> DecisionCount:
        """Counts events of one kind. A group of several includes those that were not kept."""
        parts = [event.as_episode_count() if episodes else event.as_count() for event in group]
        if len(group) > 1 and not group[0].superseded:
            events = self._by_kind[kind(group[0].record)]
            parts.append(events.omitted_episodes if episodes else events.omitted)
        total = add_up(parts)
        assert total is not None
        return total

    def counts(self, episodes: bool = False) -> list[DecisionCount]:
        """The number of decisions or episodes of each kind, without the superseded ones."""
        totals = (events.total(episodes) for events in list(self._by_kind.values()))
        return sorted(filter(None, totals), key=lambda total: total.first_step)

    def _add_outcome(self, outcome: Outcome) -> None:
        if (event := self.find(outcome.decision)) is None:
            return
        if not outcome.is_moot(event.decision):
            event.outcome = outcome
        if outcome.persisted(event.decision):
            self._persisting = event

    def _resume(self, step: int, decisions: int) -> None:
        """Supersedes what followed a checkpoint, taken after so many steps and decisions.

        The step alone would not do: a validation is judged before or after its step's checkpoint.
        """
        for event in self.decisions():
            if event.superseded:
                continue
            if event.decision.id > decisions:
                event.superseded = True
                self._superseded[_identity(event.decision)] = event
            elif (event.continued_by or 0) > decisions:
                event.continued_by = event.outcome = None
            elif event.outcome and event.outcome.step > step and not event.continued_by:
                event.outcome = None


def _identity(decision: Decision) -> Hashable:
    """A key that is equal where a resumed run takes the same decision again."""
    return decision.id, decision.step, decision.detector


class _Restore(NamedTuple):
    """At `step`, the weights of step `restored` were loaded."""

    step: int
    restored: int
    decision: int
    undoes: bool  # it takes that decision back, instead of carrying it out


class DiscardedSteps:
    """Collects a run's restores, and gives the ranges of steps that they threw away."""

    def __init__(self) -> None:
        self._restores: deque[_Restore] = deque(maxlen=10_000)

    def add(self, record: Decision | Outcome) -> None:
        if record.restored_step is None:
            return
        step, restored = record.step, record.restored_step
        if isinstance(record, Outcome):
            self._restores.append(_Restore(step, restored, record.decision, undoes=True))
        elif not record.dry_run:
            self._restores.append(_Restore(step, restored, record.id, undoes=False))

    def cancel(self, decision_id: int | None) -> None:
        """Forgets the latest restore if it was that decision's, since it could not be loaded."""
        if self._restores and self._restores[-1].decision == decision_id:
            self._restores.pop()

    def resume(self, step: int, decisions: int) -> None:
        """Forgets what followed a checkpoint, taken after so many steps and decisions."""
        while self._restores:
            last = self._restores[-1]
            if last.decision <= decisions and not (last.undoes and last.step > step):
                return
            self._restores.pop()

    def ranges(self) -> list[tuple[int, int]]:
        """Pairs (restored step, last discarded step), in order and without overlap."""
        ranges: list[tuple[int, int]] = []
        undone = set()
        for step, restored, decision, undoes in reversed(self._restores):
            # A restore counts only if it came before the state that the next one went back to.
            went_back_to = ranges[-1][0] if ranges else math.inf
            if step > went_back_to or decision in undone:
                continue
            if undoes:
                undone.add(decision)
            if step == went_back_to:
                ranges[-1] = (restored, ranges[-1][1])
            elif restored < step:
                ranges.append((restored, step))
        return ranges[::-1]
