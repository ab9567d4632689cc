"""Judges an intervention by the loss that follows it."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from autopilot.core.config.policy import Trial
from autopilot.core.loss_stats import LossStats, median, moments
from autopilot.core.records import Decision, Finding, Observation, Verdict
from autopilot.core.snapshot_index import DetectorMemory
from autopilot.core.state import StoredOverrides

_WATCH_STEPS = 50
_SAMPLE = 50  # the most losses that a verdict looks at


class BeforeTrial(NamedTuple):
    """The engine as it was before a trial, for undoing it."""

    step: int
    memory: DetectorMemory
    overrides: StoredOverrides
    rollbacks: int


@dataclass(slots=True)
class PendingOutcome:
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
