"""What a live run prints to stderr: banner, progress, decisions, validations and summary."""

import contextlib
import math
import shlex
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic
from typing import Literal

from autopilot.journal.timeline import is_informational, names_a_mistake
from autopilot.records import Decision, End, Note, Observation, Outcome, Record, Start
from autopilot.views import wording
from autopilot.views.curves import Learning
from autopilot.views.repeats import RateLimiter
from autopilot.views.report import RunReport
from autopilot.views.stderr_writer import StderrWriter, Tone
from autopilot.views.verdict import NO_FAULT

_VALIDATION_BURST = 30  # in the mode `plain`, so many each get a line, however fast they come
_VALIDATION_SECONDS = 5.0
_PLAIN_SECONDS = (5.0, 60.0)  # between progress lines in a log: at first, and at most
_LEARNING_GROWTH = 1.05  # the loss is judged anew when the run is longer by this factor
_WATCH_STEPS = 200  # how long the progress line names a decision that has no outcome yet
_GAP = "  "
_FLAT = 0.005  # a relative change below this is no change
_MEMORY_GROWTH = 0.05  # a smaller relative rise between two validations is stable
_MAX_OWN = 4  # of the user's metrics, in a validation's line


class ConsoleReporter:
    """Chooses what to print while training runs, and limits how often.

    In the mode `auto` a healthy run gets a line at its start and one at its end, and progress only
    once its loop has asked for it by going through `pilot.batches`. `plain` prints progress in any
    loop and never redraws or uses colour. `off` prints only decisions, outcomes and warnings.
    """

    def __init__(
        self,
        run: RunReport,
        run_dir: Path,
        mode: Literal["auto", "plain", "off"] = "auto",
        perplexity: bool = False,
        run_name: Callable[[], str] = str,
    ) -> None:
        self._run = run
        self._run_dir = run_dir
        self._mode = mode
        self._perplexity = perplexity
        self._stderr = StderrWriter(mode == "plain", lambda: wording.clean(run_name()))
        self._progress = ProgressLine(perplexity)
        self._validation = ValidationLine(run, perplexity)
        self._in_pass = False
        self._next_draw = self._next_validation = 0.0 if mode == "plain" else math.inf
        self._next_plain = 0.0
        self._plain_gap = _PLAIN_SECONDS[0]
        self._validation_lines = 0
        self._repeats = RateLimiter()
        self._advised: set[str] = set()
        self._open_decision: Decision | None = None
        self._learning, self._learning_due = Learning(), 0.0
        self._mistake = ""  # the latest that was found in the script; unlike a fault, it stays

    def banner(self, start: Start, destinations: Sequence[str] = ()) -> None:
        """Says in one line what is watched, and where it is recorded."""
        verb = "dry run of" if start.config.get("dry_run") else "watching"
        parts = [
            f"{verb} {wording.setup(start)}",
            f"resumed at step {start.step:,}" if start.step else "",
            f"journal in {_as_typed(self._run_dir)}",
            f"logging to {wording.listed(list(destinations))}" if destinations else "",
        ]
        self.inform("; ".join(filter(None, parts)))

    def inform(self, message: str) -> None:
        """Prints a line that needs no attention, such as a link. Any thread may call it."""
        if self._mode != "off":
            self.announce(message)

    def announce(self, message: str) -> None:
        """As `inform`, for a line that matters too much to be left out in the mode `off`."""
        self._stderr.say(wording.clean(message))

    def warn(self, message: str) -> None:
        self._stderr.say(f"warning: {wording.clean(message)}", tone="warn")

    def begin(self, batches: int | None) -> None:
        """Opens a pass over the data. Only inside one is the progress line redrawn in place."""
        self._in_pass = True
        if self._mode == "auto" and self._next_draw == math.inf:
            self._next_draw, self._next_validation = 0.0, monotonic() + _VALIDATION_SECONDS
        self._progress.begin(self._step(), batches)

    def end(self) -> None:
        self._in_pass = False
        self._progress.end(self._step())
        self._stderr.clear()

    def tick(self, observation: Observation) -> None:
        if monotonic() >= self._next_draw:
            self._draw(observation)

    def tell(self, record: Record) -> None:
        """Prints a record other than a step. The `RunReport` must already have been given it."""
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
        if self._run.start:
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
        if names_a_mistake(decision):
            self._mistake = decision.detector
        informational = is_informational(decision)
        has_outcome = decision.detector not in ("operator", "data_error", "job_died")
        if has_outcome and not informational:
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
        when = wording.occasion(decision.detector, decision.step, decision.step)
        head = ": ".join(filter(None, [when, decision.detector, decision.message]))
        tone: Tone = "bad" if decision.gave_up else "plain" if informational else "warn"
        self._stderr.say(wording.clean(head), rows, tone)

    def _tell_outcome(self, outcome: Outcome) -> None:
        recovered = outcome.verdict == "recovered"
        if recovered and self._open_decision and self._open_decision.id == outcome.decision:
            self._open_decision = None
        if not (decision := self._repeats.decision_to_judge(outcome, self._run.timeline)):
            return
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
        if now < self._next_validation:
            return
        self._validation_lines += 1
        if self._mode != "plain" or self._validation_lines >= _VALIDATION_BURST:
            self._next_validation = now + _VALIDATION_SECONDS
        self._stderr.say(self._validation.line(seen))

    def _tell_end(self) -> None:
        self._stderr.clear()
        if self._mode == "off":
            return
        summary = self._run.summary()
        verdict = summary.verdict
        figures = ", ".join(f"{label} {text}" for label, text in summary.numbers(self._perplexity))
        if verdict.label == NO_FAULT and not summary.warnings:
            line = f"{verdict.label}. {verdict.headline}: {figures}"
            self._stderr.say(line.rstrip(": "), tone=verdict.level)
            return
        replay = f"autopilot replay {shlex.quote(str(_as_typed(self._run_dir)))}"
        rows = [*summary.account(), ("figures", figures), ("more", wording.clean(replay))]
        self._stderr.say(verdict.headline, [row for row in rows if row[1]], verdict.level)


