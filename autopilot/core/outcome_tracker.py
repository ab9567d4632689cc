"""Follows each intervention to its verdict, and says which trials have failed."""

import math
from typing import NamedTuple

from autopilot.core.detectors.base import Detector, RunStats
from autopilot.core.outcomes import PendingOutcome
from autopilot.core.records import Finding, Observation, Verdict

_OLDER_WEIGHTS_TOO = "older weights did no better, so the cause is in the data or the loss"


class Judged(NamedTuple):
    """An intervention that has got its verdict."""

    pending: PendingOutcome
    verdict: Verdict
    message: str
    undo: bool = False  # it was a trial and it failed


class OutcomeTracker:
    """The interventions that await their verdict."""

    def __init__(self, stats: RunStats) -> None:
        self.pending: list[PendingOutcome] = []
        self._stats = stats

    @property
    def trial(self) -> PendingOutcome | None:
        """The one intervention that can still be undone."""
        return next((pending for pending in self.pending if pending.before_trial), None)

    def supersede(self, new: PendingOutcome, message: str) -> list[Judged]:
        """Closes the interventions that the need for `new` shows not to have held."""
        failed = [
            old
            for old in self.pending
            if (old.detector == new.detector and not old.waiting)
            or (old.rolled_back and new.rolled_back)
        ]
        judged = [self._close(old, "recurred", message) for old in failed]
        if new.before_trial and (earlier := self.trial):  # only one state is kept to go back to
            earlier.before_trial = None
        return judged

    def concerns_trial(self, detector: Detector, finding: Finding, seen: Observation) -> bool:
        """Whether the open trial answers this finding, so that no policy should."""
        trial = self.trial
        if trial is None:
            return False
        if trial.wants_progress:
            return bool(finding.lasting) or detector.wants_progress
        if trial.waiting and (detector.suspicious or trial.detector == finding.detector):
            return True
        if trial.waiting and finding.lasting and not detector.blocks_update:
            return True  # another rollback would restore the same weights
        return self._in_vain(trial, finding, seen)

    def answer(self, detector: Detector, finding: Finding, seen: Observation) -> Judged | None:
        """Ends the trial if a finding that concerns it shows that it has failed."""
        trial = self.trial
        assert trial is not None
        if trial.wants_progress:
            return self._end_trial(trial, "worse", finding.message) if finding.lasting else None
        other = finding.detector != trial.detector and not detector.blocks_update
        if trial.waiting and (detector.suspicious or (finding.lasting and other)):
            return None
        return self.give_in(trial)

    def give_in(self, trial: PendingOutcome) -> Judged:
        return self._end_trial(trial, "no_effect", _OLDER_WEIGHTS_TOO)

    def follow(self, seen: Observation, skipped: bool) -> list[Judged]:
        """Adds a step to each pending outcome, and judges those whose time is up."""
        judged = []
        for pending in self.pending[:]:
            if pending.step == seen.step and not pending.retries_step:
                continue
            if pending.waiting:
                if skipped:
                    continue
                pending.until += seen.step - pending.step - 1
            pending.add(math.nan if skipped else seen.metrics.get("loss", math.nan))
            if seen.step >= pending.until + pending.discarded:
                judged.append(self._end_trial(pending, *pending.verdict()))
        return judged

    def action_failed(self, decision: int, error: str) -> list[Judged]:
        failed = [pending for pending in self.pending if pending.decision == decision]
        return [self._close(pending, "no_effect", error) for pending in failed]

    def finish(self) -> list[Judged]:
        """Judges what the end of the run cut short, where at least one step has followed it."""
        followed = [pending for pending in self.pending if pending.steps]
        return [self._close(pending, *pending.verdict()) for pending in followed]

    def _in_vain(self, trial: PendingOutcome, finding: Finding, seen: Observation) -> bool:
        loss_stats = self._stats.loss_stats
        rate_is_suspect = (
            self._stats.lr.recent_jump > 1
            or seen.metrics.get("lr", math.nan) > 1.5 * trial.proven_rate
            or (loss_stats.startup.overshot and not loss_stats.learned)
        )
        return bool(finding.lasting) and trial.never_helped and not rate_is_suspect

    def _close(self, pending: PendingOutcome, verdict: Verdict, message: str) -> Judged:
        self.pending.remove(pending)
        return Judged(pending, verdict, message)

    def _end_trial(self, pending: PendingOutcome, verdict: Verdict, message: str) -> Judged:
        judged = self._close(pending, verdict, message)
        failed = verdict == "worse" if pending.undo_only_if_worse else verdict != "recovered"
        return judged._replace(undo=failed and pending.before_trial is not None)
