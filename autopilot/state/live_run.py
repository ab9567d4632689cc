"""The live run as actions see it: the user's objects, and the snapshots of their state."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch

from autopilot._torch import private
from autopilot.config.model import Config
from autopilot.distributed.ranks import Ranks
from autopilot.engine.actions import Action
from autopilot.errors import AutopilotError
from autopilot.records import Decision
from autopilot.state import snapshot_plan, trial_settings
from autopilot.state.averages import WeightAverages
from autopilot.state.compare import UpdateSampler
from autopilot.state.host_memory import bytes_needed, host_copy
from autopilot.state.objects import TrainingObjects
from autopilot.state.script_writes import ScriptWrites
from autopilot.state.snapshot_plan import (
    SnapshotInterval,
    expected_sizes,
    is_standard,
    open_store,
    protection_lines,
    usual_interval,
)
from autopilot.state.snapshots import Key
from autopilot.state.train_state import UNCHECKED, TrainState, Tree

_NAMES: dict[Key, str] = {"best": "the best weights", "trial": "the state from before the trial"}
_RETRY_STEPS = 5  # at least, after a state that could not become a snapshot


class SnapshotLost(AutopilotError):
    """A snapshot was never kept, has made way for another, or cannot be read."""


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
        self.averages = WeightAverages(objects, self.train_state, warn)
        self._ranks, self._settings = ranks, config.snapshots
        view = self.train_state.view()
        self.store = open_store(objects, ranks, config.snapshots, view, run_dir, warn)
        self._interval = SnapshotInterval(config.snapshots.every_steps)
        self._first_due = self._interval.due_at
        self.writes = ScriptWrites(objects, warn)
        self.sampler = UpdateSampler(objects)
        self.checkpoint_wanted = False
        self.exit_code: int | None = None
        actions = [action for policy in config.policies for action in policy.do]
        self._with_schedule = any(getattr(action, "rewind_schedule", False) for action in actions)
        self.rolls_back = config.needs_snapshots
        self._versions: list[int] | None = None
        self._trial_is_new = False  # its snapshot is taken, and its first action is yet to run
        self._trial_decision: int | None = None
        self._trial_changes: list[trial_settings.Change] = []
        self._promised: list[int] = []  # a first snapshot that the first update will take
        self.lost_snapshots: list[int] = []  # that the engine lists and has yet to be told of
        self._spaced_by_cost = self._short_of_room = False  # as all ranks have agreed
        self.has_streams = any(
            hasattr(getattr(torch, d.type, None), "cudart") for d in objects.devices
        )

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

    @property
    def snapshot_steps(self) -> list[int]:
        """Those that are held, or that will be by the first update."""
        return sorted({*self.store.steps, *self._promised})

    def describe_protection(self) -> list[str]:
        """What snapshots will cost and how far back a rollback would go, for the banner."""
        if not self.rolls_back:
            return []
        size = sum(expected_sizes(self._objects, self.train_state.view()).values())
        return protection_lines(self.store, self._settings, size)

    def has(self, key: Key) -> bool:
        return key in self.store

    def save(self, key: Key) -> None:
        """Takes a snapshot of the state as the last update left it."""
        if key == "best":
            self.store.put(key, self.train_state.weights() | self.averages.view())
            return
        self._trial_is_new = key == "trial"
        self._interval.start()
        self.store.put(key, tree := self._whole_state())
        self._interval.stop(bytes_needed(tree), self.store.is_on_disk(key))

    def run_action(self, action: Action, decision: Decision) -> None:
        """Carries an action out. In a trial, its snapshot gets the settings that it has changed."""
        if self._trial_is_new:
            self._trial_is_new, self._trial_decision, self._trial_changes = False, decision.id, []
        if decision.id != self._trial_decision:
            action.apply(self, decision)
            return
        before = trial_settings.read_settings(self._objects)
        try:
            action.apply(self, decision)
        finally:
            after = trial_settings.read_settings(self._objects)
            if changes := trial_settings.changes_between(before, after):
                self._trial_changes += changes
                self.store.amend("trial", {"settings": self._trial_changes})

    def begin_snapshot(self, step: int) -> None:
        """After an update. If `step`, the next, may bring a snapshot, the copy starts at once."""
        if self.has_streams and step >= self._interval.due_at and self.rolls_back:
            try:
                self.store.begin_copy(self._whole_state())
            except Exception as error:
                self.has_streams = False
                self._warn(f"snapshots cannot be copied in the background ({error})")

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
        if problem := next(
            filter(None, self._ranks.gather(problem) if together else [problem]), None
        ):
            self.store.drop(key)
            raise SnapshotLost(f"{_NAMES.get(key, f'the snapshot of step {key}')} {problem}")
        was_damaged = key != "best" and self.averages.before_rollback()
        try:
            if changes := saved.get("settings"):
                for problem in trial_settings.put_back(self._objects, changes):
                    self._warn(problem)
            self.train_state.load(saved)
            self.averages.load(saved, was_damaged)
            if rewind_schedule and "schedule" in saved:
                self.train_state.load_schedule(saved["schedule"])
        finally:
            self.writes.forget()
            self.sampler.clear()
            self._wait_for_readers(together)

    def retain(self, keys: Collection[Key]) -> None:
        """Frees every other snapshot."""
        self.store.retain(key for key in keys if isinstance(key, int))
        for key in _NAMES:
            if key not in keys:
                self.store.drop(key)

    def forget_snapshots(self, step: int) -> None:
        """Frees them all, for a run that goes on from other weights at `step`."""
        self.store.cancel_copy()
        self._promised = []
        self.retain(())
        self.writes.forget()
        self.sampler.clear()
        self._interval.due_at = step + self._first_due

    def absorb(self, other: "LiveRun") -> None:
        """Adds to every snapshot what `other`, whose optimizer has joined this run, began with."""
        self.train_state.refresh()
        if not is_standard(self._objects.optimizer):
            self.store.stop_sharing()
        if not other.snapshot_steps:
            return
        held = other.store.steps
        theirs = other.store.get(held[0]) if held else other.train_state.view()
        keys: list[Key] = [*self.store.steps, "trial"]
        for key in filter(self.has, keys):
            ours = self.store.get(key)
            joint = {
                part: theirs[part] | ours[part] for part in ("weights", "optimizer", "objects")
            }
            joint |= {"groups": ours["groups"] + theirs["groups"], "delegates": {}}
            joint = host_copy(ours | joint)  # the store reuses the old one's memory
            self._wait_for_readers(together=True)
            self.store.put(key, joint)

    def save_first(self, step: int) -> bool:
        """Takes the snapshot at `wrap`. Returns False where the state is not finite.

        The first update takes it again, so a large state is copied only then.
        """
        if not self.rolls_back or self.train_state.damage():
            return False
        if (
            self.store.is_shared
            or bytes_needed(self.train_state.view()) > snapshot_plan.SMALL_BYTES
        ):
            self._promised = [step]
        else:
            self.save(step)
        self._versions = self._weight_versions()
        return True

    def retake_first(self, step: int) -> None:
        """Takes it again at the first update, since weights may have been loaded after `wrap`."""
        versions, self._versions, self._promised = self._versions, None, []
        if versions is None:
            return
        self.train_state.refresh()
        if versions != self._weight_versions() and not self.train_state.damaged_buffer():
            self.train_state.buffers.refresh()
        if self.train_state.reject_used_placeholders() and not self.store.is_shared:
            self.store.drop(step)
            self.lost_snapshots = [step]
        elif not self.train_state.damage():  # whatever the versions say: `.data` changes none
            self.save(step)
        elif self.store.is_shared:  # the other ranks count each copy
            self.store.put(step, {UNCHECKED: True})

    def accept_written_state(self) -> bool:
        """After the user's own write. Returns whether the state is finite."""
        self.store.cancel_copy()
        if self.train_state.damaged_buffer():
            return False
        self.train_state.buffers.refresh()
        self.train_state.refresh()  # pruning renames a parameter
        return not self.train_state.damage()

    def snapshot_candidate(self, step: int) -> Tree | None:
        """Before each update: references to the state before `step`, where a snapshot is due."""
        if not self.rolls_back:
            return None
        due = step >= self._interval.due_at
        self.averages.watch(step, due)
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
        self._spaced_by_cost = not self._interval.fixed and interval > usual_interval(step)
        self.store.cancel_copy()
        self.store.offer_checkpoint(None)

    def find_lost(self, listed: Collection[int]) -> None:
        """Notes which of the snapshots that the engine has `listed` were not kept."""
        held = self.snapshot_steps
        self.lost_snapshots = [step for step in listed if step not in held]

    def note_losses(self, listed: Collection[int]) -> None:
        """The engine has been told of some rank's lost snapshots."""
        self._short_of_room = True
        self.find_lost(listed)

    def snapshot_with_checkpoint(self, step: int) -> None:
        """Where cost or a lack of room makes snapshots rare, a checkpoint's step becomes one."""
        if self._spaced_by_cost or self._short_of_room:
            self._interval.due_at = min(self._interval.due_at, step + 1)

    def follow_unfreezing(self) -> None:
        """Adds parameters that have only now begun to train to every snapshot."""
        self.writes.forget()
        if new := self.train_state.refresh():
            if not self.train_state.buffers.is_current():
                self.train_state.buffers.refresh()
            self.store.extend(new)

    def keep_buffers(self) -> None:
        """Accepts what the forward passes since the last update did to the model's buffers."""
        self.train_state.buffers.keep()

    def revert_buffers(self) -> None:
        """Undoes what the forward passes since the last update did to the model's buffers."""
        self.train_state.buffers.restore()

    def set_loss_scale(self, scale: float | None) -> None:
        self._objects.backend.set_loss_scale(scale)

    def request_checkpoint(self) -> None:
        self.checkpoint_wanted = True

    def restart(self, exit_code: int) -> None:
        self.exit_code = exit_code

    def _whole_state(self) -> Tree:
        schedule = {"schedule": self.train_state.schedule()} if self._with_schedule else {}
        return self.train_state.view() | schedule | self.averages.view()

    def _wait_for_readers(self, together: bool) -> None:
        """A shared snapshot must not be overwritten while another rank still reads it."""
        if together and self.store.is_shared:
            self._ranks.gather(None)

    def _weight_versions(self) -> list[int]:
        lazy = torch.nn.parameter.is_lazy
        return [-1 if lazy(p) else private.version(p) for p in self._objects.model.parameters()]
