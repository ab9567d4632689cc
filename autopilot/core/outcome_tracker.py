"""Follows each intervention to its verdict, and undoes the trials that fail."""

import math
from collections.abc import Callable
from typing import Any

from autopilot.core.commands import Ruling
from autopilot.core.detector_set import DetectorSet
from autopilot.core.detectors.base import Detector
from autopilot.core.outcomes import PendingOutcome
from autopilot.core.records import Finding, Observation, Outcome, Verdict

_OLDER_WEIGHTS_TOO = "older weights did no better, so the cause is in the data or the loss"


class OutcomeTracker:
    """`undo` takes the engine back to what a trial's `Watch.undo` holds."""

    def __init__(self, panel: DetectorSet, undo: Callable[[dict[str, Any]], None]) -> None:
        self.watches: list[PendingOutcome] = []
        self._panel = panel
        self._undo = undo

    @property
    def trial(self) -> PendingOutcome | None:
        return next((watch for watch in self.watches if watch.undo), None)

    def make_way(self, new: PendingOutcome, seen: Observation, message: str) -> list[Ruling]:
        """Closes the interventions that `new` shows not to have held."""
        failed = [
            old
            for old in self.watches
            if (old.detector == new.detector and not old.waiting)
            or (old.rolled_back and new.rolled_back)
        ]
        rulings = [self._close(old, seen, "recurred", message) for old in failed]
        if new.undo and (earlier := self.trial):  # only one state is kept to go back to
            earlier.undo = None
        return rulings

    def claims(
        self, detector: Detector, finding: Finding, seen: Observation
    ) -> list[Ruling] | None:
        """What follows from a finding that is a trial's business, or None if it is the ladder's."""
        trial = self.trial
        if trial is None:
            return None
        if not trial.wants_progress:
            if trial.waiting and detector.suspicious:  # see `doubted`
                return []
            lasting = finding.evidence.get("lasting")
            if trial.waiting and lasting and finding.detector not in (trial.detector, "nan"):
                return []  # another rollback would restore the same weights
            # A detector that is never just suspicious goes on to skip the updates itself.
            same = trial.waiting and trial.detector == finding.detector
            in_vain = same or (
                lasting and trial.never_helped and not self._rate_is_suspect(trial, seen)
            )
            return [self.give_in(trial, seen)] if in_vain else None
        if finding.evidence.get("lasting"):
            return [self._end_trial(trial, seen, "worse", finding.message)]
        return [] if detector.wants_progress else None

    def doubted(self) -> PendingOutcome | None:
        """The rollback on trial, if the weights that it restored are under suspicion too."""
        trial = self.trial
        return trial if trial and trial.waiting and self._panel.suspicious() else None

    def give_in(self, trial: PendingOutcome, seen: Observation) -> Ruling:
        return self._end_trial(trial, seen, "no_effect", _OLDER_WEIGHTS_TOO)

    def follow(self, seen: Observation, withheld: bool) -> list[Ruling]:
        rulings = []
        for watch in self.watches[:]:
            if watch.step == seen.step and watch.detector != "oom":  # that one retries its step
                continue
            if watch.waiting:
                if withheld:
                    continue
                watch.until += seen.step - watch.step - 1
            watch.add(math.nan if withheld else seen.metrics.get("loss", math.nan))
            if seen.step >= watch.until + watch.discarded:
                close = self._end_trial if watch.undo else self._close
                rulings.append(close(watch, seen, *watch.verdict()))
        return rulings

    def action_failed(self, seen: Observation) -> list[Ruling]:
        failed = [watch for watch in self.watches if watch.decision == seen.facts["decision"]]
        return [self._close(watch, seen, "no_effect", seen.facts["error"]) for watch in failed]

    def finish(self, seen: Observation) -> list[Ruling]:
        """Verdicts on what the end of the run cut short, where there is something to go on."""
        judged = [watch for watch in self.watches if watch.steps]
        return [self._close(watch, seen, *watch.verdict()) for watch in judged]

    def _rate_is_suspect(self, trial: PendingOutcome, seen: Observation) -> bool:
        """Then a few updates are enough to bring the fault back."""
        loss_stats = self._panel.loss_stats
        return (
            self._panel.schedule.recent_jump > 1
            or seen.metrics.get("lr", math.nan) > 1.5 * trial.proven_rate
            or (loss_stats.startup.overshot and not loss_stats.learned)
        )

    def _close(
        self, watch: PendingOutcome, seen: Observation, verdict: Verdict, words: str
    ) -> Ruling:
        self.watches.remove(watch)
        return Ruling(Outcome(watch.decision, seen.step, verdict, words, time=seen.time))

    def _end_trial(
        self, watch: PendingOutcome, seen: Observation, verdict: Verdict, words: str
    ) -> Ruling:
        if verdict == "recovered" or watch.undo is None:
            return self._close(watch, seen, verdict, words)
        self.watches.remove(watch)
        self._undo(watch.undo)
        words += "; the intervention was undone"
        outcome = Outcome(watch.decision, seen.step, verdict, words, watch.undo["step"], seen.time)
        return Ruling(outcome, withhold=True)
