"""The parts that make up an engine's state, and their conversion to and from the stored form."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from autopilot.config.model import Config
from autopilot.engine.baseline import LossStats
from autopilot.engine.blame import Investigation
from autopilot.engine.detector_set import DetectorSet
from autopilot.engine.detectors.base import RunStats
from autopilot.engine.lr_tracker import LrTracker
from autopilot.engine.outcomes import BeforeTrial, OutcomeTracker, PendingOutcome
from autopilot.engine.overrides import Overrides
from autopilot.engine.rules import RULES_REVISION
from autopilot.engine.run_state import RunState
from autopilot.engine.snapshots import DetectorMemory, SnapshotEntry, SnapshotIndex, SnapshotKey
from autopilot.engine.stored_state import (
    STATE_FORMAT,
    StoredDetectors,
    StoredOverrides,
    StoredSnapshot,
    StoredState,
    read_state,
)

_PENDING_FIELDS = {field.name for field in fields(PendingOutcome)}


@dataclass(slots=True)
class EngineState:
    """Everything that an engine knows."""

    run: RunState
    overrides: Overrides
    stats: RunStats
    detectors: DetectorSet
    snapshots: SnapshotIndex
    outcomes: OutcomeTracker
    investigation: Investigation | None = None

    @classmethod
    def new(cls, config: Config, setup: dict[str, Any]) -> "EngineState":
        stats = RunStats(LossStats(setup), LrTracker())
        detectors = DetectorSet(config, stats)
        snapshots = SnapshotIndex(config.snapshots.keep, config.snapshots.trust_after)
        if setup.get("snapshot"):
            snapshots.restart(SnapshotEntry(0, detectors.memory()))
        overrides = Overrides(config.clip_norm)
        return cls(RunState(), overrides, stats, detectors, snapshots, OutcomeTracker())

    def snapshot_entry(self, step: int) -> SnapshotEntry:
        """Describes the present state, as that after `step` updates."""
        stats = self.stats.loss_stats
        return SnapshotEntry(step, self.detectors.memory(), 0, stats.kept, stats.level)

    def rewind_to(self, step: int, memory: DetectorMemory) -> None:
        """Forgets what was learned after `step`, as the weights are about to."""
        self.snapshots.forget_after(step)
        self.detectors.recall(memory)
        self.investigation = None


def store(state: EngineState, warn: Callable[[str], None]) -> StoredState:
    detectors = state.detectors

    def store_pending(pending: PendingOutcome) -> dict[str, Any]:
        stored = {name: getattr(pending, name) for name in sorted(_PENDING_FIELDS)}
        if before := pending.before_trial:
            memory = detectors.store(before.memory, warn).model_dump()
            overrides = before.overrides.model_dump()
            stored["before_trial"] = [before.step, memory, overrides, before.rollbacks]
        return stored

    return StoredState(
        format=STATE_FORMAT,
        rules=RULES_REVISION,
        overrides=state.overrides.store(),
        progress=state.run.store(),
        lr_history=state.stats.lr.store(),
        policy_usage={name: chain.store() for name, chain in detectors.chains.items()},
        detectors=detectors.store(detectors.memory(everything=True), warn),
        snapshots=[
            StoredSnapshot(
                step=entry.step,
                trusted_at=entry.trusted_at,
                updates=entry.updates,
                loss=entry.loss,
                detectors=detectors.store(entry.memory, warn),
            )
            for entry in state.snapshots.entries
        ],
        snapshot_before_shift=state.snapshots.shift_step,
        cache={
            "pending": [store_pending(pending) for pending in state.outcomes.pending],
            "investigation": state.investigation and asdict(state.investigation),
        },
    )


def load(state: EngineState, config: Config, saved: dict[str, Any]) -> bool:
    """Raises StateError where `saved` is damaged. Returns whether its cache could be used."""
    stored = read_state(saved)
    # New detectors supply whatever the stored state does not.
    blank = EngineState.new(config, state.stats.loss_stats.setup).detectors
    pending = stored.cache.get("pending", [])
    with_cache = (
        stored.rules == RULES_REVISION
        and blank.fits(stored.detectors.cache)
        and all(each.keys() == _PENDING_FIELDS for each in pending)
    )

    def read_pending(values: dict[str, Any]) -> PendingOutcome:
        read = PendingOutcome(**values)
        if values["before_trial"]:
            step, detectors, overrides, rollbacks = values["before_trial"]
            memory = blank.read(StoredDetectors.model_validate(detectors), with_cache)
            overrides = StoredOverrides.model_validate(overrides)
            read.before_trial = BeforeTrial(step, memory, overrides, rollbacks)
        return replace(read, losses=list(read.losses))

    state.overrides.load(stored.overrides)
    state.run.load(stored.progress)
    state.stats.lr.load(stored.lr_history)
    for name, chain in state.detectors.chains.items():
        if name in stored.policy_usage:
            chain.load(stored.policy_usage[name])
    state.detectors.recall(blank.read(stored.detectors, with_cache))
    state.outcomes.pending = [read_pending(each) for each in pending] if with_cache else []
    state.snapshots.entries = [
        SnapshotEntry(
            each.step,
            blank.read(each.detectors, with_cache),
            each.trusted_at,
            each.updates,
            each.loss,
        )
        for each in stored.snapshots
    ]
    state.snapshots.shift_step = stored.snapshot_before_shift
    state.investigation = None
    if with_cache and (values := stored.cache["investigation"]):
        state.investigation = Investigation.from_dict(values)
    named: dict[SnapshotKey, Any] = {
        "best": state.run.best_step is not None,
        "trial": state.outcomes.trial,
    }
    state.snapshots.named = {key for key, exists in named.items() if exists}
    return with_cache


def keep_snapshots(state: EngineState, held: set[SnapshotKey]) -> None:
    """Makes the index list exactly the snapshots that came through a resume."""
    known = {entry.step: entry for entry in state.snapshots.entries}
    state.snapshots.entries = [
        known.get(step) or state.snapshot_entry(step)
        for step in sorted(key for key in held if isinstance(key, int))
    ]
    state.snapshots.named &= held
    if state.investigation and state.investigation.snapshot not in held:
        state.investigation = None
    if "trial" not in held and (trial := state.outcomes.trial):
        trial.before_trial = None
    if "best" not in held:
        state.run.forget_best()
