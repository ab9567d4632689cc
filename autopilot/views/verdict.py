"""The verdict on a run, which the terminal, the report, the trackers and `autopilot runs` share.

It says which weights the user is left with, whether the run needs a look and why, what happened,
and what to change next time. All of its text is single lines, cleaned by `wording.clean`.
It is good only if the run ended normally, with finite weights, protected throughout, and having
learned, where its loss can show that.
"""

import math
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Literal, get_args

from autopilot.journal.run_facts import FinalWeights, RunFacts
from autopilot.journal.timeline import DecisionCount, Episode, Event, end_status, is_informational
from autopilot.records import Decision
from autopilot.views import wording
from autopilot.views.curves import Learning
from autopilot.views.repeats import group_episodes

Level = Literal["bad", "warn", "good"]
_Grade = tuple[Level, str, str, str]  # level, label, reason and cause
# The most serious comes first.
_State = Literal["gave_up", "unresolved", "alert", "stopped", "repaired", "steered", "noted"]

NO_FAULT = "No fault found"

_MAX_METRICS = 6
_MAX_REMARKS = 3
_MAX_ADVICE = 4
_MAX_SAMPLES = 10
_MAX_SENTENCE = 800  # characters
_ADVICE_PER_INCIDENT = 2
_ENDINGS = {
    "finished": "Finished after",
    "stopped": "Stopped early after",
    "gave_up": "Gave up after",
    "failed": "Failed after",
    "interrupted": "Interrupted after",
    "running": "Not ended after",
    "live": "Running for",
    "died": "Died after",
}
# The detectors and kinds of finding that say only that the loss is not falling.
_FLAT_LOSS = {"stall": "never_learned", "slow_convergence": "slow"}
_OUTCOMES = {
    "recovered": "The run recovered",
    "recurred": "The fault came back",
    "no_effect": "That did not help",
    "worse": "That made it worse",
}


@dataclass(frozen=True, slots=True)
class RunVerdict:
    """How a run went, in words for people."""

    status: str  # the end record's; without one `live`, `died`, or `running` if that is unknown
    level: Level
    label: str  # such as "Recovered" or "Needs attention"
    reason: str  # one sentence that justifies the label
    cause: str  # the same in a few words; empty for a run without a fault
    headline: str  # such as "Finished after 200 steps, with 1 intervention"
    weights: str  # which weights the model holds, and how they validated
    happened: list[str]  # a few sentences for each incident, the most serious first
    advice: list[str]  # what to change next time
    final: FinalWeights
    steps: int
    interventions: int


@dataclass(frozen=True, slots=True)
class _Incident:
    """The episodes that ended in the same kind of decision."""

    state: _State
    detector: str
    text: str  # complete sentences: when, what was seen, why, what was done, and how it went
    advice: list[str]
    about_the_rate: bool  # the rate that the run ended at is then the only advice it needs


def judge(facts: RunFacts) -> RunVerdict:
    """The verdict on a run. It reads no step but the last, so that every view can afford it."""
    final = facts.final_weights()
    learning = Learning.from_stored(facts.end.learning if facts.end else {})
    found = _incidents(facts, learning)
    level, label, reason, cause = (
        _bad_ending(facts, found)
        or _bad_model(facts, final, learning)
        or _doubts(facts, found, learning)
        or _all_is_well(facts, found)
    )
    interventions = sum(one.count for one in facts.timeline.counts() if one.acted)
    rate = [] if level == "bad" else _rate_to_set(facts)
    open_to_advice = [one for one in found if not (rate and one.about_the_rate)]
    advice = rate + [line for one in open_to_advice for line in one.advice[:_ADVICE_PER_INCIDENT]]
    return RunVerdict(
        status=facts.status,
        level=level,
        label=label,
        reason=wording.sentence(reason),
        cause=cause,
        headline=_headline(facts, interventions),
        weights=_weights(facts, final),
        happened=_batch_of_crash(facts) + [one.text for one in found] + _remarks(facts),
        advice=list(dict.fromkeys(advice))[:_MAX_ADVICE],
        final=final,
        steps=facts.steps,
        interventions=interventions,
    )


def _headline(facts: RunFacts, interventions: int) -> str:
    ending = f"{_ENDINGS[facts.status]} {wording.plural(facts.steps, 'step')}"
    if not interventions:
        return f"{ending}, with no intervention"
    episodes = sum(one.count for one in facts.timeline.counts(episodes=True) if one.acted)
    grouped = f" in {wording.plural(episodes, 'episode')}" if 0 < episodes < interventions else ""
    return f"{ending}, with {wording.plural(interventions, 'intervention')}{grouped}"


