"""Tells what happened in a run in plain words: one incident for each kind of episode."""

from dataclasses import dataclass
from typing import Literal, get_args

from autopilot.journal.run_facts import RunFacts
from autopilot.journal.timeline import Episode, Event, end_status, is_informational
from autopilot.records import Decision
from autopilot.views import wording
from autopilot.views.learning import Learning
from autopilot.views.repeats import group_episodes

# The most serious comes first.
State = Literal["gave_up", "unresolved", "alert", "stopped", "repaired", "steered", "noted"]

_MAX_PART = 400  # characters of a message or a cause
# The detectors and kinds of finding that say only that the loss is not falling.
_FLAT_LOSS = {"stall": "never_learned", "slow_convergence": "slow"}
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


def incidents(facts: RunFacts, learning: Learning) -> list[Incident]:
    """The run's incidents: the most serious first, and otherwise in the order that they began."""
    groups = []
    for group in group_episodes(facts.timeline, shown=0):
        first = group[0].last
        if not (first.superseded or facts.follows_from_dry_run(first.decision)):
            # A dry run's repeats, too, follow from not having acted.
            would_have_acted = first.decision.dry_run and first.decision.intervention
            groups.append(group[:1] if would_have_acted else group)
    last_acted = _last_interventions([group[-1].last for group in groups])
    found = []
    for group in groups:
        episode, decision = group[-1], group[-1].last.decision
        total = facts.timeline.count_group([one.last for one in group], episodes=True)
        where = wording.span(total.first_step, total.last_step).capitalize()
        times = f", {total.count:,} times. The last time" if total.count > 1 else ""
        detector = wording.words(decision.detector)
        state = _state(decision, last_acted.get(decision.detector), learning)
        diagnosed = _latest_diagnosed(episode)
        went = _how_it_went(episode.last, learning)
        parts = [wording.cause(diagnosed), _what_was_done(episode), went]
        seen = wording.shorten(decision.message, _MAX_PART)
        sentences = [f"{where}, {detector}{times}: {seen}", *filter(None, parts)]
        text = " ".join(wording.sentence(wording.shorten(s, 2 * _MAX_PART)) for s in sentences)
        advice = [] if state == "noted" else wording.advice(diagnosed)
        found.append(Incident(state, detector, text, advice))
    return sorted(found, key=lambda incident: get_args(State).index(incident.state))


def _last_interventions(events: list[Event]) -> dict[str, Event]:
    """For each detector, the intervention that settles whether its fault was repaired."""
    acted = sorted((e for e in events if e.decision.acted), key=lambda event: event.order)
    last = {event.decision.detector: event for event in acted}
    rollbacks = [event for event in acted if "rollback" in event.decision.actions]
    for event in rollbacks:
        # The same damage can come back under another detector's name.
        if last[event.decision.detector] is event and event.verdict == "recurred":
            last[event.decision.detector] = rollbacks[-1]
    return last


def _state(decision: Decision, last_acted: Event | None, learning: Learning) -> State:
    """A fault counts as repaired if its detector's last intervention worked, whatever preceded."""
    if is_informational(decision) or _is_flat_by_nature(decision, learning):
        return "noted"
    if not decision.acted or last_acted is None:
        return "alert"
    if status := end_status(decision):
        return status
    if decision.detector == "operator":
        return "steered"
    return "repaired" if _worked(last_acted, learning) else "unresolved"


def _is_flat_by_nature(decision: Decision, learning: Learning) -> bool:
    """Whether it is an alert about a flat loss, in a run whose loss has no reason to fall."""
    flat = decision.evidence.get("kind", "") == _FLAT_LOSS.get(decision.detector)
    expected = learning.began_trained or learning.objective_moves
    return flat and expected and not decision.intervention


def _worked(event: Event, learning: Learning) -> bool:
    """An outcome judges only the next few steps, so the rest of the run can overrule it."""
    decision = event.decision
    rolled_back = decision.restored_step is not None
    if learning.ended_at_chance or (rolled_back and learning.lost_its_gain):
        return False
    skipped = decision.actions == ["skip_step"]
    # One skipped update harms nothing, so it needs no outcome, which the run's end can cut off.
    if event.verdict == "recovered" or (skipped and not (event.after or event.outcome)):
        return True
    return (rolled_back or skipped) and learning.is_at_its_best_after(decision.step)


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


def _how_it_went(event: Event, learning: Learning) -> str:
    if event.outcome is None or "stop" in event.decision.actions:
        return ""
    worked = _worked(event, learning)
    if event.verdict == "recovered" and not worked:
        return "That ended the fault, but the run did not go on to learn"
    if event.verdict in ("no_effect", "worse") and worked and event.outcome.restored_step is None:
        return "The run recovered, though not at once"
    text = _OUTCOMES.get(event.outcome.verdict, wording.words(event.outcome.verdict))
    if event.outcome.verdict == "recurred":
        text += f" at step {event.outcome.step:,}"
    return text if event.outcome.restored_step is None else f"{text}, so it was undone"
