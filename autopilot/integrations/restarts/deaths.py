"""How an attempt ended: its cause in words, and whether another attempt could do better."""

import contextlib
import signal
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from autopilot import journal
from autopilot.attempts import Job
from autopilot.engine.actions import Restart
from autopilot.errors import AutopilotError
from autopilot.journal.io import is_live
from autopilot.journal.run_facts import RunFacts, read_facts
from autopilot.records import Decision, End, Facts, Note, Status
from autopilot.redact import redact
from autopilot.views import wording

_MAX_CAUSE = 300  # characters
OPERATORS_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
    if hasattr(signal, name)
]


class Death(NamedTuple):
    """The end of an attempt whose status was not 0."""

    kind: Any  # as in `Facts.death`; None if an operator, a policy or the script meant it
    cause: str
    mark: str  # the same for the same error, whose text may hold an address or a size
    step: int | None  # None where no run had opened
    run_dir: Path | None

    @property
    def in_words(self) -> str:
        cause = wording.shorten(self.cause, _MAX_CAUSE)
        return cause if self.step is None else f"{cause} (after step {self.step:,})"

    def facts(self, restarts: int, earlier: Sequence["Death"] = ()) -> Facts:
        repeated = any(map(self._repeats, earlier))
        return Facts(death=self.kind, error=self.in_words, repeated=repeated, restarts=restarts)

    def _repeats(self, earlier: "Death") -> bool:
        """A script that resumes at its end opens no run. A signal before the run says nothing."""
        if self.step is None:
            return self.mark == earlier.mark and self.kind not in ("killed", "crashed")
        return (self.mark, self.step) == (earlier.mark, earlier.step)


def judge_death(job: Job, status: int | None, hung: bool = False) -> Death:
    """`status` is as `subprocess` gives it, if known. `hung` says that it was killed for that."""
    run_dir, facts = next(reversed(runs_of(job).items()), (None, RunFacts()))

    def death(kind: str | None, cause: str, mark: str = "") -> Death:
        return Death(kind, cause, mark or cause, _last_step(facts) if run_dir else None, run_dir)

    errors = [one for one in job.events("error") if one["attempt"] == job.attempt]
    # A shell in between passes a signal on as 128 and its number.
    number = status and (-status if status < 0 else status - 128)
    if hung:
        return death("hang", "the process hung, and did not answer its watchdog", "hang")
    if asked := _decision_to_restart(facts):
        kind = "hang" if asked.detector == "hang" else "exit"
        return death(kind, f"{asked.detector}: {asked.message}", asked.detector)
    if facts.end and facts.end.status in ("stopped", "gave_up"):
        return death(None, facts.end.message)
    if number and number in OPERATORS_SIGNALS:
        return death(None, signal.Signals(number).name)
    if errors and errors[0]["meant"] and status != Restart().exit_code:
        return death(None, errors[0]["error"])
    # The script may only have started the ranks, and then its own error says little.
    if error := facts.crash if "rank" in facts.crash else next(iter(errors), None):
        mark = f"{error['error'].partition(':')[0]} at {error['line']}"
        return death("error", redact(error["error"]), mark)
    if number and number in list(signal.Signals):
        name = signal.Signals(number).name
        kind = "killed" if name == "SIGKILL" else "crashed"
        return death(kind, f"the process was killed by {name}")
    cause = "a rank died" if status is None else f"the process exited with status {status}"
    return death("exit", cause)


def runs_of(job: Job) -> dict[Path, RunFacts]:
    """The runs that this attempt has opened, in that order."""
    runs = {}
    for folder in (Path(r["folder"]) for r in job.events("run") if r["attempt"] == job.attempt):
        with contextlib.suppress(OSError, AutopilotError):
            runs[folder] = read_facts(folder)
    return runs


def record_death(job: Job, death: Death) -> bool:
    """Ends the journals that the attempt has left open. Returns whether there was one."""
    left = {f: facts for f, facts in runs_of(job).items() if not (facts.end or is_live(f))}
    status: Status = "failed" if death.kind else "interrupted"
    for folder, facts in left.items():
        _append(folder, End(_last_step(facts), time.time(), status, death.cause))
    return bool(left)


def record_refusal(death: Death, words: str) -> None:
    """Tells the journal why no attempt follows."""
    if death.run_dir is not None:
        _append(death.run_dir, Note("info", death.step or 0, time.time(), words))


def record_success(job: Job) -> None:
    """An attempt that had nothing left to train has got through what came after."""
    if (runs := job.events("run")) and not runs_of(job):
        folder = Path(runs[-1]["folder"])
        with contextlib.suppress(OSError, AutopilotError):
            if (end := read_facts(folder).end) and end.status == "failed":
                _append(folder, replace(end, time=time.time(), status="finished", message=""))


def _append(folder: Path, record: End | Note) -> None:
    with contextlib.suppress(OSError):
        writer = journal.Writer(folder / journal.FILE_NAME, lambda problem: None)
        writer.write(record)
        writer.close()


def _last_step(facts: RunFacts) -> int:
    last = facts.latest or facts.start
    return last.step if last else 0


def _decision_to_restart(facts: RunFacts) -> Decision | None:
    since = facts.start.time if facts.start else 0.0
    records = (event.record for event in facts.timeline.in_order())
    decisions = (one for one in records if isinstance(one, Decision) and one.time >= since)
    exits = (one for one in decisions if one.acted and one.detector != "job_died")
    return next((one for one in exits if Restart.name in one.actions), None)
