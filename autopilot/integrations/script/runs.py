"""The runs that `autopilot run` opens: their config, their first update, and their upkeep."""

import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from autopilot import journal
from autopilot._torch import loop_hooks, private
from autopilot._torch.wrappers import parameters_of
from autopilot.backends.deepspeed_checkpoints import loaded_state
from autopilot.config.loading import load_config, load_unresolved
from autopilot.config.model import Config
from autopilot.config.trackers import Trackers
from autopilot.errors import AutopilotError
from autopilot.integrations.fit import folder_of_run, without_default_checkpoints
from autopilot.integrations.script import saves
from autopilot.integrations.script.discovery import find_model_and_scheduler
from autopilot.integrations.script.metrics import ScriptMetrics
from autopilot.integrations.script.process import rank
from autopilot.journal.io import LOCK_FILE, is_live
from autopilot.loop.backward import LossCapture
from autopilot.loop.crashes import is_crash
from autopilot.loop.loaders.non_finite import is_broken
from autopilot.loop.oom.recovery import CallRecovery
from autopilot.loop.restarts import starting_over
from autopilot.loop.resume import RunOptions
from autopilot.loop.update import UpdatePath
from autopilot.pilot import Pilot
from autopilot.records import Unprotected
from autopilot.state.objects import TrainingObjects, refuse_unserved
from autopilot.state.run_folder import DEFAULT_PARENT
from autopilot.state.weights_files import LAST_PROTECTED
from autopilot.trackers import wandb_private
from autopilot.trackers.mlflow import MlflowRun
from autopilot.trackers.wandb import WandbSink

_MOST_PASSES = 5000  # more than any accumulation, so the optimizer is not in use
_WRITING_SHARE = 0.02  # of the time, at most, goes to writing the best weights during the run

_opened: set[Path] = set()  # by this process, whose next phase starts from the last one's weights


class LaunchConfig(NamedTuple):
    """The runs' config, and the trackers whose runs it logs to when the script opens them."""

    config: Config
    trackers: Trackers


def launch_config(path: str | None) -> LaunchConfig:
    """The user's config, with two other defaults. What the file spells out holds.

    Checkpoints and SIGTERM are left to the script, which could not resume from autopilot's. No
    tracker run is started, since that could race with the script's own first use of the same store.
    """
    given = without_default_checkpoints(load_unresolved(Path(path)) if path else Config())
    tracker = given.tracker.model_copy(update={"auto": False})
    return LaunchConfig(given.model_copy(update={"tracker": tracker}), given.tracker)


class FirstUpdate(LossCapture):
    """Keeps the loss and the clips of the coming update, without keeping the optimizer alive.

    Most jobs that run out of memory do so before that update. `may_recover` says if one is served.
    """

    def __init__(self, optimizer: Optimizer, may_recover: Callable[[], bool]) -> None:
        unknown = nn.Module()  # the capture reads only the optimizer's parameters
        objects = TrainingObjects(unknown, unknown, None, weakref.proxy(optimizer), None, None, {})
        super().__init__(objects, warn=lambda _: None)
        self.clips: list[loop_hooks.ClipCall] = []
        self._passes_heard = 0
        self.memory = CallRecovery(objects.optimized, may_recover)
        self.start(on_backward=lambda: None)

    def stop(self) -> None:
        super().stop()
        self.memory.close()

    def after_backward(self, tensors: Sequence[Any], gradients: Sequence[Any]) -> None:
        super().after_backward(tensors, gradients)
        self.clips = []
        self._passes_heard += 1
        # Without the model, there is no telling whether FSDP2 has kept a pass's gradients back.
        if self.passes < self._passes_heard and any(map(private.is_dtensor, self._watched)):
            self._total = None
        if self._passes_heard == _MOST_PASSES:
            self.stop()

    def after_clip(self, call: loop_hooks.ClipCall) -> None:
        super().after_clip(call)
        self.clips.append(call)

    def hand_over(self, updates: UpdatePath) -> None:
        """Gives a run that has just opened the backward passes and clips that came before it."""
        updates.meter.loss_capture.continue_from(self)
        updates.memory.continue_from(self.memory)
        for call in self.clips:  # each still holds the norms from before it
            updates.meter.loop_clip.before_clip(call)
            updates.meter.loop_clip.after_clip(call)


def _reset_broken_statistics(model: nn.Module) -> list[str]:
    """Resets each BatchNorm whose running statistics are not finite, and returns their names.

    A first batch with a NaN leaves them so, and there is no earlier copy to go back to.
    """
    broken = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, private.BatchNorm)
        if any(is_broken(one) for one in module.buffers() if not nn.parameter.is_lazy(one))
    }
    for module in broken.values():
        module.reset_running_stats()
    return list(broken)