class ProgressLine:
    """Builds the progress line. It measures the speed over the last 100 lines that it built."""

    def __init__(self, perplexity: bool = False) -> None:
        self.total_steps: int | None = None
        self._perplexity = perplexity
        self._samples: deque[tuple[float, int]] = deque(maxlen=100)  # (clock, step)
        self._pass: tuple[int, int] | None = None  # the step before it, and its batches
        self._steps_in_pass: dict[int, int] = {}  # by batches; fewer under accumulation

    def begin(self, step: int, batches: int | None) -> None:
        self._pass = (step, batches) if batches else None

    def end(self, step: int) -> None:
        if self._pass:
            before, batches = self._pass
            self._steps_in_pass = {batches: max(step - before, self._steps_in_pass.get(batches, 0))}
        self._pass = None

    def line(self, seen: Observation, clock: float, health: str, width: int | None = None) -> str:
        """The line for this step. Where `width` is too small, the least useful parts go."""
        metrics, total = seen.metrics, self.total_steps
        pace = self._seconds_per_step(seen, clock)
        # (rank, text): the highest rank is the first to go.
        parts = [(0, f"step {seen.step:,}" + (f"/{total:,}" if total else ""))]
        if "loss" in metrics:
            parts.append((1, f"loss {wording.number(metrics['loss'])}"))
            if self._perplexity:
                parts.append((6, f"ppl {wording.perplexity(metrics['loss'])}"))
        for name, label in (("accuracy", "acc"), ("token_accuracy", "tok acc")):
            if name in metrics:
                parts.append((7, f"{label} {wording.metric(name, metrics[name])}"))
        if "lr" in metrics:
            parts.append((4, f"lr {wording.number(float(format(metrics['lr'], '.3g')))}"))
        if pace:
            parts.append((5, _speed(metrics, pace)))
            if left := self._time_left(seen.step, pace):
                parts.append((3, left))
        parts.append((2, health))
        while width and len(parts) > 1 and len(_GAP.join(text for _, text in parts)) > width:
            parts.remove(max(parts))
        return _GAP.join(text for _, text in parts)

    def _seconds_per_step(self, seen: Observation, clock: float) -> float | None:
        """The pace by the clock, so that validation and loading count towards the time left."""
        if self._samples and seen.step < self._samples[-1][1]:
            self._samples.clear()
        self._samples.append((clock, seen.step))
        since, first = self._samples[0]
        if seen.step > first and clock > since:
            return (clock - since) / (seen.step - first)
        step_time = seen.metrics.get("step_time", 0.0)
        return step_time if step_time > 0 else None

    def _time_left(self, step: int, pace: float) -> str:
        if self.total_steps:
            label, left = "ETA", self.total_steps - step
        elif self._pass:
            before, batches = self._pass
            label, left = "epoch ETA", before + (self._steps_in_pass.get(batches) or batches) - step
        else:
            return ""
        return f"{label} {wording.duration(max(1, round(left * pace, 0)))}" if left > 0 else ""