def _bad_ending(facts: RunFacts, found: list[_Incident]) -> _Grade | None:
    status = facts.status
    message = wording.shorten(facts.end.message) if facts.end else ""
    faults = _detectors(_without_restarts(found), "unresolved", "alert", "repaired")
    if status == "gave_up":
        cause = ", ".join(_detectors(found, "gave_up")) or message
        reason = f"autopilot could not repair the run: {message or cause or 'see the journal'}"
    elif status == "failed" or (status == "died" and facts.crash):
        cause = message or wording.shorten(facts.crash.get("error", ""))
        reason = f"the run failed{_place_of_crash(facts)}: {cause or 'see its output'}"
        cause = "; ".join(filter(None, [cause, *faults]))
    elif status == "died":
        reason = "the process is gone and recorded no end, as after a kill"
        cause = ", ".join([*faults, "no end recorded"])
    else:
        return None
    return "bad", "Needs attention", reason, cause


def _place_of_crash(facts: RunFacts) -> str:
    line = facts.crash.get("line")
    return f" at {wording.shorten(line)}" if line else ""


def _batch_of_crash(facts: RunFacts) -> list[str]:
    parts = [
        f"the {name} {wording.shorten(facts.crash[name])}"
        for name in ("samples", "shapes")
        if facts.crash.get(name)
    ]
    rank = f" on rank {wording.clean(facts.crash['rank'])}" if "rank" in facts.crash else ""
    return [f"The last batch{rank} had {wording.listed(parts)}."] if parts else []


def _bad_model(facts: RunFacts, final: FinalWeights, learning: Learning) -> _Grade | None:
    # After an overflow, the GradScaler has skipped the update itself.
    last = facts.latest if facts.latest and not facts.latest.facts.get("overflow") else None
    # An empty batch has a NaN loss and finite gradients, and harms nothing.
    norm = last.metrics.get("grad_norm", last.metrics.get("loss", 0.0)) if last else 0.0
    if facts.end and facts.end.weights_finite is False:
        reason = "; ".join(["the final weights are not finite", *_unprotected(facts)])
        cause = "weights not finite"
    elif final.validation and (names := final.validation.non_finite()):
        cause = f"{wording.clean(names[0])} not finite"
        reason = f"{wording.clean(names[0])} was not finite in the last validation"
    elif final.skipped > 1 and facts.status != "live":
        cause = f"last {final.skipped:,} updates skipped"
        reason = f"the last {final.skipped:,} updates were all skipped"
    elif not math.isfinite(norm) and not (final.skipped or final.restored):
        reason, cause = "the last update was not finite", "update not finite"
    elif fault := _fault_at_the_end(facts):
        reason = f"the run ended on a fault ({fault}), so the script may have left its loop early"
        cause = f"ended on {fault}"
    elif learning.ended_at_chance:
        ours, guess = wording.number(learning.last), wording.number(learning.chance)
        reason = f"the model is no better than a guess: its loss is {ours}, and chance is {guess}"
        cause = "loss at chance"
    else:
        return None
    return "bad", "Needs attention", reason, cause


def _fault_at_the_end(facts: RunFacts) -> str | None:
    """The fault in the last batch of a run that finished, unless it had made its planned steps."""
    planned = facts.start.setup.get("total_steps") if facts.start else None
    if not facts.end or facts.status != "finished" or (planned and facts.steps >= planned):
        return None
    if facts.end.left_on_nan:
        return "nan"
    for episode in facts.timeline.episodes():
        decision = episode.last.decision
        withheld = "skip_step" in decision.actions or "rollback" in decision.actions
        is_last = decision.step == facts.steps and not episode.last.superseded
        if withheld and is_last and decision.acted and decision.detector != "operator":
            return wording.words(decision.detector)
    return None


def _unprotected(facts: RunFacts) -> list[str]:
    notes = [note for note in facts.notes() if note.unprotected]
    return [wording.shorten(note.message) for note in notes[:_MAX_REMARKS]]


def _doubts(facts: RunFacts, found: list[_Incident], learning: Learning) -> _Grade | None:
    status, reasons = facts.status, _unprotected(facts)
    causes = ["partly unprotected"] if reasons else []
    if reasons and not facts.steps:
        causes = ["unprotected"]
    elif status == "finished" and not facts.steps:
        reasons, causes = [*reasons, "the run made no update"], [*causes, "no update"]
    if unresolved := _detectors(found, "gave_up", "unresolved"):
        reasons.append(f"no recovery was seen after {wording.listed(unresolved)}")
    if alerts := _detectors(found, "alert"):
        reasons.append(f"autopilot reported {wording.listed(alerts)}, and did not act on that")
    if learning.got_worse and not found:  # an incident, such as harder data, says more
        first, last = wording.number(learning.first), wording.number(learning.last)
        reasons.append(f"the loss rose from {first} to {last}, so the rate may be too high")
        causes.append("loss rose")
    if reasons:
        cause = ", ".join(dict.fromkeys(causes + unresolved + alerts))
        return "warn", "Worth a look", "; ".join(reasons), cause
    if facts.end and status == "interrupted":
        message = wording.shorten(facts.end.message)
        reason = f"the run was interrupted{_place_of_crash(facts)}: {message}".rstrip(": ")
        return "warn", "Unfinished", reason, message
    if status == "running":
        return "warn", "Unfinished", "the run is still going, or was killed", ""
    return None


