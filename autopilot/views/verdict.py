"""The verdict on a run, which the terminal, the report, the trackers and `autopilot runs` share.

It says which weights the user is left with, whether the run needs a look and why, what happened,
and what to change next time. All of its text is single lines, cleaned by `wording.clean`.
It is good only if the run ended normally, with finite weights, protected throughout, and having
learned, where its loss can show that.
"""

import math
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Literal

from autopilot.journal.run_facts import FinalWeights, RunFacts
from autopilot.views import wording
from autopilot.views.incidents import Incident, State, incidents
from autopilot.views.learning import Learning

Level = Literal["bad", "warn", "good"]

_MAX_METRICS = 6
_MAX_REMARKS = 3
_MAX_ADVICE = 4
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


def judge(facts: RunFacts) -> RunVerdict:
    """The verdict on a run. It reads no step but the last, so that every view can afford it."""
    status, final = facts.status, facts.final_weights()
    learning = Learning.from_stored(facts.end.learning if facts.end else {})
    found = incidents(facts, learning)
    level, label, reason, cause = (
        _bad_ending(facts, found)
        or _bad_model(facts, final, learning)
        or _doubts(facts, found)
        or _all_is_well(status, found)
    )
    interventions, episodes = (
        sum(one.count for one in counts if one.intervention and not one.dry_run)
        for counts in (facts.timeline.decision_counts(), facts.timeline.episode_counts())
    )
    advice = [line for incident in found for line in incident.advice[:_ADVICE_PER_INCIDENT]]
    return RunVerdict(
        status=status,
        level=level,
        label=label,
        reason=wording.sentence(reason),
        cause=cause,
        headline=headline(status, facts.steps, interventions, episodes),
        weights=_weights(facts, status, final),
        happened=[incident.text for incident in found] + _remarks(facts),
        advice=list(dict.fromkeys(advice))[:_MAX_ADVICE],
        final=final,
        steps=facts.steps,
        interventions=interventions,
    )


def headline(status: str, steps: int, interventions: int, episodes: int) -> str:
    ending = f"{_ENDINGS.get(status, 'Ended after')} {wording.plural(steps, 'step')}"
    if not interventions:
        return f"{ending}, with no intervention"
    grouped = f" in {wording.plural(episodes, 'episode')}" if 0 < episodes < interventions else ""
    return f"{ending}, with {wording.plural(interventions, 'intervention')}{grouped}"


_Grade = tuple[Level, str, str, str]  # level, label, reason and cause


def _bad_ending(facts: RunFacts, found: list[Incident]) -> _Grade | None:
    status, message = facts.status, wording.shorten(facts.end.message, 400) if facts.end else ""
    if status == "gave_up":
        cause = ", ".join(_detectors(found, "gave_up")) or message
        reason = f"autopilot could not repair the run: {message or cause or 'see the journal'}"
    elif status == "failed":
        reason, cause = f"an error ended the run: {message or 'see its output'}", message
    elif status == "died":
        reason = "the process is gone and recorded no end, as after a kill"
        cause = ", ".join([*_detectors(found, "unresolved", "alert"), "no end recorded"])
    else:
        return None
    return "bad", "Needs attention", reason, cause


def _bad_model(facts: RunFacts, final: FinalWeights, learning: Learning) -> _Grade | None:
    # After an overflow, the GradScaler has skipped the update itself.
    last = facts.latest if facts.latest and not facts.latest.facts.get("overflow") else None
    loss = last.metrics.get("loss", 0.0) if last else 0.0
    if facts.end and facts.end.weights_finite is False:
        reason = "; ".join(["the final weights are not finite", *_unprotected(facts)])
        cause = "weights not finite"
    elif final.validation and (names := final.validation.non_finite()):
        cause = f"{wording.clean(names[0])} not finite"
        reason = f"{wording.clean(names[0])} was not finite in the last validation"
    elif final.skipped > 1 and facts.status != "live":
        cause = f"last {final.skipped:,} updates skipped"
        reason = f"the last {final.skipped:,} updates were all skipped"
    elif not math.isfinite(loss) and not (final.skipped or final.restored):
        reason, cause = "the loss of the last update was not finite", "loss not finite"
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
    return [wording.shorten(note.message, 400) for note in notes[:_MAX_REMARKS]]


