"""Everything that an engine knows, and how that is stored in checkpoints and `start` records.

The live dataclasses are stored as they are: changing a field of a `Stored` class needs a new
`STATE_FORMAT` and a migration. Only what lies under a `cache` may change with the rules revision.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from autopilot.config.model import Config
from autopilot.config.steering import fingerprint, with_policies
from autopilot.engine.baseline import LrHistory, RunStats
from autopilot.engine.commands import Command, Warn
from autopilot.engine.investigation import Investigation
from autopilot.engine.migrations import from_format_1, from_format_2
from autopilot.engine.outcomes import OutcomeTracker, PendingOutcome
from autopilot.engine.overrides import Overrides
from autopilot.engine.policies import DetectorSet, PolicyUsage
from autopilot.engine.serialization import Stored
from autopilot.engine.snapshot_index import (
    DetectorMemory,
    SnapshotEntry,
    SnapshotIndex,
    SnapshotKey,
)
from autopilot.engine.thresholds import LEAST_SHARE, RELAPSE_STEPS
from autopilot.errors import AutopilotError

# The revision of the rules by which the engine decides. Raise it whenever the same observations
# could lead to other decisions, or an attribute that is stored under a `cache` changes. Older
# journals are then not derived again, and older states lose only their cache.
RULES_REVISION = 3
STATE_FORMAT = 3
_POLICIES_REPLACED = "the config's policies have changed, and replace those that `steer` loaded"


class StateError(AutopilotError):
    """A stored state that is damaged, or that a newer release wrote."""


@dataclass(slots=True)
class Progress(Stored):
    """The counts and verdicts of a run that a rollback does not take back."""

    decisions: int = 0
    healthy_steps: int = 0  # steps with neither a fault nor a suspicion
    healthy_steps_at_last_fault: int = 0
    rollbacks_in_a_row: int = 0  # each within `RELAPSE_STEPS` of the one before
    last_rollback_step: int = 0
    healthy_steps_at_last_rollback: int = 0
    best_step: int | None = None
    best_value: float = math.nan
    stop_reason: str | None = None
    stopped_by_operator: bool = False
    gave_up: bool = False
    muted_detectors: list[str] = field(default_factory=list)  # by `mute`, or a dry run's `stop`
    mistakes: list[str] = field(default_factory=list)  # detectors that have named one
    damaging_mistake: bool = False  # one of those blows runs up, at whatever rate
    latest_metrics: dict[str, float] = field(default_factory=dict)

    def lift_stop(self) -> None:
        self.stop_reason, self.stopped_by_operator, self.gave_up = None, False, False

    def note_validation(self, step: int, value: float, sign: float) -> bool:
        """Returns whether it is the best so far. `sign` makes lower values the better ones."""
        best = math.isfinite(value) and not sign * value >= sign * self.best_value
        if best:
            self.best_step, self.best_value = step, value
        return best

    def forget_best(self) -> None:
        self.best_step, self.best_value = None, math.nan

    def relapses(self, step: int) -> int:
        """How many rollbacks in a row have led up to a fault at `step`."""
        return self.rollbacks_in_a_row if step - self.last_rollback_step <= RELAPSE_STEPS else 0

    def note_rollback(self, step: int, counts: bool) -> bool:
        """Returns whether the fault came back, which puts the last rollback's target in doubt."""
        relapses = self.relapses(step)
        # With no healthy step since the last rollback, its target is not what is wrong.
        returned = relapses > 0 and self.healthy_steps > self.healthy_steps_at_last_rollback
        self.rollbacks_in_a_row, self.last_rollback_step = relapses + counts, step
        self.healthy_steps_at_last_rollback = self.healthy_steps
        return returned


@dataclass(slots=True)
class OperatorPolicies(Stored):
    """The policies that an operator loaded into the live run."""

    loaded: dict[str, Any]  # as in a config
    replaces: str  # a fingerprint of the configured ones; once the user edits those, theirs hold


@dataclass(slots=True)
class OpenWork(Stored):
    """The interventions that await their outcome, and any unfinished test of the weights."""

    pending: list[PendingOutcome]
    investigation: Investigation | None


@dataclass(slots=True)
class StoredState(Stored):
    """The parts of an `EngineState` that are stored."""

    format: int
    rules: int
    overrides: Overrides
    progress: Progress
    lr_history: LrHistory
    policy_usage: dict[str, PolicyUsage]
    detectors: DetectorMemory
    snapshots: list[SnapshotEntry]
    snapshot_before_shift: int | None
    operator_policies: OperatorPolicies | None
    cache: OpenWork | None


