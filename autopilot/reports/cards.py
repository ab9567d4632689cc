"""The report's cards, one for each episode, and the marks on its charts that lead to them."""

from collections import defaultdict
from typing import Any

from autopilot.core.records import Decision
from autopilot.reports import wording
from autopilot.reports.events import Event, Events, collapse
from autopilot.reports.tally import Tally

_FULL_REPEATS = 5
_MAX_EARLIER = 5
_MAX_FACTS = 60
_TONES = {"recovered": "good", "worse": "bad", "gave_up": "bad"}


def lay_out(events: Events) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The cards and the marks."""
    earlier: defaultdict[tuple[int, bool], list[Event]] = defaultdict(list)
    endings = []
    for event in events.in_order():
        if event.continued_by is not None:
            earlier[_episode(event)].append(event)
        elif isinstance(event.record, Decision):
            endings.append(event)
    cards, marks = [], []
    for number, group in enumerate(collapse(endings, _FULL_REPEATS), 1):
        total = events.tally(group, episodes=True)
        cards.append(_card(group[0], earlier[_episode(group[0])], total))
        marks += [
            _mark(event.decision, number if event is ending else None)
            for ending in group
            if not ending.superseded
            for event in (*earlier[_episode(ending)], ending)
        ]
    return cards, marks


def _episode(event: Event) -> tuple[int, bool]:
    """A resume can cut an episode in two."""
    return (event.opener or event).order, event.superseded


def _mark(decision: Decision, card: int | None) -> dict[str, Any]:
    """One with a card gets a pin."""
    label = wording.clean(decision.detector)
    return {"step": decision.step, "card": card, "label": label, "acted": decision.acted}


def _card(event: Event, earlier: list[Event], total: Tally) -> dict[str, Any]:
    decision = event.decision
    restored = decision.restored_step
    card: dict[str, Any] = {
        "detector": wording.clean(decision.detector),
        "where": wording.span(total.first_step, total.last_step),
        "first": total.first_step if restored is None else min(restored, total.first_step),
        "last": total.last_step,
        "acted": decision.acted,
        "dry_run": decision.dry_run,
        "superseded": event.superseded,
    }
    if total.count > 1:
        return card | {
            "message": f"{total.count:,} more like the ones before.",
            "action": wording.clean(", ".join(decision.actions)),
            "outcome": wording.verdicts(total),
        }
    details = {
        k: v for k, v in wording.diagnosis(decision).items() if k not in ("summary", "advice")
    }
    verdict = "gave_up" if decision.gave_up else event.verdict or ""
    listed = [_told(one.decision) for one in earlier[:_MAX_EARLIER]]
    return (card | _told(decision)) | {
        "verdict": wording.verdict(verdict),
        "tone": _TONES.get(verdict, "warn"),
        "outcome": wording.outcome(event),
        "details": list(wording.pairs(details))[:_MAX_FACTS],
        "advice": wording.advice(decision),
        "earlier": listed,
        "unlisted": sum(event.after.values()) - len(listed),
    }


def _told(decision: Decision) -> dict[str, Any]:
    return {
        "step": f"{decision.step:,}",
        "message": wording.clean(decision.message),
        "action": wording.done(decision),
        "cause": wording.cause(decision),
        "evidence": wording.evidence(decision)[:_MAX_FACTS],
    }
