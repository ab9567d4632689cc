"""Judges an intervention by the loss that follows it."""

import math
from dataclasses import dataclass, field
from typing import Any

from autopilot.core.loss_stats import LossStats, median, moments
from autopilot.core.records import Decision, Observation, Verdict

_WATCH_STEPS = 50
_SAMPLE = 50  # the most losses that a verdict looks at
_FIRST_FEW = 7


@dataclass(slots=True)
class PendingOutcome:
    """An intervention that awaits its verdict."""

    decision: int
    detector: str
    step: int
    until: int
    wants_progress: bool
    before: float  # the loss when it acted
    normal: float  # the loss of the healthy run before that
    noise: float
    gain: float
    height: float = math.nan  # how far the loss had risen, where that is the fault
    rolled_back: bool = False
    proven_rate: float = math.nan  # the highest that the restored weights were trained at
    discarded: int = 0  # steps that must be learned again before a verdict is fair
    undo: dict[str, Any] | None = None  # in a trial, the engine as it was
    losses: list[float] = field(default_factory=list)
    steps: int = 0

    @classmethod
    def begin(
        cls,
        decision: Decision,
        seen: Observation,
        loss_stats: LossStats,
        wants_progress: bool,
        steps: int | None,
    ) -> "PendingOutcome":
        recent, noise, _ = moments(loss_stats.losses)
        if loss_stats.blocks:  # small gains need a steadier level to be measured from
            recent = moments(
                [block.mean for block in loss_stats.blocks[-3 if wants_progress else -1 :]]
            )[0]
            noise = loss_stats.blocks[-1].spread
        level, height = decision.evidence.get("level"), decision.evidence.get("height")
        loss = seen.metrics.get("loss", math.nan)
        return cls(
            decision.id,
            decision.detector,
            seen.step,
            seen.step + (steps or _WATCH_STEPS),
            wants_progress,
            before=recent if wants_progress or not math.isfinite(loss) else loss,
            normal=level if isinstance(level, float) else recent,
            noise=noise if math.isfinite(noise) else 0.0,
            gain=loss_stats.gain,
            height=height if isinstance(height, float) else math.nan,
        )

    @property
    def waiting(self) -> bool:
        """It is a rollback on trial, and no update has been applied since."""
        return self.rolled_back and self.undo is not None and not self.steps

    @property
    def never_helped(self) -> bool:
        """The restored weights had the risen loss too, before updates could have brought it."""
        if not self.rolled_back or self.steps > 2 * _SAMPLE:
            return False
        rises = [loss - self.normal for loss in self.losses[:_FIRST_FEW]]
        halfway = self.height / 2
        if self.normal > 0 and self.height > 0:  # a higher loss is noisier, so go by ratios
            halfway = math.sqrt(self.normal * (self.normal + self.height)) - self.normal
        return median(rises) > halfway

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
            change = f"the loss went from {self.before:.4g} to {after:.4g} in {self.steps} steps"
            if self.before - after > max(chance, 0.01 * abs(self.before)):
                return "recovered", change
            worse = after - self.before > max(2 * chance, 0.1 * abs(self.before))
            return "worse" if worse else "no_effect", change
        after = median(late)
        margin = max(2 * self.noise, 0.1 * abs(self.normal), 0.1 * self.gain)
        words = f"the loss is {after:.4g} after {self.steps} steps; it was {self.normal:.4g} before"
        if self.rolled_back and after > self.normal + self.height / 2:
            return "worse" if after > self.normal + self.height + margin else "no_effect", words
        if not after > self.normal + margin:
            return "recovered", words
        if after > self.before + margin:
            return "worse", words
        return "recovered" if after < (self.normal + self.before) / 2 else "no_effect", words