def _all_is_well(facts: RunFacts, found: list[_Incident]) -> _Grade:
    repaired = _detectors(_without_restarts(found), "repaired")
    stopped, steered = _detectors(found, "stopped"), _detectors(found, "steered")
    reasons = [f"autopilot repaired what it found ({', '.join(repaired)})"] if repaired else []
    if restarts := facts.start and facts.start.setup.get("restarts"):
        reasons.append(f"the job died, and went on after {wording.plural(restarts, 'restart')}")
        repaired.append("restart")
    if stopped == ["operator"]:
        label, reasons = "Stopped by operator", [*reasons, "an operator stopped the run"]
    elif stopped:
        label = "Stopped by policy"
        reasons.append(f"a policy stopped the run on {wording.listed(stopped)}")
    else:
        label = "Recovered" if repaired else NO_FAULT
        reasons = reasons or [f"no detector found a fault{' so far' * (facts.status == 'live')}"]
        reasons += ["an operator changed the run"] if steered else []
    return "good", label, "; ".join(reasons), ", ".join(dict.fromkeys(stopped + repaired + steered))


def _detectors(found: list[_Incident], *states: _State) -> list[str]:
    """The detectors of the incidents in these states, in words, such as "loss spike"."""
    return list(dict.fromkeys(wording.words(i.detector) for i in found if i.state in states))


def _without_restarts(found: list[_Incident]) -> list[_Incident]:
    return [one for one in found if one.detector != "job_died"]


def _mends_the_rate(decision: Decision) -> bool:
    wrong = "tune_lr" in decision.actions or decision.evidence.get("overdriven")
    return decision.acted and bool(wrong)


def _rate_to_set(facts: RunFacts) -> list[str]:
    """The rate for the next run, where the loop's own was found to be wrong from the start."""
    decisions = [episode.last.decision for episode in facts.timeline.episodes()]
    found = [one for one in decisions if _mends_the_rate(one) or one.detector == "learning_rate"]
    metrics = facts.latest.metrics if facts.latest else {}
    if not (any(map(_mends_the_rate, found)) and metrics.get("scheduled_lr")):
        return []
    if not _mends_the_rate(found[-1]):  # a later estimate, which allows for the change
        return found[-1].advice[:1]
    factor = metrics.get("lr", math.nan) / metrics["scheduled_lr"]
    if isinstance(rate := found[-1].evidence.get("rate"), float):
        return [f"Set the learning rate to {rate * factor:.2g} in place of {rate:.2g}."]
    return [f"Multiply the learning rate by {factor:.2g}."]


def _remarks(facts: RunFacts) -> list[str]:
    """The latest informational notes, such as that updates ran at another rate than was set."""
    notes = [note for note in facts.notes() if note.topic == "info" and not note.weights_file]
    return [
        wording.sentence(f"Step {note.step:,}: {wording.shorten(note.message)}")
        for note in notes[-_MAX_REMARKS:]
    ]


def _weights(facts: RunFacts, final: FinalWeights) -> str:
    which = f"the weights of step {final.step:,}" if final.step else "its initial weights"
    if facts.end and facts.end.weights_finite is False:
        return f"The model holds values that are not finite. {_saved(facts, True)}".rstrip()
    cut_off = facts.status in ("failed", "interrupted", "died")
    text = f"The model {'held' if cut_off else 'holds'} {which}"
    if any(note.unprotected == "optimizer" for note in facts.notes()):
        text += ", as changed by an optimizer that ran unprotected"
    if final.restored:
        text += f", restored in place of those of step {facts.steps:,}"
    if final.validation is None:
        text += ". They were not validated."
    elif final.metrics:
        text += f", with {_metrics(final.metrics)}."
    else:
        earlier = final.validation
        text += (
            f". They were not validated; those of step {earlier.step:,} had "
            f"{_metrics(earlier.metrics)}."
        )
    return f"{text} {_saved(facts, cut_off)}".rstrip()


