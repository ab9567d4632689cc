"""What a detector is."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from autopilot.core import settings as base
from autopilot.core.loss_stats import LossStats
from autopilot.core.lr_tracker import LrTracker
from autopilot.core.records import Finding, Observation
from autopilot.core.registry import DETECTORS
from autopilot.core.stateful import Stateful

_LEAP = 15.0  # more than a stair of most warm-ups


@dataclass(slots=True)
class RunStats:
    """What every detector may read about the run, up to the step before the one it is shown."""

    loss_stats: LossStats
    schedule: LrTracker

    @property
    def rate_was_working(self) -> bool:
        """The latest leap in the rate was no part of getting started."""
        before, jump = self.schedule.rate_before, self.schedule.last_jump
        return self.loss_stats.learned or self.loss_stats.startup.spoils(before, before * jump)

    @property
    def leniency(self) -> float:
        """Scales how large a rise must be: less after a working rate has leapt."""
        return 0.4 if self.schedule.recent_jump > _LEAP and self.rate_was_working else 1.0

    @property
    def familiar(self) -> float:
        """A loss that is no fault, since the run was there before a stretch of easy data."""
        return self.loss_stats.familiar if self.schedule.recent_jump == 1 else -math.inf

    def onset(self, step: int, unprovoked: bool) -> int:
        """A run that blows itself up before it has learned loses nothing by starting again."""
        return step if self.loss_stats.learned or unprovoked else 1


class Detector(Stateful):
    """Looks at observations and says when something is wrong.

    Keep it pure (no clock, file or randomness), so that a replay finds the same. Attributes are
    its state: they go back with a rollback, and those made of numbers, strings, lists, deques and
    dicts survive a restart.
    """

    class Settings(base.Settings):
        pass

    name: ClassVar[str]
    # The kinds of observation that it is shown. `block` is the step that completes a `Block`.
    sees: ClassVar[tuple[str, ...]] = ("step",)
    evidence: ClassVar[tuple[str, ...]] = ()  # the keys that a policy's `if` can test
    fatal: ClassVar[bool] = False  # training cannot go on past it
    wants_progress: ClassVar[bool] = False  # a cure must lower the loss, not merely restore it
    rewinds: ClassVar[bool] = True
    priority: ClassVar[int] = 100  # lower looks first; a withheld update is hidden from the rest

    constants = ("settings", "run")
    suspicious = False  # set while a fault may be building, so that no snapshot is taken

    def __init__(self, settings: Any, run: RunStats) -> None:
        self.settings = settings
        self.run = run
        self.suspicious = False
        self.reset()

    def reset(self) -> None:
        """Sets the state to that of a new run."""

    def check(self, seen: Observation) -> Finding | None:
        raise NotImplementedError

    def watches(self) -> tuple[str, ...]:
        """The user's metrics that it reads. Only these are shared between ranks."""
        return ()

    def found(
        self,
        seen: Observation,
        message: str,
        *advice: str,
        onset: int | None = None,
        **evidence: Any,
    ) -> Finding:
        advice = tuple(filter(None, advice))
        return Finding(self.name, seen.step, message, evidence, list(advice), onset)

    @staticmethod
    def _table() -> dict[str, Any]:
        return DETECTORS
