"""What the trackers show of a run besides its curves: the verdict, counters and decision table."""

import re
from collections import Counter
from typing import Any

from autopilot.journal.run_facts import RunFacts
from autopilot.journal.timeline import Event
from autopilot.records import Decision, Observation, Record
from autopilot.views import wording
from autopilot.views.verdict import RunVerdict, judge

TOTAL = "interventions"
FINAL = "final/"  # the prefix of the final weights' validation metrics
COLUMNS = ["step", "detector", "action", "outcome", "finding", "cause", "evidence", "advice"]

_MAX_ROWS = 500
_MARKUP = re.compile(r"[\\`*\[\]<>&|~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//|\w+:)|(?<=www)\.")


class TrackerSummary(RunFacts):
    """A run's facts with the trackers' counters. Its words are those of the shared verdict."""

    def __init__(self) -> None:
        super().__init__()
        self.live = True  # false in `autopilot sync`, which publishes for a dead process
        self.counts: Counter[str] = Counter({TOTAL: 0})  # by counter name; they never fall
        self.closing = False  # nothing more will be published
        self.revision = 0  # rises with each change to what `verdict` and `table` say

    def add(self, record: Record) -> bool:
        """Adds a record. Returns False for a decision that a resumed run has only taken again."""
        is_new = super().add(record)
        if isinstance(record, Decision) and is_new:
            self.counts[f"decisions/{record.detector}"] += 1
            self.counts[TOTAL] += record.acted
        self.revision += not isinstance(record, Observation)
        return is_new

    @property
    def published_status(self) -> str:
        """As `status`, in the words that a tracker's run has for one without an end."""
        if self.end:
            return self.end.status
        return "unknown" if self.closing else "running"

    @property
    def has_succeeded(self) -> bool:
        """Whether it ended as planned with finite weights, so that a tracker shows it as done."""
        ended_well = self.end is not None and self.end.weights_finite is not False
        return ended_well and self.status in ("finished", "stopped")

    def verdict(self) -> RunVerdict:
        return judge(self)

    def final_metrics(self) -> dict[str, float]:
        """The validation metrics of the weights that the run ended with, once those are known."""
        ended = self.end is not None or (self.closing and self.live)
        return self.final_weights().metrics if ended else {}

    def table(self) -> list[list[Any]]:
        """A row of `COLUMNS` for each of the newest decisions."""
        shown = [event for event in self.timeline.decisions() if not event.retaken]
        return [_row(event) for event in shown[-_MAX_ROWS:]]

    def markdown(self, links: dict[str, str], limit: int, prefix: str = "") -> str:
        """The verdict in at most `limit` characters, where its first paragraph fits.

        That paragraph opens without markup, because MLflow's list of runs shows the source.
        """
        verdict = self.verdict()
        weights = verdict.weights
        if verdict.final.restored and verdict.final.metrics:
            weights += f" Only {prefix}{FINAL} metrics count; the others end on discarded weights."
        opening = f"{verdict.label}. {weights} {verdict.headline}. {verdict.reason}"
        linked = " · ".join(f"[{label}]({address})" for label, address in links.items())
        text = f"{escape_markdown(opening)} {linked}".rstrip()
        advice = _bullets("Next time", verdict.advice, (limit - len(text)) // 3)
        happened = _bullets("What happened", verdict.happened, limit - len(text) - len(advice))
        return text + happened + advice


def action(decision: Decision) -> str:
    return f"dry run: {wording.done(decision)}" if decision.dry_run else wording.done(decision)


def escape_markdown(text: str) -> str:
    """`text` on one line, with whatever Markdown, HTML or a terminal would act on disarmed."""
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", " ".join(wording.clean(text).split()))


def _bullets(title: str, lines: list[str], room: int) -> str:
    """A titled list of as many whole lines as fit in `room` characters."""
    text = f"\n\n**{title}**\n"
    for index, line in enumerate(lines):
        bullet = f"\n- {escape_markdown(line)}"
        if len(text) + len(bullet) > room - 40:
            return f"{text}\n- and {len(lines) - index:,} more, in the report" if index else ""
        text += bullet
    return text if lines else ""


def _row(event: Event) -> list[Any]:
    decision = event.decision
    return [
        decision.step,
        wording.clean(decision.detector),
        action(decision),
        _result(event),
        wording.clean(decision.message),
        wording.cause(decision),
        "; ".join(f"{k}: {wording.shorten(v, 200)}" for k, v in wording.evidence(decision)),
        " ".join(wording.advice(decision)),
    ]


def _result(event: Event) -> str:
    if event.superseded:
        return "superseded by a resume"
    if event.decision.gave_up and event.decision.acted:
        return "gave up"
    if event.outcome and event.outcome.persisted(event.decision):
        return "persisted"
    return wording.words(event.verdict or "")