def open_pilot(
    optimizer: Optimizer,
    scaler: GradScaler | None,
    config: Config,
    run_dir: str | None,
    engine: Any,
) -> Pilot:
    """As `wrap`, with the gradients of the first update in hand. Raises `AutopilotError`."""
    model, scheduler = find_model_and_scheduler(optimizer) if engine is None else (engine, None)
    objects = TrainingObjects.of(model, optimizer, scheduler, scaler)
    config = load_config(config, objects.lacks(), objects.backend.clip_norm)
    reset = [] if config.dry_run else _reset_broken_statistics(objects.model)
    locate = partial(_locate, objects, Path(run_dir) if run_dir else None)
    options = RunOptions(locate=locate)
    earlier = _earlier_runs(Path(run_dir)) if run_dir and rank() == 0 and not _opened else []
    pilot = Pilot(objects, config, options)
    _opened.add(pilot.run_dir)
    if earlier and not options.saved and (words := starting_over(earlier[-1])):
        pilot.updates.recorder.warn(words)
    if reset:
        pilot.updates.recorder.warn(
            f"the running statistics of {len(reset)} BatchNorm layers, first '{reset[0]}', were "
            "not finite before the first update, so they start afresh"
        )
    return pilot


def _locate(
    objects: TrainingObjects, requested: Path | None
) -> tuple[Path | None, dict[str, Any] | None]:
    """The run whose weights the script has loaded, with its state, or else a new folder."""
    if objects.deepspeed is not None:  # its checkpoints hold the state
        saved = loaded_state(objects.deepspeed)
        if saved and (folder := folder_of_run(saved, requested)) and not is_live(folder):
            return folder, saved
    elif found := saves.find_saved_run(objects, _earlier_runs(requested)):
        return found
    return _reserve_folder(requested) if requested else None, None


def _earlier_runs(requested: Path | None) -> list[Path]:
    """The runs that other processes have left where this one would go, oldest first."""
    parent = requested or Path(DEFAULT_PARENT)
    folders = [parent, *parent.glob("run-*" if requested else "*")]
    journals = [path for one in folders if (path := one.resolve() / journal.FILE_NAME).exists()]
    journals.sort(key=lambda path: path.stat().st_mtime_ns)
    return [p.parent for p in journals if p.parent not in _opened and not is_live(p.parent)]


def _reserve_folder(requested: Path) -> Path:
    """The requested folder, or `run-2` and so on inside it: a script may train several models."""
    for folder in chain([requested], (requested / f"run-{number}" for number in count(2))):
        if (folder / journal.FILE_NAME).exists():
            continue
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):  # another process of the script has it
                (folder / LOCK_FILE).touch(exist_ok=False)
                break
        except OSError:  # the pilot names the cause, on every rank
            break
    return folder


