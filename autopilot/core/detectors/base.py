"""The base class of detectors, and the statistics that they share."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from autopilot.core import settings as base
from autopilot.core.loss_stats import LossStats
from autopilot.core.lr_tracker import LrTracker
from autopilot.core.records import Finding, Observation
from autopilot.core.stateful import Stateful

_LEAP = 15.0  # more than a stair of most warm-ups


@dataclass(slots=True)
class RunStats:
    """What every detector may read about the run, up to the step before the one it is shown."""

    loss_stats: LossStats
    lr: LrTracker

    @property
    def rate_was_working(self) -> bool:
        """The latest leap in the rate was no part of getting started."""
        before, jump = self.lr.rate_before, self.lr.last_jump
        return self.loss_stats.learned or self.loss_stats.startup.spoils(before, before * jump)

    @property
    def leniency(self) -> float:
        """Scales how large a rise must be: less after a working rate has leapt."""
        return 0.4 if self.lr.recent_jump > _LEAP and self.rate_was_working else 1.0

    @property
    def familiar(self) -> float:
        """A loss that is no fault, since the run was there before a stretch of easy data."""
        return self.loss_stats.familiar if self.lr.recent_jump == 1 else -math.inf

    def onset(self, step: int, unprovoked: bool) -> int:
        """A run that blows itself up before it has learned loses nothing by starting again."""
        return step if self.loss_stats.learned or unprovoked else 1


class Detector(Stateful):
    """A rule that reads observations and reports when something is wrong.

    It changes nothing but its own attributes. Keep it pure (no clock, file or randomness), so that
    a replay finds the same. Its attributes are its state: they go back with a rollback, and those
    made of numbers, strings and Python's containers survive a resume.
    """

    class Settings(base.Settings):
        pass

    name: ClassVar[str]
    # The kinds of observation that it is shown. `window` is the step that completes a `Window`,
    # and `sample` one on which memory or activations were sampled.
    sees: ClassVar[tuple[str, ...]] = ("step",)
    evidence: ClassVar[tuple[str, ...]] = ()  # the keys that a policy's `if` can test
    fatal: ClassVar[bool] = False  # when its policies are spent, the run stops
    blocks_update: ClassVar[bool] = False  # whatever the policy, the update is not applied
    wants_progress: ClassVar[bool] = False  # a cure must lower the loss, not merely restore it
    rewinds: ClassVar[bool] = True  # its state goes back with a rollback
    priority: ClassVar[int] = 100  # lower looks first; a skipped update is hidden from the rest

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
        """Returns what is wrong, as `self.found(...)` builds it, or None."""
        raise NotImplementedError

    def watches(self) -> tuple[str, ...]:
        """The user's metrics that it reads. Only these are shared between ranks."""
        return ()

    def found(self, seen: Observation, message: str, *advice: str, **evidence: Any) -> Finding:
        """A finding about `seen`, with every evidence key kept as given.

        Only `onset` also has a meaning: as a step, it sends a rollback to before that step.
        """
        onset = evidence.get("onset")
        step = onset if type(onset) is int else None
        return self._finding(seen, message, *advice, evidence=evidence, onset=step)

    def _finding(
        self, seen: Observation, message: str, *advice: str, evidence: dict[str, Any], **typed: Any
    ) -> Finding:
        """For built-in detectors, which also set the `typed` fields of a `Finding`."""
        return Finding(self.name, seen.step, message, evidence, list(filter(None, advice)), **typed)
