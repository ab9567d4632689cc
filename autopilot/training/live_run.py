"""The live run as actions see it: the user's objects, and the snapshots of their state."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch

from autopilot.core.config.model import Config
from autopilot.core.errors import AutopilotError
from autopilot.torch_utils import compat
from autopilot.training.distributed.ranks import Ranks
from autopilot.training.host_copy import host_copy
from autopilot.training.memory import host_free
from autopilot.training.objects import TrainingObjects
from autopilot.training.snapshot_store import Key, SnapshotInterval, SnapshotStore
from autopilot.training.train_state import TrainState, Tree

_NAMES: dict[Key, str] = {"best": "the best weights", "trial": "the state from before the trial"}
_RETRY_STEPS = 5  # at least, after a state that could not become a snapshot


class LiveRun:
    """Saves and restores snapshots, and holds what actions have asked of the loop.

    A snapshot's key is the step that it was taken after, or "best" (the weights of the best
    validation), or "trial" (the state from before an action that may be undone).
    """

    def __init__(
        self,
        objects: TrainingObjects,
        ranks: Ranks,
        config: Config,
        run_dir: Path,
        warn: Callable[[str], None],
    ) -> None:
        self._objects = objects
        self._warn = warn
        self.train_state = TrainState(objects, warn)
        megabytes = config.snapshots.memory_mb
        budget = host_free() / 4 / ranks.on_this_machine if megabytes is None else megabytes * 2**20
        self.store = SnapshotStore(budget, run_dir / "snapshots" / f"rank-{ranks.rank}", warn)
        self._interval = SnapshotInterval(config.snapshots.every_steps)
        self._first_due = self._interval.due_at
        self.checkpoint_wanted = False
        self.exit_code: int | None = None
        actions = [action for policy in config.policies for action in policy.do]
        self._with_schedule = any(getattr(action, "rewind_schedule", False) for action in actions)
        # Giving up restores the last good weights, so those detectors need snapshots too.
        self._rolls_back = config.uses("rollback") or any(map(config.guards, ("nan", "divergence")))
        self._copies = not config.dry_run
        self._versions: list[int] | None = None

    @property
    def model(self) -> Any:
        return self._objects.model

    @property
    def optimizer(self) -> Any:
        return self._objects.optimizer

    @property
    def scheduler(self) -> Any:
        return self._objects.scheduler

    @property
    def next_snapshot_step(self) -> int:
        """The update at whose start the state is next considered for a snapshot."""
        return self._interval.due_at

    def has(self, key: Key) -> bool:
        return key in self.store

    def save(self, key: Key) -> None:
        """Takes a snapshot of the state as the last update left it. A dry run copies nothing."""
        if not self._copies:
            return
        if key == "best":
            self.store.put(key, self.train_state.weights())
            return
        self._interval.start()
        schedule = {"schedule": self.train_state.schedule()} if self._with_schedule else {}
        self._interval.stop(self.store.put(key, self.train_state.view() | schedule))

    def restore(self, key: Key, rewind_schedule: bool = False) -> None:
        """Loads a snapshot. For a step that was not kept, the newest one before it is used."""
        if key not in self.store:
            name = _NAMES.get(key, f"the snapshot of step {key}")
            earlier = [step for step in self.store.steps if isinstance(key, int) and step < key]
            if not earlier:
                raise AutopilotError(f"{name} could not be kept")
            key = earlier[-1]
            self._warn(f"{name} was not kept, so step {key} is used")
        saved = self.store.get(key)
        self.train_state.load(saved)
        if rewind_schedule and "schedule" in saved:
            self.train_state.load_schedule(saved["schedule"])

    def retain(self, keys: Collection[Key]) -> None:
        """Frees every other snapshot."""
        self.store.retain(key for key in keys if isinstance(key, int))
        if "trial" not in keys:
            self.store.drop("trial")

    def forget_snapshots(self, step: int) -> None:
        """Frees them all, for a run that goes on from other weights at `step`."""
        self.retain(())
        self.store.drop("best")
        self._interval.due_at = step + self._first_due

    def absorb(self, other: "LiveRun") -> None:
        """Adds to every snapshot what `other`, whose optimizer has joined this run, began with."""
        self.train_state.refresh()
        if not other.store.steps:
            return
        theirs = other.store.get(other.store.steps[0])
        keys: list[Key] = [*self.store.steps, "trial"]
        for key in filter(self.has, keys):
            ours = self.store.get(key)
            joint = {
                part: theirs[part] | ours[part] for part in ("weights", "optimizer", "objects")
            }
            joint |= {"groups": ours["groups"] + theirs["groups"], "delegates": {}}
            self.store.put(key, host_copy(ours | joint))  # the store reuses the old one's memory

    def save_first(self, step: int) -> bool:
        """Takes the snapshot at `wrap`. Returns False where the state is not finite."""
        if not self._rolls_back or self.train_state.damage():
            return False
        self.save(step)
        self._versions = self._weight_versions()
        return True

    def retake_first(self, step: int) -> None:
        """Takes it again at the first update, since weights may have been loaded after `wrap`."""
        versions, self._versions = self._versions, None
        if versions is None:
            return
        self.train_state.refresh()
        if versions != self._weight_versions() and not self.train_state.damaged_buffer():
            self.train_state.buffers.refresh()
        if not self.train_state.damage():  # whatever the versions say: `.data` changes none
            self.save(step)

    def snapshot_candidate(self, step: int) -> Tree | None:
        """References to the state before update `step`, where a snapshot is due."""
        due = step >= self._interval.due_at and self._rolls_back
        return self.train_state.view() if due else None

    def affordable_interval(self, step: int, step_seconds: float) -> int:
        """How many steps apart snapshots must be to take only a small share of the time."""
        return self._interval.interval(step, step_seconds)

    def schedule_snapshot(self, step: int) -> None:
        self._interval.due_at = step

    def schedule_next_snapshot(self, step: int, interval: int, taken: bool) -> None:
        """After a candidate at `step`. One that was turned down is tried again sooner."""
        wait = interval if taken else min(interval, max(_RETRY_STEPS, interval // 5))
        self._interval.due_at = step + wait

    def follow_unfreezing(self) -> None:
        """Adds parameters that have only now begun to train to every snapshot."""
        if new := self.train_state.refresh():
            self.store.extend(new)

    def keep_buffers(self) -> None:
        """Accepts what the forward passes since the last update did to the model's buffers."""
        self.train_state.buffers.keep()

    def revert_buffers(self) -> None:
        """Undoes what the forward passes since the last update did to the model's buffers."""
        self.train_state.buffers.restore()

    def set_loss_scale(self, scale: float | None) -> None:
        scaler = self._objects.scaler
        if scaler is None:
            return
        live, growth = compat.loss_scale(scaler), compat.growth_tracker(scaler)
        if live is not None and growth is not None:
            live.fill_(scale or max(compat.initial_loss_scale(scaler), 1.0))
            growth.zero_()

    def request_checkpoint(self) -> None:
        self.checkpoint_wanted = True

    def restart(self, exit_code: int) -> None:
        self.exit_code = exit_code

    def _weight_versions(self) -> list[int]:
        lazy = torch.nn.parameter.is_lazy
        return [-1 if lazy(p) else compat.version(p) for p in self._objects.model.parameters()]