def _doubts(facts: RunFacts, found: list[Incident]) -> _Grade | None:
    status, reasons = facts.status, _unprotected(facts)
    causes = ["partly unprotected"] if reasons else []
    if status == "finished" and not facts.steps:
        reasons, causes = [*reasons, "the run made no update"], [*causes, "no update"]
    if unresolved := _detectors(found, "gave_up", "unresolved"):
        reasons.append(f"no recovery was seen after {wording.listed(unresolved)}")
    if alerts := _detectors(found, "alert"):
        reasons.append(f"autopilot reported {wording.listed(alerts)} and did not intervene")
    if reasons:
        cause = ", ".join(dict.fromkeys(causes + unresolved + alerts))
        return "warn", "Worth a look", "; ".join(reasons), cause
    if facts.end and status == "interrupted":
        message = wording.shorten(facts.end.message, 400)
        return "warn", "Unfinished", f"the run was interrupted: {message}".rstrip(": "), message
    if status == "running":
        return "warn", "Unfinished", "the run is still going, or was killed", ""
    return None


def _all_is_well(status: str, found: list[Incident]) -> _Grade:
    repaired, stopped = _detectors(found, "repaired"), _detectors(found, "stopped")
    steered = _detectors(found, "steered")
    reasons = [f"autopilot repaired what it found ({', '.join(repaired)})"] if repaired else []
    if stopped == ["operator"]:
        label, reasons = "Stopped by operator", [*reasons, "an operator stopped the run"]
    elif stopped:
        label = "Stopped by policy"
        reasons.append(f"a policy stopped the run on {wording.listed(stopped)}")
    else:
        label = "Recovered" if repaired else "No fault found"
        reasons = reasons or [f"no detector found a fault{' so far' * (status == 'live')}"]
        reasons += ["an operator changed the run"] if steered else []
    return "good", label, "; ".join(reasons), ", ".join(dict.fromkeys(stopped + repaired + steered))


def _detectors(found: list[Incident], *states: State) -> list[str]:
    return list(dict.fromkeys(one.detector for one in found if one.state in states))


def _remarks(facts: RunFacts) -> list[str]:
    """The latest informational notes, such as that updates ran at another rate than was set."""
    notes = [note for note in facts.notes() if note.topic == "info" and not note.weights_file]
    return [
        wording.sentence(f"Step {note.step:,}: {wording.shorten(note.message, 400)}")
        for note in notes[-_MAX_REMARKS:]
    ]


def _weights(facts: RunFacts, status: str, final: FinalWeights) -> str:
    which = f"the weights of step {final.step:,}" if final.step else "its initial weights"
    if facts.end and facts.end.weights_finite is False:
        return f"The model holds values that are not finite. {_saved(facts, True)}".rstrip()
    cut_off = status in ("failed", "interrupted", "died")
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
    if facts.weights_file:
        # Without its folders: a run may be moved, and a tracker's readers have other disks.
        name = wording.clean(PureWindowsPath(facts.weights_file).name)
        return f"The final weights are saved as {name} in the run folder."
    if lost and facts.checkpoint_step is not None:
        return f"The last checkpoint is from step {facts.checkpoint_step:,}."
    return ""


def _metrics(metrics: dict[str, float]) -> str:
    names = sorted(metrics, key=lambda name: name != "val_loss")
    shown = [f"{wording.clean(n)} {wording.metric(n, metrics[n])}" for n in names[:_MAX_METRICS]]
    more = len(names) - len(shown)
    return wording.listed(shown + ([wording.plural(more, "more metric")] if more else []))