def _saved(facts: RunFacts, lost: bool) -> str:
    """Where weights are on disk. The checkpoint matters only if the model's own are `lost`."""
    parts = []
    if facts.weights_file:
        # Without its folders: a run may be moved, and a tracker's readers have other disks.
        name = wording.clean(PureWindowsPath(facts.weights_file).name)
        step = facts.crash.get("snapshot_step")
        which = "The final weights are"
        if isinstance(step, int):
            which = f"That state was not sound, so the weights of step {step:,} are"
        parts.append(f"{which} saved as {name} in the run folder.")
    if lost and facts.checkpoint_step is not None:
        parts.append(f"The last checkpoint is from step {facts.checkpoint_step:,}.")
    return " ".join(parts)


def _metrics(metrics: dict[str, float]) -> str:
    names = sorted(metrics, key=lambda name: name != "val_loss")
    shown = [f"{wording.clean(n)} {wording.metric(n, metrics[n])}" for n in names[:_MAX_METRICS]]
    more = len(names) - len(shown)
    return wording.listed(shown + ([wording.plural(more, "more metric")] if more else []))


def _incidents(facts: RunFacts, learning: Learning) -> list[_Incident]:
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
        decision = group[-1].last.decision
        state = _state(decision, last_acted.get(decision.detector), learning)
        total = facts.timeline.count_group([one.last for one in group], episodes=True)
        text = _story(group, total, learning)
        advised = (wording.advice(_latest_diagnosed(one)) for one in reversed(group))
        tuned = decision.acted and "tune_lr" in decision.actions  # its advice has been tried
        advice = [] if state == "noted" or tuned else next(filter(None, advised), [])
        found.append(_Incident(state, decision.detector, text, advice, _mends_the_rate(decision)))
    return sorted(found, key=lambda incident: get_args(_State).index(incident.state))


def _story(group: list[Episode], total: DecisionCount, learning: Learning) -> str:
    """Tells episodes of one kind by the first, which met the user's own settings, and the last."""
    first, last = group[0], group[-1]
    decision = first.last.decision
    when = wording.occasion(decision.detector, total.first_step, total.last_step)
    title = ", ".join(filter(None, [when, wording.words(decision.detector)]))
    times = f", {total.count:,} times. The first time" if total.count > 1 else ""
    seen = wording.shorten(decision.message)
    early, late = _latest_diagnosed(first), _latest_diagnosed(last)
    sentences = [f"{title}{times}: {seen}", wording.cause(early), _what_was_done(first)]
    if "leave_out" in decision.actions or decision.detector == "job_died":  # each has its own cause
        sentences += [f"later, {one.last.decision.message}" for one in group[1:_MAX_SAMPLES]]
    elif _what_was_done(last) != sentences[-1]:
        sentences.append(f"the last time, {_what_was_done(last)}")
    if _certainty(late) > _certainty(early):
        sentences.append(f"found at step {late.step:,}: {wording.cause(late)}")
    sentences.append(_how_it_went(last.last, learning))
    return " ".join(wording.sentence(wording.shorten(s, _MAX_SENTENCE)) for s in sentences if s)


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


def _state(decision: Decision, last_acted: Event | None, learning: Learning) -> _State:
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
    if decision.detector in ("data_error", "job_died"):  # no outcome: the run went on, or not
        return True
    rolled_back = decision.restored_step is not None
    if learning.ended_at_chance or (rolled_back and learning.lost_its_gain):
        return False
    skipped = decision.actions == ["skip_step"]
    # A skip harms nothing, so it has worked once the bad batches end, whatever the loss does next.
    # A single one needs no outcome, which the run's end can cut off.
    ended = event.verdict != "recurred" if event.outcome else not event.after
    if event.verdict == "recovered" or (skipped and ended):
        return True
    return (rolled_back or skipped) and learning.is_at_its_best_after(decision.step)


def _latest_diagnosed(episode: Episode) -> Decision:
    """The episode's decision with the best diagnosis: the latest that found a source, or any."""
    decisions = [event.decision for event in (episode.last, *reversed(episode.earlier))]
    return max(decisions, key=_certainty)


def _certainty(decision: Decision) -> tuple[bool, bool]:
    return bool(wording.diagnosis(decision).get("source")), bool(wording.cause(decision))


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
    if event.decision.actions == ["skip_step"] and event.verdict == "recurred":
        return ""  # the next bad batch is told, and says nothing about this skip
    if event.verdict == "recovered" and not worked:
        return "That ended the fault, but the run did not go on to learn"
    if event.verdict in ("no_effect", "worse") and worked and event.outcome.restored_step is None:
        return "The run recovered, though not at once"
    text = _OUTCOMES[event.outcome.verdict]
    if event.outcome.verdict == "recurred":
        text += f" at step {event.outcome.step:,}"
    return text if event.outcome.restored_step is None else f"{text}, so it was undone"
