"""Taking snapshots of the training state, and rolling back to them."""

import re
import time
from collections.abc import Callable, Collection
from pathlib import Path

import torch

from autopilot._torch import private
from autopilot._torch.tensors import tensors_in
from autopilot.config.model import Config
from autopilot.distributed.ranks import Ranks
from autopilot.errors import AutopilotError
from autopilot.state import snapshot_plan
from autopilot.state.averages import WeightAverages
from autopilot.state.host_memory import bytes_needed, host_copy
from autopilot.state.objects import TrainingObjects
from autopilot.state.snapshot_store import Key
from autopilot.state.train_state import UNCHECKED, TrainState, Tree
from autopilot.state.trial_settings import TrialSettings

_NAMES: dict[Key, str] = {"best": "the best weights", "trial": "the state from before the trial"}


class SnapshotLost(AutopilotError):
    """A snapshot was never kept, has made way for another, or cannot be read."""


class SnapshotManager:
    """Takes and restores the snapshots of one run.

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
        on_new_weights: Callable[[], None],
    ) -> None:
        """It is a collective. `on_new_weights` is called when other weights have been loaded."""
        self.objects, self.ranks, self.warn = objects, ranks, warn
        self.train_state = TrainState(objects, warn)
        self.averages = WeightAverages(objects, self.train_state, warn)
        view = self.train_state.view()
        self.store = snapshot_plan.open_store(objects, ranks, config.snapshots, view, run_dir, warn)
        self.schedule = snapshot_plan.SnapshotSchedule(config.snapshots.every_steps)
        self.trial = TrialSettings(objects, self.store)
        self.rolls_back = config.needs_snapshots
        self.lost: list[int] = []  # steps that the engine lists and has yet to be told of
        self.follow_devices()
        self._settings, self._on_new_weights = config.snapshots, on_new_weights
        actions = [action for policy in config.policies for action in policy.do]
        self._with_schedule = any(getattr(action, "rewind_schedule", False) for action in actions)
        self._step = 0  # of the latest update to begin
        self._versions_at_wrap: list[int] | None = None
        self._promised: list[int] = []  # a first snapshot that the first update will take

    @property
    def steps(self) -> list[int]:
        """Those that are held, or that will be by the first update."""
        return sorted({*self.store.steps, *self._promised})

    def describe_protection(self) -> str:
        """What snapshots will cost and how far back a rollback would go, for the banner."""
        if not self.rolls_back:
            return ""
        size = sum(snapshot_plan.expected_sizes(self.objects, self.train_state.view()).values())
        return snapshot_plan.protection_line(self.store, self._settings, size)

    # When snapshots are taken.

    def save_first(self, step: int) -> bool:
        """Takes the snapshot at `wrap`. Returns False where the state is not finite.

        The first update takes it again, so a large state is copied only then.
        """
        if not self.rolls_back or self.train_state.damage():
            return False
        is_large = bytes_needed(self.train_state.view()) > snapshot_plan.SMALL_BYTES
        if is_large or self.store.is_shared:
            self._promised = [step]
        else:
            self.save(step)
        self._versions_at_wrap = self._weight_versions()
        return True

    def retake_first(self, step: int) -> None:
        """Takes it again at the first update, since weights may have been loaded after `wrap`."""
        versions, self._versions_at_wrap, self._promised = self._versions_at_wrap, None, []
        if versions is None:
            return
        self.train_state.refresh()
        if versions != self._weight_versions() and not self.train_state.damaged_buffer():
            self.train_state.buffers.refresh()
        if not self.train_state.damage():  # whatever the versions say: `.data` changes none
            self.save(step)
        elif self.store.is_shared:  # the other ranks count each copy
            self.store.put(step, {UNCHECKED: True})

    def candidate(self, step: int) -> Tree | None:
        """Before each update: references to the state before `step`, where a snapshot is due."""
        self._step = step
        if not self.rolls_back:
            return None
        rejected = self.train_state.tries_left and self.train_state.reject_used_placeholders()
        if rejected and not self.store.is_shared:  # every snapshot has the same NaN
            self.lost = self.steps
            self.store.retain(())
        due = step >= self.schedule.due_at
        if due or step >= self.averages.watch_at:
            self.averages.watch(step, due)
        return self.train_state.view() if due else None

    def after_candidate(self, step: int, interval: int, listed: Collection[int]) -> None:
        """The engine has taken the candidate or turned it down, and now counts on `listed`."""
        self._find_lost(listed)
        self.schedule.plan_next(step, interval, taken=step - 1 in listed)
        self.store.cancel_copy()
        self.store.offer_checkpoint(None)

    def note_losses(self, listed: Collection[int]) -> None:
        """The engine has been told of some rank's lost snapshots."""
        self.schedule.short_of_room = True
        self._find_lost(listed)

    def begin_copy(self) -> None:
        """After the update before a candidate: starts its copy, while the device works on."""
        try:
            self.store.begin_copy(self._whole_state())
        except Exception as error:
            self.copies_early = False
            self.warn(f"snapshots cannot be copied in the background ({error})")

    # What the engine commands.

    def save(self, key: Key) -> None:
        """Takes a snapshot of the state as the last update left it."""
        if key == "best":
            self.store.put(key, self.train_state.weights() | self.averages.view())
            return
        self.trial.is_new = key == "trial"
        # Buffers are reused, so later snapshots will not pay for allocating and pinning them.
        memory = self.store.memory
        began = time.perf_counter() - memory.allocation_seconds
        self.store.put(key, tree := self._whole_state())
        seconds = time.perf_counter() - memory.allocation_seconds - began
        tensors = tensors_in(tree)
        on_disk = self.store.is_on_disk(key)
        self.schedule.note_cost(seconds, bytes_needed(tensors), on_disk, len(tensors))

    def restore(self, key: Key, rewind_schedule: bool = False, together: bool = False) -> None:
        """Loads a snapshot, or raises `SnapshotLost` and changes nothing.

        Where the ranks call it `together`, one that any of them cannot read is lost to all.
        """
        self.store.cancel_copy()
        saved, problem = {}, None
        try:
            saved = self.store.get(key)
        except KeyError:
            problem = "could not be kept"
        except Exception as error:
            cause = getattr(error, "strerror", None) or re.split(r"\n|\. ", str(error))[0]
            problem = f"could not be read ({cause})"
        if together:
            problem = next(filter(None, self.ranks.gather(problem)), None)
        if problem:
            self.store.drop(key)
            raise SnapshotLost(f"{_NAMES.get(key, f'the snapshot of step {key}')} {problem}")
        was_damaged = key != "best" and self.averages.before_rollback(self._step)
        try:
            for problem in self.trial.put_back(saved):
                self.warn(problem)
            self.train_state.load(saved)
            self.averages.load(saved, was_damaged)
            if rewind_schedule and "schedule" in saved:
                self.train_state.load_schedule(saved["schedule"])
        finally:
            self._on_new_weights()
            self._wait_for_readers(together)

    def retain(self, keys: Collection[Key]) -> None:
        """Frees every other snapshot."""
        self.store.retain(key for key in keys if isinstance(key, int))
        for key in _NAMES:
            if key not in keys:
                self.store.drop(key)

    # When the run itself changes.

    def follow_devices(self) -> None:
        """Fits the copies to where the model is now, since a script may move it after `wrap`."""
        self.train_state.buffers.follow_moves()
        self.devices = self.objects.devices
        self.store.memory.pin_for(self.devices)
        self.copies_early = self.rolls_back and self.store.memory.pinned_for is not None

    def restart(self, step: int) -> None:
        """Frees them all, for a run that goes on from other weights at `step`."""
        self.store.cancel_copy()
        self._promised = []
        self.retain(())
        self._on_new_weights()
        self.schedule.restart(step)

    def absorb(self, other: "SnapshotManager") -> None:
        """Adds to every snapshot what `other`, whose optimizer this run takes over, began with."""
        self.train_state.refresh()
        if not snapshot_plan.is_standard(self.objects.optimizer):
            self.store.stop_sharing()
        if not other.steps:
            return
        held = other.store.steps
        theirs = other.store.get(held[0]) if held else other.train_state.view()
        keys: list[Key] = [*self.store.steps, "trial"]
        for key in filter(self.store.__contains__, keys):
            ours = self.store.get(key)
            both = {part: theirs[part] | ours[part] for part in ("weights", "optimizer", "objects")}
            both |= {"groups": ours["groups"] + theirs["groups"], "delegates": {}}
            both = host_copy(ours | both)  # the store reuses the old one's memory
            self._wait_for_readers(together=True)
            self.store.put(key, both)

    def accept_written_state(self) -> bool:
        """After the user's own write. Returns whether the state is finite."""
        self.store.cancel_copy()
        if self.train_state.damaged_buffer():
            return False
        self.train_state.buffers.refresh()
        self.train_state.refresh()  # pruning renames a parameter
        return not self.train_state.damage()

    def follow_unfreezing(self) -> None:
        """Adds parameters that have only now begun to train to every snapshot."""
        if new := self.train_state.refresh():
            if not self.train_state.buffers.is_current():
                self.train_state.buffers.refresh()
            self.store.extend(new)

    def _find_lost(self, listed: Collection[int]) -> None:
        held = self.steps
        self.lost = [step for step in listed if step not in held]

    def _whole_state(self) -> Tree:
        schedule = {"schedule": self.train_state.schedule()} if self._with_schedule else {}
        return self.train_state.view() | schedule | self.averages.view()

    def _wait_for_readers(self, together: bool) -> None:
        """A shared snapshot must not be overwritten while another rank still reads it."""
        if together and self.store.is_shared:
            self.ranks.gather(None)

    def _weight_versions(self) -> list[int]:
        lazy = torch.nn.parameter.is_lazy
        return [-1 if lazy(p) else private.version(p) for p in self.objects.model.parameters()]
