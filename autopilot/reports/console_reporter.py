"""Tells a run as it happens, on stderr."""

import math
from time import monotonic
from typing import Literal

from autopilot.core.records import Decision, End, Note, Observation, Outcome, Record
from autopilot.reports import wording
from autopilot.reports.events import is_news
from autopilot.reports.health import Health
from autopilot.reports.progress import Progress
from autopilot.reports.rate_limiter import RateLimiter
from autopilot.reports.run_summary import RunSummary
from autopilot.reports.screen import Screen, Tone

_HEALTH_BURST = 30  # validations that each get a line, however fast they come
_HEALTH_SECONDS = 5.0
_PLAIN_SECONDS = (5.0, 60.0)  # between progress lines in a log: at first, and at most
_WATCH_STEPS = 200  # how long a decision with no outcome colours the health word


class ConsoleReporter:
    """`plain` never redraws a line or uses colour. `off` tells only decisions and warnings."""

    def __init__(
        self,
        digest: RunSummary,
        mode: Literal["auto", "plain", "off"] = "auto",
        perplexity: bool = False,
    ) -> None:
        self._digest = digest
        self._quiet = mode == "off"
        self._perplexity = perplexity
        self._screen = Screen(plain=mode == "plain")
        self._progress = Progress(perplexity)
        self._health = Health(digest, perplexity)
        self._in_pass = False
        self._next_draw = math.inf if self._quiet else 0.0
        self._next_plain = 0.0
        self._plain_gap = _PLAIN_SECONDS[0]
        self._health_lines = 0
        self._next_health = 0.0
        self._repeats = RateLimiter()
        self._advised: set[str] = set()
        self._concern: Decision | None = None

    def banner(self, lines: list[str]) -> None:
        if lines and not self._quiet:
            head, *rest = map(wording.clean, lines)
            self._screen.say(head.removeprefix("autopilot: "), [("", line) for line in rest])

    def begin(self, total_steps: int | None, batches: int | None) -> None:
        """Opens a pass over the data. Only inside one is the progress line redrawn in place."""
        self._in_pass = True
        self._progress.total_steps = total_steps
        self._progress.begin(self._step(), batches)

    def end(self) -> None:
        self._in_pass = False
        self._progress.end(self._step())
        self._screen.clear()

    def leave_progress(self) -> None:
        """Draws no progress from here on: a trainer has a bar of its own."""
        self._next_draw = math.inf

    def tick(self, observation: Observation) -> None:
        if monotonic() >= self._next_draw:
            self._draw(observation)

    def tell(self, record: Record) -> None:
        """Call it after `digest.add(record)`."""
        if isinstance(record, Decision):
            self._tell_decision(record)
        elif isinstance(record, Outcome):
            self._tell_outcome(record)
        elif isinstance(record, Note):
            self._tell_note(record)
        elif isinstance(record, End):
            self._tell_end(record)
        elif isinstance(record, Observation) and record.kind == "eval":
            self._tell_health(record)

    def _step(self) -> int:
        last = self._digest.latest or self._digest.start
        return last.step if last else 0

    def _draw(self, seen: Observation) -> None:
        now = monotonic()
        if not self._progress.total_steps and self._digest.start:
            self._progress.total_steps = self._digest.start.setup.get("total_steps")
        interval = self._screen.redraw_interval() if self._in_pass else None
        self._next_draw = now + (interval or 0.5)
        if interval:
            line = self._progress.line(seen, now, self._state(seen), self._screen.width())
            self._screen.status(line)
            return
        self._screen.clear()
        line = self._progress.line(seen, now, self._state(seen))
        if now >= self._next_plain:
            self._screen.say(line)
            self._next_plain = now + self._plain_gap
            self._plain_gap = min(2 * self._plain_gap, _PLAIN_SECONDS[1])

    def _state(self, seen: Observation) -> str:
        if self._concern and seen.step - self._concern.step <= _WATCH_STEPS:
            return f"watching {wording.clean(self._concern.detector)}"
        return "healthy" if math.isfinite(seen.metrics.get("loss", 0.0)) else "not finite"

    def _tell_decision(self, decision: Decision) -> None:
        self._concern = decision
        if not self._repeats.due(decision):
            return
        seen, held = self._repeats.so_far(decision)
        rows = [("cause", cause)] if (cause := wording.cause(decision)) else []
        rows.append(("would have" if decision.dry_run else "action", wording.done(decision)))
        if seen == 1:
            advice = [line for line in wording.advice(decision)[:2] if line not in self._advised]
            self._advised.update(advice)
            rows += [("advice", line) for line in advice]
        if held:
            rows.append(("repeats", f"{seen:,} so far; {held:,} are only in the journal"))
        head = f"step {decision.step:,}: {decision.detector}: {decision.message}"
        self._screen.say(wording.clean(head), rows, "bad" if decision.gave_up else "warn")

    def _tell_outcome(self, outcome: Outcome) -> None:
        recovered = outcome.verdict == "recovered"
        if recovered and self._concern and self._concern.id == outcome.decision:
            self._concern = None
        event = self._digest.events.find(outcome.decision)
        if event and is_news(decision := event.decision, outcome) and self._repeats.due(outcome):
            head = (
                f"step {outcome.step:,}: {wording.verdict(outcome.verdict)} "
                f"({decision.detector} at step {decision.step:,}): {outcome.message}"
            )
            self._screen.say(wording.clean(head.rstrip(": ")), tone="good" if recovered else "warn")

    def _tell_note(self, note: Note) -> None:
        if note.topic == "checkpoint":
            self._health.checkpoint_saved = True
        elif note.topic == "warning" and self._repeats.due(note):
            self._screen.say(f"warning: {wording.clean(note.message)}", tone="warn")

    def _tell_health(self, seen: Observation) -> None:
        now = monotonic()
        if self._quiet or (self._health_lines >= _HEALTH_BURST and now < self._next_health):
            return
        self._health_lines += 1
        self._next_health = now + _HEALTH_SECONDS
        self._screen.say(self._health.line(seen))

    def _tell_end(self, end: End) -> None:
        self._screen.clear()
        if not self._quiet:
            summary = self._digest.summary()
            tone: Tone = "bad" if end.status in ("gave_up", "failed") else "plain"
            self._screen.say(summary.headline(), summary.rows(self._perplexity), tone)
