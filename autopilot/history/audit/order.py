"""Checks that no record is missing, repeated or out of place, and that the ending is true."""

from autopilot.core.records import Decision, End, Observation, Outcome, Start
from autopilot.history.audit.base import Check, ViolationError, describe, stored_progress
from autopilot.journal.timeline import end_status
from autopilot.journal.writer import DROPPED_STEPS


class RecordSequence(Check):
    """Steps and decision ids count up by one, from each start record to its end record."""

    name = "sequence"
    claim = "steps and decision ids are contiguous"

    def __init__(self) -> None:
        self._first: Start | None = None
        self._start_times: set[float] = set()
        self._step = self._id = 0
        self._highest_step = self._highest_id = 0  # of the parts before the latest resume
        self._ended = False
        self._ranks = 1

    def start(self, start: Start) -> None:
        first = self._first = self._first or start
        self._highest_step = max(self._highest_step, self._step, first.step)
        self._highest_id = max(self._highest_id, self._id, first.decisions)
        if start.run_id != first.run_id:
            raise ViolationError(start.step, "the start of another run", "a resume of this one")
        if start.time and start.time in self._start_times:
            raise ViolationError(start.step, "a second copy of a start record", "each only once")
        if self._highest_step > first.step:  # before its first step a run may load any state
            if start.step > self._highest_step:
                missing = f"steps {self._highest_step + 1} to {start.step} before it"
                raise ViolationError(start.step, "a resume", missing)
            if start.decisions > self._highest_id:
                missing = f"decision {self._highest_id + 1} before it"
                raise ViolationError(start.step, "a resume", missing)
        self._start_times.add(start.time)
        self._ranks = start.setup.get("world_size", 1)
        self._step, self._id, self._ended = start.step, start.decisions, False

    def step(self, seen: Observation) -> None:
        self._step += 1
        if seen.step != self._step or self._ended:
            self._refuse_after_end(seen.step)
            raise ViolationError(seen.step, f"step {seen.step}", f"step {self._step}")

    def observation(self, seen: Observation) -> None:
        self._refuse_after_end(seen.step)
        if dropped := dict(seen.facts).get(DROPPED_STEPS):
            steps = " to ".join(map(str, dropped))  # type: ignore[call-overload]
            cause = f"a note that steps {steps} were dropped while the disk refused writes"
            raise ViolationError(seen.step, cause, "every step, without which nothing is verified")
        if seen.kind == "eval":
            self._require_current(seen.step, "a validation")

    def decision(self, decision: Decision) -> None:
        self._require_current(decision.step, describe(decision))
        self._id += 1
        if decision.id != self._id:
            raise ViolationError(decision.step, f"decision {decision.id}", f"decision {self._id}")

    def outcome(self, outcome: Outcome) -> None:
        self._require_current(outcome.step, describe(outcome))

    def end(self, end: End) -> None:
        self._refuse_after_end(end.step)
        self._ended = True
        if end.status == "failed" and self._ranks != 1:
            # A rank that runs out of memory inside a collective decides, and saves, on its own.
            self._highest_id = max(self._highest_id, self._id + 1)
        if end.step != self._step:
            raise ViolationError(end.step, "its end", f"the end at step {self._step}, its last")

    def _require_current(self, step: int, what: str) -> None:
        """Requires a record to be of this step, or of the next, as a hang's record is."""
        self._refuse_after_end(step)
        if step not in (self._step, self._step + 1):
            raise ViolationError(step, what, f"a record of step {self._step}")

    def _refuse_after_end(self, step: int) -> None:
        if self._ended:
            raise ViolationError(step, "a record after the end record", "a start record or nothing")


class Outcomes(Check):
    """Each outcome judges an intervention that was carried out, and does so once."""

    name = "outcomes"
    claim = "each outcome judges an earlier intervention"

    def start(self, start: Start) -> None:
        self._open: dict[int, int] = {}  # each intervention's step, by its id
        self._before_resume = start.decisions  # a resumed run judges these again
        self._judged_again: set[int] = set()

    def decision(self, decision: Decision) -> None:
        if decision.outcome is not None:
            raise ViolationError(decision.step, "a decision with a verdict", "an outcome record")
        if decision.acted:
            self._open[decision.id] = decision.step

    def outcome(self, outcome: Outcome) -> None:
        number, undone_to = outcome.decision, outcome.restored_step
        step = self._open.pop(number, None)
        if step is None:
            if not 0 < number <= self._before_resume or number in self._judged_again:
                expected = "the outcome of an intervention that awaits one"
                raise ViolationError(outcome.step, describe(outcome), expected)
            self._judged_again.add(number)
        elif undone_to is not None and undone_to not in (step - 1, step):
            recorded = f"a trial undone to step {undone_to}"
            raise ViolationError(outcome.step, recorded, f"the state before its step, {step}")


class EndStatus(Check):
    """A run has the status `stopped` or `gave_up` exactly where a decision has ended it so."""

    name = "status"
    claim = "the end status follows from the decisions"

    def start(self, start: Start) -> None:
        progress = stored_progress(start)
        self._format = start.format
        self._restarting = False
        self._status: str | None = None
        if progress.get("stop_reason") is not None:
            self._status = "gave_up" if progress["gave_up"] else "stopped"

    def decision(self, decision: Decision) -> None:
        if not decision.dry_run:
            self._restarting |= "restart" in decision.actions
            self._status = end_status(decision) or self._status

    def end(self, end: End) -> None:
        allowed = {self._status} if self._status else {"finished", "failed", "interrupted"}
        if self._format == 1:
            # That release gave a reason for a failure, and none for `finished`, which it also
            # wrote for a stopped run whose pilot was dropped without being closed.
            without_reason = {"finished", self._status or "finished"}
            allowed = allowed - {"finished"} if end.message else without_reason
        if self._restarting:
            allowed.add("interrupted")
        if end.status not in allowed:
            raise ViolationError(end.step, f"the status {end.status}", " or ".join(sorted(allowed)))
