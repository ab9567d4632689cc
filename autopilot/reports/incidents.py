"""Tells what happened in a run in plain words: one incident for each kind of episode."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal, get_args

from autopilot.core.records import Decision
from autopilot.journal.timeline import Episode, Event, Timeline, end_status, is_informational, kind
from autopilot.reports import wording

# The most serious comes first.
State = Literal["gave_up", "unresolved", "alert", "stopped", "repaired", "steered", "noted"]

_MAX_PART = 400  # characters of a message or a cause
# A diagnosis lists this among its advice, but it is of no use for the next run.
_ABOUT_THIS_RUN = "Hooks are on"
_OUTCOMES = {
    "recovered": "The run recovered",
    "recurred": "The fault came back",
    "no_effect": "That did not help",
    "worse": "That made it worse",
}


@dataclass(frozen=True, slots=True)
class Incident:
    """The episodes that ended in the same kind of decision, described by the latest of them."""

    state: State
    detector: str  # in words, such as "loss spike"
    text: str  # complete sentences: when, what was seen, why, what was done, and how it went
    advice: list[str]


def incidents(timeline: Timeline) -> list[Incident]:
    """The run's incidents: the most serious first, and otherwise in the order that they began."""
    by_kind: dict[Hashable, list[Episode]] = {}
    last_intervention: dict[str, Event] = {}
    for episode in timeline.episodes():
        if not episode.last.superseded:
            by_kind.setdefault(kind(episode.last.record), []).append(episode)
            if episode.last.decision.acted:
                last_intervention[episode.last.decision.detector] = episode.last
    found = []
    for alike in by_kind.values():
        episode, decision = alike[-1], alike[-1].last.decision
        total = timeline.count_group([one.last for one in alike], episodes=True)
        where = wording.span(total.first_step, total.last_step).capitalize()
        times = f", {total.count:,} times. The last time" if total.count > 1 else ""
        detector = wording.words(decision.detector)
        state = _state(decision, last_intervention.get(decision.detector))
        diagnosed = _latest_diagnosed(episode)
        parts = [wording.cause(diagnosed), _what_was_done(episode), _how_it_went(episode.last)]
        seen = wording.shorten(decision.message, _MAX_PART)
        sentences = [f"{where}, {detector}{times}: {seen}", *filter(None, parts)]
        text = " ".join(wording.sentence(wording.shorten(s, 2 * _MAX_PART)) for s in sentences)
        advice = [] if state == "noted" else wording.advice(diagnosed)
        advice = [line for line in advice if not line.startswith(_ABOUT_THIS_RUN)]
        found.append(Incident(state, detector, text, advice))
    return sorted(found, key=lambda incident: get_args(State).index(incident.state))


def _state(decision: Decision, last_intervention: Event | None) -> State:
    """A fault counts as repaired if its detector's last intervention worked, whatever preceded."""
    if is_informational(decision):
        return "noted"
    if not decision.acted or last_intervention is None:
        return "alert"
    if status := end_status(decision):
        return status
    if decision.detector == "operator":
        return "steered"
    last = last_intervention.decision
    # One skipped update harms nothing, so it needs no outcome, which the run's end can cut off.
    lone_skip = last.actions == ["skip_step"] and not last_intervention.after
    worked = last_intervention.verdict == "recovered" or (
        lone_skip and not last_intervention.outcome
    )
    return "repaired" if worked else "unresolved"


def _latest_diagnosed(episode: Episode) -> Decision:
    """The episode's decision with the best diagnosis: the latest that found a source, or any."""
    decisions = [event.decision for event in (episode.last, *reversed(episode.earlier))]
    return max(
        decisions, key=lambda d: (bool(wording.diagnosis(d).get("source")), bool(wording.cause(d)))
    )


def _what_was_done(episode: Episode) -> str:
    decision, tried = episode.last.decision, dict(episode.last.after)
    if is_informational(decision) and decision.detector != "operator":
        return "nothing was changed"
    if not decision.changes:
        done = "applied " + (wording.words(" and ".join(decision.actions)) or "no action")
    else:
        done = wording.listed([wording.clean(change) for change in decision.changes])
    if decision.dry_run and decision.intervention:
        return f"without dry_run, autopilot would have {done}"
    skips = tried.pop("skip_step", 0)
    if skips and decision.actions == ["skip_step"]:
        done, skips = f"skipped {wording.plural(skips + 1, 'update')} in a row", 0
    before = [wording.plural(skips, "skipped update")] if skips else []
    before += [wording.plural(sum(tried.values()), "other attempt")] if tried else []
    return f"after {' and '.join(before)}, autopilot {done}" if before else f"autopilot {done}"


def _how_it_went(event: Event) -> str:
    if event.outcome is None or "stop" in event.decision.actions:
        return ""
    text = _OUTCOMES.get(event.outcome.verdict, wording.words(event.outcome.verdict))
    if event.outcome.verdict == "recurred":
        text += f" at step {event.outcome.step:,}"
    return text if event.outcome.restored_step is None else f"{text}, so it was undone"
