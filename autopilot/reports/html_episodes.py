"""The episodes as the HTML report shows them: a card for each, and marks on the charts."""

from typing import Any

from autopilot.core.records import Decision
from autopilot.journal.timeline import DecisionCount, Event, Timeline
from autopilot.reports import wording
from autopilot.reports.repeats import group_episodes

_FULL_REPEATS = 5
_MAX_EARLIER = 5  # of an episode's earlier decisions, the latest so many are listed
_MAX_MEMBERS = 20  # the most episodes listed on a card that stands for several
_MAX_FACTS = 60
_TONES = {"recovered": "good", "worse": "bad", "gave_up": "bad"}


def cards_and_marks(timeline: Timeline) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The template's data for the cards, and the script's data for the marks."""
    cards, marks = [], []
    for number, episodes in enumerate(group_episodes(timeline, _FULL_REPEATS), 1):
        group = [episode.last for episode in episodes]
        total = timeline.count_group(group, episodes=True)
        body = _several(group, total) if total.count > 1 else _single(group[0], episodes[0].earlier)
        cards.append(_heading(group[0], total) | body)
        marks += [
            _mark(event.decision, number if event is episode.last else None)
            for episode in episodes
            if not episode.last.superseded
            for event in (*episode.earlier, episode.last)
        ]
    return cards, marks


def _mark(decision: Decision, card: int | None) -> dict[str, Any]:
    """A line on the charts. With a card's number, it also gets a button that leads there."""
    label = wording.clean(decision.detector)
    return {"step": decision.step, "card": card, "label": label, "acted": decision.acted}


def _heading(event: Event, total: DecisionCount) -> dict[str, Any]:
    decision = event.decision
    restored = decision.restored_step
    return {
        "detector": wording.words(decision.detector),
        "where": wording.span(total.first_step, total.last_step),
        "first": total.first_step if restored is None else min(restored, total.first_step),
        "last": total.last_step,
        "acted": decision.acted,
        "dry_run": decision.dry_run,
        "superseded": event.superseded,
    }


def _single(event: Event, earlier: list[Event]) -> dict[str, Any]:
    diagnosis = wording.diagnosis(event.decision)
    details = {key: value for key, value in diagnosis.items() if key not in ("summary", "advice")}
    # Their outcome is always that the fault persisted.
    listed = [_decision(one) | {"verdict": "", "outcome": ""} for one in earlier[-_MAX_EARLIER:]]
    return _decision(event) | {
        "details": list(wording.pairs(details))[:_MAX_FACTS],
        "advice": wording.advice(event.decision),
        "earlier": listed,
        "unlisted": sum(event.after.values()) - len(listed),
    }


def _several(group: list[Event], total: DecisionCount) -> dict[str, Any]:
    members = [_decision(event) for event in group[-_MAX_MEMBERS:]]
    return {
        "message": f"{total.count:,} more like the ones before.",
        "outcome": wording.verdicts(total),
        "members": members,
        "unlisted": total.count - len(members),
    }


def _decision(event: Event) -> dict[str, Any]:
    decision = event.decision
    verdict = "gave_up" if decision.gave_up else event.verdict or ""
    return {
        "step": f"{decision.step:,}",
        "message": wording.clean(decision.message),
        "action": wording.done(decision),
        "cause": wording.cause(decision),
        "evidence": wording.evidence(decision)[:_MAX_FACTS],
        "verdict": wording.words(verdict),
        "tone": _TONES.get(verdict, "warn"),
        "outcome": wording.outcome(event),
    }
