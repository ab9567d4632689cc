"""Follows each intervention to its verdict, and says which trials have failed."""

import math
from typing import NamedTuple

from autopilot.core.loss_stats import moments
from autopilot.core.outcomes import PendingOutcome
from autopilot.core.records import Observation, Verdict


class Judged(NamedTuple):
    """An intervention that has got its verdict."""

    pending: PendingOutcome
    verdict: Verdict
    message: str
    undo: bool = False  # it was a trial and it failed


class OutcomeTracker:
    """The interventions that await their verdict."""

    def __init__(self) -> None:
        self.pending: list[PendingOutcome] = []

    @property
    def trial(self) -> PendingOutcome | None:
        """The one intervention that can still be undone."""
        return next((pending for pending in self.pending if pending.before_trial), None)

    def supersede(self, new: PendingOutcome, message: str) -> list[Judged]:
        """Closes the interventions that the need for `new` shows not to have held."""
        failed = [
            old
            for old in self.pending
            if old.detector == new.detector or (old.rolled_back and new.rolled_back)
        ]
        judged = [self._close(old, "recurred", message) for old in failed]
        if new.before_trial and (earlier := self.trial):  # only one state is kept to go back to
            earlier.before_trial = None
        return judged

    def follow(self, seen: Observation, skipped: bool) -> list[Judged]:
        """Adds a step to each pending outcome, and judges those whose time is up."""
        judged = []
        for pending in self.pending[:]:
            if pending.step == seen.step and not pending.retries_step:
                continue
            pending.add(math.nan if skipped else seen.minimized_loss)
            if seen.step >= pending.until + pending.discarded:
                judged.append(self.end_trial(pending, *pending.verdict()))
        return judged

    def end_trial(self, pending: PendingOutcome, verdict: Verdict, message: str) -> Judged:
        """Closes an intervention, and has it undone if it is a trial that did not help."""
        if verdict == "recovered" and _gained_no_more_than_anyway(pending):
            verdict, message = "no_effect", f"{message}, as it might have anyway"
        judged = self._close(pending, verdict, message)
        failed = verdict == "worse" if pending.undo_only_if_worse else verdict != "recovered"
        return judged._replace(undo=failed and pending.before_trial is not None)

    def action_failed(self, decision: int, error: str) -> list[Judged]:
        failed = [pending for pending in self.pending if pending.decision == decision]
        return [self._close(pending, "no_effect", error) for pending in failed]

    def finish(self) -> list[Judged]:
        """Judges what is cut short by the run's end or a deliberate change, if a step followed."""
        followed = [pending for pending in self.pending if pending.steps]
        return [self._close(pending, *pending.verdict()) for pending in followed]

    def _close(self, pending: PendingOutcome, verdict: Verdict, message: str) -> Judged:
        self.pending.remove(pending)
        return Judged(pending, verdict, message)


def _gained_no_more_than_anyway(pending: PendingOutcome) -> bool:
    """For a trial, `normal` is the loss that the run could have reached without it."""
    late = pending.losses[len(pending.losses) // 2 :]
    tried = pending.wants_progress and pending.before_trial and not pending.undo_only_if_worse
    return bool(tried) and moments(late)[0] >= pending.normal
