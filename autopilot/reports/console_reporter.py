"""Prints a live run's progress, decisions, warnings and final summary to stderr."""

import math
from collections.abc import Callable
from time import monotonic
from typing import Literal

from autopilot.core.detectors import mistakes
from autopilot.core.records import Decision, End, Note, Observation, Outcome, Record
from autopilot.journal.timeline import adds_information, is_informational
from autopilot.reports import wording
from autopilot.reports.learning import Learning
from autopilot.reports.progress_line import ProgressLine
from autopilot.reports.rate_limiter import RateLimiter
from autopilot.reports.run_summary import RunSummary
from autopilot.reports.stderr_writer import StderrWriter, Tone
from autopilot.reports.validation_line import ValidationLine

_VALIDATION_BURST = 30  # validations that each get a line, however fast they come
_VALIDATION_SECONDS = 5.0
_PLAIN_SECONDS = (5.0, 60.0)  # between progress lines in a log: at first, and at most
_LEARNING_GROWTH = 1.05  # the loss is judged anew when the run is longer by this factor
_WATCH_STEPS = 200  # how long the progress line names a decision that has no outcome yet


class ConsoleReporter:
    """Chooses what to print while training runs, and limits how often.

    The mode `plain` never redraws a line or uses colour, and `off` prints only decisions, their
    outcomes and warnings.
    """

    def __init__(
        self,
        run: RunSummary,
        mode: Literal["auto", "plain", "off"] = "auto",
        perplexity: bool = False,
        run_name: Callable[[], str] = str,
    ) -> None:
        self._run = run
        self._quiet = mode == "off"
        self._perplexity = perplexity
        self._stderr = StderrWriter(mode == "plain", lambda: wording.clean(run_name()))
        self._progress = ProgressLine(perplexity)
        self._validation = ValidationLine(run, perplexity)
        self._in_pass = False
        self._next_draw = math.inf if self._quiet else 0.0
        self._next_plain = 0.0
        self._plain_gap = _PLAIN_SECONDS[0]
        self._validation_lines = 0
        self._next_validation = 0.0
        self._repeats = RateLimiter()
        self._advised: set[str] = set()
        self._open_decision: Decision | None = None
        self._learning, self._learning_due = Learning(), 0.0
        self._mistake = ""  # the latest that was found in the script; unlike a fault, it stays

    def banner(self, lines: list[str]) -> None:
        if lines and not self._quiet:
            head, *rest = map(wording.clean, lines)
            self._stderr.say(head.removeprefix("autopilot: "), [("", line) for line in rest])

    def inform(self, message: str) -> None:
        """Prints a line that needs no attention, such as a link. Any thread may call it."""
        if not self._quiet:
            self._stderr.say(wording.clean(message))

    def announce(self, message: str) -> None:
        """As `inform`, for a line that matters too much to be left out in the mode `off`."""
        self._stderr.say(wording.clean(message))

    def warn(self, message: str) -> None:
        self._stderr.say(f"warning: {wording.clean(message)}", tone="warn")

    def begin(self, total_steps: int | None, batches: int | None) -> None:
        """Opens a pass over the data. Only inside one is the progress line redrawn in place."""
        self._in_pass = True
        self._progress.total_steps = total_steps
        self._progress.begin(self._step(), batches)

    def end(self) -> None:
        self._in_pass = False
        self._progress.end(self._step())
        self._stderr.clear()

    def leave_progress(self) -> None:
        """Stops drawing the progress line, for a trainer that has a progress bar of its own."""
        self._next_draw = math.inf

    def tick(self, observation: Observation) -> None:
        if monotonic() >= self._next_draw:
            self._draw(observation)

    def tell(self, record: Record) -> None:
        """Prints a record other than a step. The `RunSummary` must already have been given it."""
        if isinstance(record, Decision):
            self._tell_decision(record)
        elif isinstance(record, Outcome):
            self._tell_outcome(record)
        elif isinstance(record, Note):
            self._tell_note(record)
        elif isinstance(record, End):
            self._tell_end()
        elif isinstance(record, Observation) and record.kind == "eval":
            self._tell_validation(record)

    def _step(self) -> int:
        last = self._run.latest or self._run.start
        return last.step if last else 0

    def _draw(self, seen: Observation) -> None:
        now = monotonic()
        if not self._progress.total_steps and self._run.start:
            self._progress.total_steps = self._run.start.setup.get("total_steps")
        interval = self._stderr.redraw_interval() if self._in_pass else None
        self._next_draw = now + (interval or 0.5)
        if interval:
            line = self._progress.line(seen, now, self._state(seen), self._stderr.width())
            self._stderr.status(line)
            return
        self._stderr.clear()
        line = self._progress.line(seen, now, self._state(seen))
        if now >= self._next_plain:
            self._stderr.say(line)
            self._next_plain = now + self._plain_gap
            self._plain_gap = min(2 * self._plain_gap, _PLAIN_SECONDS[1])

    def _state(self, seen: Observation) -> str:
        if self._open_decision and seen.step - self._open_decision.step <= _WATCH_STEPS:
            return f"watching {wording.clean(self._open_decision.detector)}"
        if not math.isfinite(seen.metrics.get("loss", 0.0)):
            return "not finite"
        if self._mistake:
            return f"reported {self._mistake}"
        if seen.step >= self._learning_due:
            self._learning, self._learning_due = self._run.learning(), _LEARNING_GROWTH * seen.step
        if self._learning.at_chance:
            return "at chance"
        return "healthy" if self._learning.has_learned else "no fault"

    def _tell_decision(self, decision: Decision) -> None:
        if decision.detector in mistakes.NAMES:
            self._mistake = decision.detector
        informational = is_informational(decision)
        if not informational and decision.detector != "operator":
            self._open_decision = decision
        if self._run.follows_from_dry_run(decision) or not self._repeats.due(decision):
            return
        seen, held = self._repeats.so_far(decision)
        rows = [("cause", cause)] if (cause := wording.cause(decision)) else []
        rows.append(("would have" if decision.dry_run else "action", wording.done(decision)))
        if seen == 1:
            advice = [line for line in wording.advice(decision)[:2] if line not in self._advised]
            self._advised.update(advice)
            rows += [("advice", line) for line in advice]
        if decision.dry_run and decision.intervention:
            rows.append(("note", "what follows from not acting is only in the journal"))
        if held:
            rows.append(("repeats", f"{seen:,} so far; {held:,} are only in the journal"))
        head = f"step {decision.step:,}: {decision.detector}: {decision.message}"
        tone: Tone = "bad" if decision.gave_up else "plain" if informational else "warn"
        self._stderr.say(wording.clean(head), rows, tone)

    def _tell_outcome(self, outcome: Outcome) -> None:
        recovered = outcome.verdict == "recovered"
        if recovered and self._open_decision and self._open_decision.id == outcome.decision:
            self._open_decision = None
        event = self._run.timeline.find(outcome.decision)
        if (
            event
            and adds_information(decision := event.decision, outcome)
            and self._repeats.due(outcome)
        ):
            result, good = wording.words(outcome.verdict), recovered
            if recovered and self._run.learning().at_chance:
                result, good = "stable, but at chance", False
            head = (
                f"step {outcome.step:,}: {result} "
                f"({decision.detector} at step {decision.step:,}): {outcome.message}"
            )
            self._stderr.say(wording.clean(head.rstrip(": ")), tone="good" if good else "warn")

    def _tell_note(self, note: Note) -> None:
        if note.topic == "checkpoint":
            self._validation.checkpoint_saved = True
        elif not self._repeats.due(note):
            return
        elif note.topic == "warning":
            self.warn(note.message)
        else:
            self.inform(f"step {note.step:,}: {note.message}")

    def _tell_validation(self, seen: Observation) -> None:
        now = monotonic()
        if self._quiet or (
            self._validation_lines >= _VALIDATION_BURST and now < self._next_validation
        ):
            return
        self._validation_lines += 1
        self._next_validation = now + _VALIDATION_SECONDS
        self._stderr.say(self._validation.line(seen))

    def _tell_end(self) -> None:
        self._stderr.clear()
        if not self._quiet:
            summary = self._run.summary()
            tone = summary.verdict.level if summary.verdict else "plain"
            self._stderr.say(summary.headline(), summary.rows(self._perplexity), tone)
