"""The live run as actions see it, and the snapshots that they go back to."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from autopilot.core.config.model import Config
from autopilot.core.errors import AutopilotError
from autopilot.training.distributed.ranks import Ranks
from autopilot.training.memory import host_free
from autopilot.training.objects import TrainingObjects
from autopilot.training.snapshot_store import Key, SnapshotInterval, SnapshotStore
from autopilot.training.train_state import TrainState, Tree


class LiveRun:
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
        self.learned = TrainState(objects)
        megabytes = config.snapshots.memory_mb
        budget = host_free() / 4 / ranks.on_this_machine if megabytes is None else megabytes * 2**20
        self.store = SnapshotStore(budget, run_dir / "snapshots" / f"rank-{ranks.rank}", warn)
        self.snapshot_interval = SnapshotInterval(config.snapshots.every_steps)
        self.checkpoint_wanted = False
        self.exit_code: int | None = None
        actions = [action for policy in config.policies for action in policy.do]
        self._with_schedule = any(getattr(action, "rewind_schedule", False) for action in actions)
        # A spent ladder ends on the last good weights, so those detectors need snapshots too.
        self.rolls_back = config.uses("rollback") or any(map(config.guards, ("nan", "divergence")))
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

    def snapshot(self, key: Key, view: Tree | None = None) -> None:
        if self._copies:
            self.snapshot_interval.start()
            schedule = {"schedule": self.learned.schedule()} if self._with_schedule else {}
            self.snapshot_interval.stop(
                self.store.put(key, (view or self.learned.view()) | schedule)
            )

    def first_snapshot(self, step: int) -> bool:
        """False where the state is not finite, so that there is nothing to go back to."""
        if not self.rolls_back or self.learned.damage():
            return False
        self.snapshot(step)
        self._versions = self._weight_versions()
        return True

    def before_first_update(self, step: int) -> None:
        """Weights that were loaded after `wrap` must not be rolled back to what they replaced."""
        versions, self._versions = self._versions, None
        if versions is None:
            return
        self.learned.refresh()
        if versions != self._weight_versions() and not self.learned.damaged_buffer():
            self.learned.buffers.refresh()
        if not self.learned.damage():  # whatever the versions say: `.data` changes none
            self.snapshot(step)

    def follow_unfreezing(self) -> None:
        if new := self.learned.refresh():
            self.store.extend(new)

    def keep_best(self) -> None:
        if self._copies:
            self.store.put("best", self.learned.weights())

    def restore(self, step: int, rewind_schedule: bool) -> None:
        held = [held for held in self.store.steps if held <= step]
        if not held:
            raise AutopilotError(f"the snapshot of step {step} could not be kept")
        if held[-1] != step:
            self._warn(f"the snapshot of step {step} was not kept, so step {held[-1]} is used")
        saved = self.store.get(held[-1])
        self.learned.load(saved)
        if rewind_schedule and "schedule" in saved:
            self.learned.load_schedule(saved["schedule"])

    def restore_best(self) -> None:
        if "best" in self.store:
            self.learned.load(self.store.get("best"))

    def undo_trial(self) -> None:
        if "trial" not in self.store:
            raise AutopilotError("the state from before the trial could not be kept")
        self.learned.load(self.store.get("trial"))

    def set_loss_scale(self, scale: float | None) -> None:
        scaler = self._objects.scaler
        if scaler is not None and scaler._scale is not None and scaler._growth_tracker is not None:
            scaler._scale.fill_(scale or max(scaler._init_scale, 1.0))
            scaler._growth_tracker.zero_()

    def request_checkpoint(self) -> None:
        self.checkpoint_wanted = True

    def restart(self, exit_code: int) -> None:
        self.exit_code = exit_code

    def _weight_versions(self) -> list[int]:
        lazy = torch.nn.parameter.is_lazy
        return [-1 if lazy(p) else p._version for p in self._objects.model.parameters()]
