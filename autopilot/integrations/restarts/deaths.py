"""How an attempt ended: its cause in words, and whether another attempt could do better."""

import contextlib
import signal
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from autopilot import journal
from autopilot.attempts import Job
from autopilot.engine.actions import Restart
from autopilot.errors import AutopilotError
from autopilot.journal.io import is_live
from autopilot.journal.run_facts import RunFacts, read_facts
from autopilot.records import Decision, End, Status
from autopilot.redact import redact

OPERATORS_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
    if hasattr(signal, name)
]


class Death(NamedTuple):
    """The end of an attempt whose status was not 0."""

    cause: str
    kind: str  # the same for the same error, whose text may hold an address or a size
    step: int | None  # None where no run had opened
    run_dir: Path | None
    meant: bool = False  # by an operator, a policy or the script, so it is not tried again
    from_outside: bool = False

    def repeats(self, earlier: "Death") -> bool:
        """A script that resumes at its end opens no run. A kill before the run says nothing."""
        same_step = not self.from_outside if self.step is None else self.step == earlier.step
        return self.kind == earlier.kind and same_step

    @property
    def in_words(self) -> str:
        return self.cause if self.step is None else f"{self.cause} (after step {self.step:,})"


def judge_death(job: Job, status: int | None, hung: bool = False) -> Death:
    """`status` is as `subprocess` gives it, if known. `hung` says that it was killed for that."""
    run_dir, facts = next(reversed(runs_of(job).items()), (None, RunFacts()))
    place = (_last_step(facts) if facts.start else None, run_dir)
    errors = [one for one in job.events("error") if one["attempt"] == job.attempt]
    # A shell in between passes a signal on as 128 and its number.
    number = status and (-status if status < 0 else status - 128)
    if hung:
        return Death("the process hung, and did not answer its watchdog", "hang", *place)
    if decision := _decision_to_restart(facts):
        return Death(f"{decision.detector}: {decision.message}", decision.detector, *place)
    if facts.end and facts.end.status in ("stopped", "gave_up"):
        return Death(facts.end.message, facts.end.status, *place, meant=True)
    if number and number in OPERATORS_SIGNALS:
        return Death(signal.Signals(number).name, "signal", *place, meant=True)
    if errors and errors[0]["meant"] and status != Restart().exit_code:
        return Death(errors[0]["error"], "exit", *place, meant=True)
    # The script may only have started the ranks, and then its own error says little.
    if error := facts.crash if "rank" in facts.crash else next(iter(errors), None):
        kind = f"{error['error'].partition(':')[0]} at {error['line']}"
        return Death(redact(error["error"]), kind, *place)
    if number and number in list(signal.Signals):
        cause = f"the process was killed by {signal.Signals(number).name}"
        return Death(cause, cause, *place, from_outside=True)
    cause = "a rank died" if status is None else f"the process exited with status {status}"
    return Death(cause, cause, *place)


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
    status: Status = "interrupted" if death.meant else "failed"
    for folder, facts in left.items():
        _append(folder, End(_last_step(facts), time.time(), status, death.cause))
    return bool(left)


def record_success(job: Job) -> None:
    """An attempt that had nothing left to train has got through what came after."""
    if (folder := job.latest_run()) and not runs_of(job):
        with contextlib.suppress(OSError, AutopilotError):
            if (end := read_facts(folder).end) and end.status == "failed":
                _append(folder, replace(end, time=time.time(), status="finished", message=""))


def _append(folder: Path, end: End) -> None:
    with contextlib.suppress(OSError):
        writer = journal.Writer(folder / journal.FILE_NAME, lambda problem: None)
        writer.write(end)
        writer.close()


def _last_step(facts: RunFacts) -> int:
    last = facts.latest or facts.start
    return last.step if last else 0


def _decision_to_restart(facts: RunFacts) -> Decision | None:
    since = facts.start.time if facts.start else 0.0
    records = (event.record for event in facts.timeline.in_order())
    decisions = (one for one in records if isinstance(one, Decision) and one.time >= since)
    return next((one for one in decisions if one.acted and Restart.name in one.actions), None)
