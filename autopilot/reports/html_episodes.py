"""The episodes as the HTML report shows them: a card for each, and marks on the charts."""

from typing import Any

from autopilot.core.records import Decision
from autopilot.journal.decision_counts import DecisionCount
from autopilot.journal.timeline import Event, Timeline
from autopilot.reports import wording
from autopilot.reports.repeats import group_repeats

_FULL_REPEATS = 5
_MAX_EARLIER = 5
_MAX_FACTS = 60
_TONES = {"recovered": "good", "worse": "bad", "gave_up": "bad"}


def cards_and_marks(timeline: Timeline) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The template's data for the cards, and the script's data for the marks."""
    episodes = timeline.episodes()
    earlier = {episode.last.order: episode.earlier for episode in episodes}
    cards, marks = [], []
    for number, group in enumerate(group_repeats([e.last for e in episodes], _FULL_REPEATS), 1):
        total = timeline.count_group(group, episodes=True)
        cards.append(_card(group[0], earlier[group[0].order], total))
        marks += [
            _mark(event.decision, number if event is last else None)
            for last in group
            if not last.superseded
            for event in (*earlier[last.order], last)
        ]
    return cards, marks


def _mark(decision: Decision, card: int | None) -> dict[str, Any]:
    """A line on the charts. With a card's number, it also gets a button that leads there."""
    label = wording.clean(decision.detector)
    return {"step": decision.step, "card": card, "label": label, "acted": decision.acted}


def _card(event: Event, earlier: list[Event], total: DecisionCount) -> dict[str, Any]:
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
    listed = [_decision_fields(one.decision) for one in earlier[:_MAX_EARLIER]]
    return (card | _decision_fields(decision)) | {
        "verdict": wording.words(verdict),
        "tone": _TONES.get(verdict, "warn"),
        "outcome": wording.outcome(event),
        "details": list(wording.pairs(details))[:_MAX_FACTS],
        "advice": wording.advice(decision),
        "earlier": listed,
        "unlisted": sum(event.after.values()) - len(listed),
    }


def _decision_fields(decision: Decision) -> dict[str, Any]:
    return {
        "step": f"{decision.step:,}",
        "message": wording.clean(decision.message),
        "action": wording.done(decision),
        "cause": wording.cause(decision),
        "evidence": wording.evidence(decision)[:_MAX_FACTS],
    }