def _speed(metrics: dict[str, float], pace: float) -> str:
    if "tokens" in metrics:
        return f"{wording.rate(metrics['tokens'] / pace)} tok/s"
    if "throughput" in metrics:
        rows = metrics["throughput"] * metrics.get("step_time", pace)
        return f"{wording.rate(rows / pace)} rows/s"
    return f"{wording.rate(1 / pace)} steps/s" if pace <= 1 else f"{wording.duration(pace)}/step"


class ValidationLine:
    """Builds the line for a validation, and remembers its values for the next comparison."""

    def __init__(self, run: RunReport, perplexity: bool) -> None:
        self.checkpoint_saved = False
        self._run = run
        self._perplexity = perplexity
        self._step = 0
        self._before: dict[str, float] = {}

    def line(self, seen: Observation) -> str:
        series = self._run.series()
        now = {name: series[name].last for name in series if name.endswith("_memory")}
        # Steps before a rollback or a resume say little about the model as it is now.
        start, discarded = self._run.start, self._run.discarded
        since = max(self._step, start.step if start else 0, discarded[-1][1] if discarded else 0)
        loss = series["loss"].mean(after=since) if "loss" in series else None
        if loss is not None:
            now["loss"] = loss
        if "val_loss" in seen.metrics:
            now["val_loss"] = seen.metrics["val_loss"]
        change = {
            name: (value - before) / (abs(before) or 1)
            for name, value in now.items()
            if math.isfinite(value) and math.isfinite(before := self._before.get(name, math.nan))
        }
        own = [item for item in seen.metrics.items() if item[0] != "val_loss"][:_MAX_OWN]
        parts = [
            f"loss {_trend(change.get('loss'))}{wording.number(loss)}" if loss is not None else "",
            self._validation(seen, change),
            *(f"{wording.clean(name)} {wording.metric(name, value)}" for name, value in own),
            _memory(now, change),
            "checkpoint saved" if self.checkpoint_saved else "",
        ]
        self._before.update(now)
        self._step, self.checkpoint_saved = seen.step, False
        return f"step {seen.step:,}: " + ", ".join(filter(None, parts))

    def _validation(self, seen: Observation, change: dict[str, float]) -> str:
        if (value := seen.metrics.get("val_loss")) is None:
            return ""
        notes = [f"ppl {wording.perplexity(value)}"] if self._perplexity else []
        if "val_loss" in change and self._run.best == (value, seen.step):
            notes.append("best")
        trend = _trend(change.get("val_loss"))
        return f"val {trend}{wording.number(value)}" + (f" ({', '.join(notes)})" if notes else "")


def _trend(change: float | None) -> str:
    if change is None:
        return ""
    return "flat at " if abs(change) < _FLAT else "fell to " if change < 0 else "rose to "


def _memory(now: dict[str, float], change: dict[str, float]) -> str:
    known = [name for name in ("device_memory", "host_memory") if name in change]
    for name in known:
        if change[name] > _MEMORY_GROWTH:
            return f"{name.replace('_', ' ')} rose to {wording.size(now[name])}"
    return "memory stable" if known else ""


def _as_typed(folder: Path) -> Path:
    """The folder relative to the working directory, if it is inside."""
    with contextlib.suppress(ValueError, OSError):
        return folder.relative_to(Path.cwd())
    return folder
