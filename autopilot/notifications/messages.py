"""Picks the records that deserve a notification, and words each as a short message."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from autopilot.core.records import Decision, End, Record
from autopilot.core.registry import DETECTORS
from autopilot.journal.timeline import end_status, is_informational
from autopilot.reports import wording
from autopilot.reports.run_summary import RunSummary
from autopilot.reports.verdict import Level, RunVerdict

EventName = Literal[
    "gave_up", "stopped", "crashed", "needs_attention", "hang", "mistake", "intervention"
]

_MAX_TEXT = 400  # characters of each part; a phone shows little more
_HEADLINES: dict[EventName, str] = {
    "gave_up": "gave up",
    "stopped": "was stopped",
    "crashed": "crashed",
    "needs_attention": "needs attention, after it ended",
    "hang": "hangs",
    "mistake": "has a mistake in its training code",
    "intervention": "needed an intervention",
}
_ENDINGS: dict[str, EventName] = {"gave_up": "gave_up", "stopped": "stopped", "failed": "crashed"}


@dataclass(slots=True)
class Message:
    """One notification. Its fields are the keys of a webhook's JSON, beside `title` and `text`."""

    event: EventName
    run: str
    step: int
    cause: str
    detector: str | None = None
    action: str = ""  # what was done about it
    advice: str = ""
    dry_run: bool = False
    link: str = ""
    omitted: int = 0  # earlier messages that the rate limit held back
    verdict: str = ""  # its label, once the run is over
    level: Level | None = None

    @property
    def is_final(self) -> bool:
        """Whether the run is over."""
        return self.level is not None

    @property
    def title(self) -> str:
        dry = " (dry run: nothing was changed)" if self.dry_run else ""
        return f"autopilot: {self.run} {_HEADLINES[self.event]} at step {self.step:,}{dry}"

    @property
    def body(self) -> str:
        lines = {
            "Verdict": self.verdict,
            "Cause": f"{self.detector}: {self.cause}" if self.detector else self.cause,
            "Would have" if self.dry_run else "Done": self.action,
            "Advice": self.advice,
            "Not sent": self.omitted and wording.plural(self.omitted, "earlier notification"),
            "Run": self.link,
        }
        return "\n".join(f"{label}: {text}" for label, text in lines.items() if text)

    def as_json(self) -> dict[str, Any]:
        return {"title": self.title, "text": f"{self.title}\n{self.body}", **asdict(self)}


class MessagePicker:
    """Follows a run's records, and returns a message for those that someone should hear of."""

    def __init__(self, name: str, run: RunSummary) -> None:
        """`run` must have been given each record before `pick` is."""
        self._name, self._run = wording.clean(name), run
        self._named_mistakes: set[str] = set()
        self._told_level: Level | None = None  # a stop is told at once, maybe long before `close`

    def pick(self, record: Record) -> Message | None:
        if isinstance(record, Decision):
            return self._about_decision(record)
        return self._about_end(record) if isinstance(record, End) else None

    def _about_decision(self, decision: Decision) -> Message | None:
        if (event := self._event_of(decision)) is None:
            return None
        cause = ". ".join(filter(None, (decision.message, wording.cause(decision))))
        message = Message(event, self._name, decision.step, _short(cause), decision.detector)
        message.action, message.dry_run = _short(wording.done(decision)), decision.dry_run
        message.advice = _short(next(iter(wording.advice(decision)), ""))
        if (status := end_status(decision)) and not decision.dry_run:
            return self._with_verdict(message, self._run.verdict((status, decision.message)))
        return message

    def _about_end(self, end: End) -> Message | None:
        verdict = self._run.verdict()
        if end.status in _ENDINGS and self._told_level is None:
            event, cause = _ENDINGS[end.status], end.message
        elif verdict.level == "bad" and self._told_level != "bad":
            event, cause = "needs_attention", verdict.cause
        else:
            return None
        return self._with_verdict(Message(event, self._name, end.step, _short(cause)), verdict)

    def _with_verdict(self, message: Message, verdict: RunVerdict) -> Message:
        message.verdict, message.level = verdict.label, verdict.level
        self._told_level = verdict.level
        return message

    def _event_of(self, decision: Decision) -> EventName | None:
        if self._run.follows_from_dry_run(decision):
            return None
        if status := end_status(decision):
            return status
        if decision.detector == "hang":
            return "hang"
        if getattr(DETECTORS.get(decision.detector), "names_a_mistake", False):
            is_new = decision.detector not in self._named_mistakes
            self._named_mistakes.add(decision.detector)
            return "mistake" if is_new else None
        if decision.detector == "operator" or is_informational(decision):
            return None
        event = self._run.timeline.find(decision.id)
        opens_episode = event is not None and event.opener is None
        return "intervention" if decision.intervention and opens_episode else None


def _short(text: str) -> str:
    return wording.shorten(text, _MAX_TEXT)
