"""Judges each intervention by the loss that follows it, and says which trials have failed."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from autopilot.config.policy import Trial
from autopilot.engine.baseline import WINDOW, LossStats, median, moments
from autopilot.engine.overrides import Overrides
from autopilot.engine.serialization import Stored
from autopilot.engine.snapshot_index import DetectorMemory
from autopilot.records import Decision, Finding, Observation, Verdict

_WATCH_STEPS = 50
_SAMPLE = 50  # the most losses that a verdict looks at


@dataclass(slots=True)
class BeforeTrial(Stored):
    """The engine as it was before a trial, for undoing it."""

    step: int
    detectors: DetectorMemory
    overrides: Overrides
    rollbacks: int


@dataclass(slots=True)
class PendingOutcome(Stored):
    """An intervention that awaits its verdict."""

    decision: int
    detector: str
    step: int
    until: int
    wants_progress: bool
    retries_step: bool  # its own step is attempted again, so that step counts too
    before: float  # the loss when it acted
    normal: float  # the loss of the healthy run before that
    noise: float
    gain: float
    height: float = math.nan  # how far the loss had risen, where that is the fault
    rolled_back: bool = False
    discarded: int = 0  # steps that must be learned again before a verdict is fair
    before_trial: BeforeTrial | None = None
    undo_only_if_worse: bool = False  # else a trial that has no effect is undone too
    losses: list[float] = field(default_factory=list)
    steps: int = 0
    sign: float = 1.0  # as in `LossStats`

    @classmethod
    def begin(
        cls,
        decision: Decision,
        finding: Finding,
        seen: Observation,
        loss_stats: LossStats,
        wants_progress: bool,
        trial: Trial | None,
    ) -> "PendingOutcome":
        recent, noise, _ = moments(loss_stats.losses)
        if loss_stats.windows:  # small gains need a steadier level to be measured from
            windows = loss_stats.windows[-3 if wants_progress else -1 :]
            recent, noise = moments([window.mean for window in windows])[0], windows[-1].spread
        loss = seen.minimized_loss
        return cls(
            decision.id,
            decision.detector,
            seen.step,
            seen.step + (trial.steps if trial else _WATCH_STEPS),
            wants_progress,
            retries_step=seen.kind == "oom",
            before=recent if wants_progress or not math.isfinite(loss) else loss,
            normal=recent if finding.normal_loss is None else finding.normal_loss,
            noise=noise if math.isfinite(noise) else 0.0,
            gain=loss_stats.gain,
            height=finding.rise,
            sign=loss_stats.sign,
        )

    def note_rollback(self, restored_step: int) -> None:
        self.rolled_back, self.discarded = True, self.step - restored_step

    def add(self, loss: float) -> None:
        self.steps += 1
        if math.isfinite(loss):
            self.losses.append(loss)
            del self.losses[: -2 * _SAMPLE]

    def verdict(self) -> tuple[Verdict, str]:
        late = self.losses[len(self.losses) // 2 :]
        if not late or not math.isfinite(self.before):
            return "recovered", f"it did not return in {self.steps} steps"
        if self.wants_progress:
            after, spread, _ = moments(late)
            chance = 2 * min(spread, self.noise) * math.sqrt(1 / len(late) + 1 / 60)
            then, now = self.sign * self.before, self.sign * after
            change = f"the loss went from {then:.4g} to {now:.4g} in {self.steps} steps"
            if self.before - after > max(chance, 0.01 * abs(self.before)):
                return "recovered", change
            worse = after - self.before > max(2 * chance, 0.1 * abs(self.before))
            return "worse" if worse else "no_effect", change
        after = median(late)
        margin = max(2 * self.noise, 0.1 * abs(self.normal), 0.1 * self.gain)
        then, now = self.sign * self.normal, self.sign * after
        words = f"the loss is {now:.4g} after {self.steps} steps; it was {then:.4g} before"
        if self.rolled_back and after > self.normal + self.height / 2:
            return "worse" if after > self.normal + self.height + margin else "no_effect", words
        if not after > self.normal + margin:
            return "recovered", words
        if after > self.before + margin:
            return "worse", words
        return "recovered" if after < (self.normal + self.before) / 2 else "no_effect", words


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

    def cut_trial_short(self) -> list[Judged]:
        """Judges a remedy for slow progress on what its trial has shown so far."""
        trial = self.trial
        if not (trial and trial.wants_progress and trial.steps):
            return []
        verdict, message = trial.verdict()
        if verdict == "recovered" and len(trial.losses) < WINDOW and not trial.undo_only_if_worse:
            verdict, message = "no_effect", f"{trial.steps} steps are too few to show a gain"
        return [self.end_trial(trial, verdict, message)]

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
