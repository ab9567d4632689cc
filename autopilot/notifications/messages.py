"""Picks the records that deserve a notification, and words each as a short message."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from autopilot.core.records import Decision, End, Outcome, Record
from autopilot.core.registry import DETECTORS
from autopilot.journal.timeline import Timeline, end_status, is_informational
from autopilot.reports import wording

EventName = Literal["gave_up", "stopped", "crashed", "hang", "mistake", "intervention"]

_MAX_TEXT = 400  # characters of each part; a phone shows little more
_HEADLINES: dict[EventName, str] = {
    "gave_up": "gave up",
    "stopped": "was stopped",
    "crashed": "crashed",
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

    @property
    def is_final(self) -> bool:
        """Whether the run is over."""
        return self.event in _ENDINGS.values() and not self.dry_run

    @property
    def title(self) -> str:
        dry = " (dry run: nothing was changed)" if self.dry_run else ""
        return f"autopilot: {self.run} {_HEADLINES[self.event]} at step {self.step:,}{dry}"

    @property
    def body(self) -> str:
        lines = {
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

    def __init__(self, run: str) -> None:
        self._run = wording.clean(run)
        self._timeline = Timeline()
        self._named_mistakes: set[str] = set()
        self._told_of_end = False  # a stop is told when it is decided, maybe long before `close`

    def pick(self, record: Record) -> Message | None:
        if isinstance(record, Decision | Outcome):
            self._timeline.add(record)
        message = None
        if isinstance(record, Decision) and (event := self._event_of(record)):
            cause = ". ".join(filter(None, (record.message, wording.cause(record))))
            message = Message(event, self._run, record.step, _short(cause), record.detector)
            message.action, message.dry_run = _short(wording.done(record)), record.dry_run
            message.advice = _short(next(iter(wording.advice(record)), ""))
        elif isinstance(record, End) and record.status in _ENDINGS and not self._told_of_end:
            message = Message(
                _ENDINGS[record.status], self._run, record.step, _short(record.message)
            )
        self._told_of_end |= message is not None and message.is_final
        return message

    def _event_of(self, decision: Decision) -> EventName | None:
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
        event = self._timeline.find(decision.id)
        opens_episode = event is not None and event.opener is None
        return "intervention" if decision.intervention and opens_episode else None


def _short(text: str) -> str:
    return wording.shorten(text, _MAX_TEXT)