class EngineState:
    """The live state that the parts of an engine share, with the `commands` that they have made."""

    def __init__(self, config: Config, setup: dict[str, Any]) -> None:
        self.config = self._configured = config
        self.commands: list[Command] = []
        self.progress = Progress()
        self.overrides = Overrides()
        self.overrides.configure_clip(config.clip_norm)
        self.stats = RunStats(setup)
        self.detectors = DetectorSet(config, self.stats)
        self.snapshots = SnapshotIndex(config.snapshots.keep, config.snapshots.trust_after)
        self.outcomes = OutcomeTracker()
        self.investigation: Investigation | None = None
        self._operator_policies: OperatorPolicies | None = None
        if setup.get("snapshot"):
            self.snapshots.restart(self.snapshot_entry(0))

    def emit(self, *commands: Command) -> None:
        self.commands += commands

    def snapshot_entry(self, step: int) -> SnapshotEntry:
        """Describes the present state, as that after `step` updates."""
        stats = self.stats.loss_stats
        return SnapshotEntry(step, self.detectors.memory(), 0, stats.steps_kept, stats.level)

    def as_good_and_older(self, entry: SnapshotEntry) -> SnapshotEntry:
        """Damage that returns may lie in `entry`, so an older snapshot serves if it is as good."""
        older = self.snapshots.previous(entry)
        little = self.stats.loss_stats.share_of_progress(entry.loss, LEAST_SHARE)
        return older if older and older.loss < entry.loss + little else entry

    def rewind_to(self, step: int, memory: DetectorMemory) -> None:
        """Forgets what was learned after `step`, as the weights are about to."""
        self.snapshots.forget_after(step)
        self.detectors.recall(memory)
        self.investigation = None

    def use_policies(self, loaded: dict[str, Any] | None) -> None:
        """Puts an operator's policies in force, or with None the configured ones.

        The detectors' statistics carry over, and the policies' limits start again.
        """
        if loaded is not None:
            self.config = with_policies(self._configured, loaded)
            self._operator_policies = OperatorPolicies(loaded, fingerprint(self._configured))
        elif self._operator_policies:
            self.config, self._operator_policies = self._configured, None
        else:
            return
        memory = self.detectors.memory(everything=True)
        self.detectors = DetectorSet(self.config, self.stats)
        self.detectors.recall(memory)

    def dump(self, without_stop: bool = False) -> dict[str, Any]:
        """The state as JSON, but for non-finite numbers and tuples."""
        stored = StoredState(
            STATE_FORMAT,
            RULES_REVISION,
            self.overrides,
            replace(self.progress),
            self.stats.lr,
            {name: ladder.usage for name, ladder in self.detectors.ladders.items()},
            self.detectors.memory(everything=True),
            self.snapshots.entries,
            self.snapshots.shift_step,
            self._operator_policies,
            OpenWork(self.outcomes.pending, self.investigation),
        )
        if without_stop:
            stored.progress.lift_stop()
        return _dump(stored, lambda text: self.emit(Warn(text)))

    def load(self, saved: dict[str, Any]) -> bool:
        """Raises StateError where `saved` is damaged. Returns whether its cache could be used."""
        stored = read_state(saved)
        self._load_operator_policies(stored)
        work = stored.cache if self.detectors.fits(stored.detectors) else None
        if work is None:
            for memory in (stored.detectors, *(entry.detectors for entry in stored.snapshots)):
                memory.cache = {}
        self.progress, self.stats.lr = stored.progress, stored.lr_history
        self.overrides = stored.overrides
        self.overrides.configure_clip(self.config.clip_norm)
        for name, ladder in self.detectors.ladders.items():
            if name in stored.policy_usage:
                ladder.resume(stored.policy_usage[name])
        self.detectors.recall(stored.detectors)
        self.outcomes.pending = work.pending if work else []
        self.investigation = work.investigation if work else None
        self.snapshots.entries = stored.snapshots
        self.snapshots.shift_step = stored.snapshot_before_shift
        self.snapshots.named = set()
        if self.progress.best_step is not None:
            self.snapshots.named.add("best")
        if self.outcomes.trial:
            self.snapshots.named.add("trial")
        return work is not None

    def _load_operator_policies(self, stored: StoredState) -> None:
        policies = stored.operator_policies
        # Under other rules the defaults differ, so the fingerprint cannot show a user's edit.
        comparable = stored.rules == RULES_REVISION
        if policies and comparable and policies.replaces != fingerprint(self._configured):
            self.emit(Warn(_POLICIES_REPLACED))
            policies = None
        self.use_policies(policies.loaded if policies else None)

    def keep_snapshots(self, held: set[SnapshotKey]) -> None:
        """Makes the index list exactly the snapshots that came through a resume."""
        self.snapshots.entries = [
            self.snapshots.find(step) or self.snapshot_entry(step)
            for step in sorted(key for key in held if isinstance(key, int))
        ]
        self.snapshots.named &= held
        if self.investigation and self.investigation.snapshot not in held:
            self.investigation = None
        if "trial" not in held and (trial := self.outcomes.trial):
            trial.before_trial = None
        if "best" not in held:
            self.progress.forget_best()


def read_state(state: Any) -> StoredState:
    """Checks a stored state of any released format, and returns it in today's."""
    try:
        if "format" not in state:
            state = from_format_1(state)
        if state["format"] == 2:
            state = from_format_2(state)
        if state["format"] > STATE_FORMAT:
            raise StateError(
                f"autopilot's state has format {state['format']} and this release reads up to "
                f"{STATE_FORMAT}: upgrade torch-autopilot"
            )
        if state["rules"] != RULES_REVISION:
            state = state | {"cache": None}
        return _adapter().validate_python(state)
    except ValidationError as error:
        first = error.errors()[0]
        cause = first.get("ctx", {}).get("error") or first["msg"].lower()
        problem = f"{'.'.join(map(str, first['loc']))}: {cause}".removeprefix(": ")
    except KeyError as error:
        problem = f"it has no {error}"
    except (TypeError, ValueError, AttributeError) as error:
        problem = str(error)
    raise StateError(f"autopilot's stored state is damaged ({problem})")


def migrate(state: Any) -> dict[str, Any]:
    """`read_state`, as plain dicts and lists."""
    return _dump(read_state(state), lambda text: None)


def _dump(stored: StoredState, warn: Callable[[str], None]) -> dict[str, Any]:
    dumped: dict[str, Any] = _adapter().dump_python(stored, context=warn, warnings=False)
    return dumped


@cache
def _adapter() -> TypeAdapter[StoredState]:
    return TypeAdapter(StoredState)