class ProtectedRun:
    """Logs to the script's tracker runs, passes its validations on, and keeps `best.pt` current.

    It holds the pilot weakly, so that a model that the script drops is freed.
    """

    def __init__(
        self, pilot: Pilot, trackers: Trackers, close: Callable[..., None] | None = None
    ) -> None:
        """`close` is given for a trainer's pilot, whose callback reports the validations."""
        updates = pilot.updates
        self._pilot = weakref.ref(pilot)
        self._close = weakref.WeakMethod(close or pilot.close)
        self._trackers = trackers
        self._metrics = (
            None if close else ScriptMetrics(frozenset(updates.controller.engine.watched_metrics))
        )
        self._thread = threading.get_ident()
        self._saved_best: tuple[int, float] | None = None
        self._write_after = 0.0
        # These two only keep the pilot alive: while it has best weights that are not on disk, and
        # while an optimizer that cannot be guarded trains its model.
        self._pinned: Pilot | None = None
        self._outlives_optimizer: Pilot | None = None
        # On several ranks only one finishes W&B's run, and a trainer's callback closes in time.
        publishes = trackers.auto or trackers.wandb is not None
        self._awaits_wandb = publishes and close is None and updates.ranks.size == 1
        self.may_reopen = False  # the optimizer gets a new run if it steps again
        updates.make_way, updates.controller.ending.always_saves_best = self.close, True

    @property
    def is_open(self) -> bool:
        return self._open_pilot() is not None

    def expect(self, optimizer: Optimizer) -> None:
        """Stays open to judge the weights that an optimizer leaves, if it cannot be guarded."""
        if (pilot := self._open_pilot()) and self.trains_any(parameters_of(optimizer)):
            try:
                refuse_unserved(pilot.updates.objects.model, optimizer)
            except AutopilotError:
                self._outlives_optimizer = pilot

    def trains_any(self, weights: list[Any]) -> bool:
        pilot = self._open_pilot()
        own = set(map(id, pilot.updates.objects.optimized())) if pilot else set()
        return not own.isdisjoint(map(id, weights))

    def record_unprotected(self, part: Unprotected, message: str) -> None:
        """Before an unprotected optimizer takes over, the weights are saved as they are."""
        if (pilot := self._open_pilot()) is None:
            return
        updates = pilot.updates
        if part == "optimizer" and updates.ranks.size == 1:
            with updates.recorder.guarded("saving the last protected weights"):
                path = updates.controller.ending.weights.save(LAST_PROTECTED, together=False)
                message += f"; the weights from before it are in {path.name}"
        updates.recorder.warn(message, part)

    def note_foreign_update(self) -> None:
        if pilot := self._open_pilot():
            pilot.updates.idle.end_count()

    def before_update(self) -> None:
        if pilot := self._open_pilot():
            self._thread = threading.get_ident()
            self._follow_best(pilot)

    def use_open_runs(self, mlflow_run: MlflowRun | None = None) -> bool:
        """Logs to the script's open runs, one of each tracker. Returns whether one is new."""
        if (pilot := self._pilot_of_this_thread()) is None:
            return False
        is_new = pilot.updates.recorder.use_open_runs(self._trackers, mlflow_run)
        if self._awaits_wandb and (wandb_run := WandbSink.users_run()) is not None:
            self._awaits_wandb = False
            wandb_private.call_before_finish(wandb_run, self._before_wandb_finishes)
        return is_new

    def script_logged(self, logged: Mapping[Any, Any]) -> None:
        if self._metrics is None or (pilot := self._pilot_of_this_thread()) is None:
            return
        pilot.updates.heartbeat.beat()
        if not pilot.should_stop and (metrics := self._metrics.select(logged, pilot.steps)):
            pilot.observe(**metrics)
            self._follow_best(pilot)

    def script_saves(self, saved: object) -> None:
        """The script is about to write `saved`. A trainer's checkpoint holds the run's state."""
        if self._metrics is None or (pilot := self._pilot_of_this_thread()) is None:
            return
        objects = pilot.updates.objects
        if rank() == 0 and objects.deepspeed is None and saves.holds_weights(saved, objects.model):
            with pilot.updates.recorder.guarded("noting the script's checkpoint"):
                saves.note_save(pilot)

    def save_best_weights(self) -> None:
        """Writes them now if they are waiting, after which the model can be freed."""
        self._write_after = 0.0
        if pilot := self._open_pilot():
            self._follow_best(pilot)

    def close(self, error: BaseException | None = None) -> None:
        if is_crash(error) and (pilot := self._open_pilot()):  # it may be given `last.pt`
            self.script_saves(pilot.updates.objects.model)
        if close := self._close():
            with contextlib.suppress(SystemExit):  # for a SIGTERM that came at the very end
                close(error)
        self._pinned = self._outlives_optimizer = None

    def close_for_now(self, error: BaseException | None = None) -> None:
        """Closes a run that seems to be over. If its optimizer steps again, a new run opens."""
        self.may_reopen |= self.is_open
        self.close(error)

    def _before_wandb_finishes(self) -> None:
        """Closes this run first, since a finished W&B run would show it as running for ever."""
        if threading.get_ident() == self._thread:
            self.close_for_now(sys.exception())

    def _pilot_of_this_thread(self) -> Pilot | None:
        """A call from another thread is left out, since the weights may be changing under it."""
        return self._open_pilot() if threading.get_ident() == self._thread else None

    def _open_pilot(self) -> Pilot | None:
        pilot = self._pilot()
        if pilot is None or pilot.closed:
            self._pinned = pilot = None
        return pilot

    def _follow_best(self, pilot: Pilot) -> None:
        controller = pilot.updates.controller
        if controller.engine.best == self._saved_best:
            return
        self._pinned, began = pilot, time.monotonic()
        if began >= self._write_after:
            with controller.recorder.guarded("saving the best weights"):
                controller.ending.weights.save_best(together=False)
            self._pinned, self._saved_best = None, controller.engine.best
            self._write_after = began + (time.monotonic() - began) / _WRITING_SHARE
