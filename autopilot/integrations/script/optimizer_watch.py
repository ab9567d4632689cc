"""Decides, for each optimizer in the process, whether and when it gets a run."""

import atexit
import multiprocessing.util
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from autopilot._torch import private
from autopilot._torch.wrappers import optimizer_chain, parameters_of
from autopilot.backends import deepspeed_engines, deepspeed_private
from autopilot.config.loading import load_config
from autopilot.errors import AutopilotError
from autopilot.integrations.script.process import notices, settings
from autopilot.integrations.script.runs import (
    FirstUpdate,
    LaunchConfig,
    ProtectedRun,
    launch_config,
    open_pilot,
)
from autopilot.loop import exit_status
from autopilot.loop.guarded import guards_of
from autopilot.loop.loaders.data_errors import DataErrors
from autopilot.loop.monitor import close_dropped_runs
from autopilot.loop.oom.recovery import may_halve
from autopilot.loop.run_kinds import may_become_private
from autopilot.trackers.mlflow import MlflowRun

# A script may build an optimizer for each sample or round. After this many short runs, a new
# optimizer gets one only when it has outlived them.
_MOST_SHORT_RUNS = 8
_SHORT_RUN_UPDATES = 100
# A run ends when a later one has made this many updates without it making any.
_SUPERSEDED_AFTER = 50
# Callers that make updates in order to undo them, and may raise the loss on purpose.
_PROBING_MODULES = (
    "autopilot.diagnostics",
    "lightning.pytorch.tuner",
    "pytorch_lightning.tuner",
    "torch_lr_finder",
)
_PROBING_FUNCTIONS = ("lr_find", "find_lr", private.STATE_BUILDER, deepspeed_private.STATE_BUILDER)


@dataclass(slots=True, eq=False)
class _Entry:
    """What is known of one optimizer."""

    first: FirstUpdate | None = None
    run: ProtectedRun | None = None
    engine: Callable[[], Any] | None = None  # a weak reference to DeepSpeed's
    settled: bool = False  # it has a run, its own pilot, or a reason to have neither
    updates: int = 0
    intrudes_on: list[ProtectedRun] = field(default_factory=list)  # having no run of its own
    held_back: int = 0  # updates that it made before it got a run
    first_update: int = 0  # these two count the updates of all optimizers
    last_update: int = 0
    superseded: bool = False  # closed for idleness once; if it came back, it is not closed again
    inherited: bool = False  # from the process that this one was forked from, where it had a run


class OptimizerWatch:
    """Opens a run at each optimizer's first update, and closes them all at exit.

    Waiting for the update leaves out optimizers that are built and dropped, and gives a script
    the time to wrap its model in DDP, to load a checkpoint, or to call `autopilot.wrap` itself.
    """

    def __init__(self) -> None:
        self._entries: weakref.WeakKeyDictionary[Optimizer, _Entry] = weakref.WeakKeyDictionary()
        self._active: list[_Entry] = []  # those with an open run
        self._recent: list[_Entry] = []  # given a run since any optimizer last proved to be lasting
        self._clock = self._latest_built = 0
        self._pid: int | None = None
        # Held only to keep it listening: it answers for the loaders until a run opens.
        self._data_errors = DataErrors(lambda: load_config(self.launch.config, strict=False))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_parents_runs)

    @cached_property
    def launch(self) -> LaunchConfig:
        return launch_config(settings().config)

    @property
    def can_rescue(self) -> bool:
        """Whether a run is open that would act on a NaN."""
        return bool(self._runs()) and not self.launch.config.dry_run

    def expect(self, optimizer: Optimizer) -> None:
        """The script has built `optimizer`."""
        if optimizer in self._entries or not optimizer.param_groups:
            return
        self._entries[optimizer] = _Entry(FirstUpdate(optimizer, self._may_recover))
        self._latest_built = self._clock
        for run in self._runs():
            run.save_best_weights()
            run.expect(optimizer)

    def before_update(self, optimizer: Optimizer, scaler: GradScaler | None = None) -> bool:
        """Returns whether it has opened a run. With `scaler`, the optimizer's own call follows."""
        with notices().guarded("watching an optimizer"):
            optimizer = optimizer_chain(optimizer)[-1]
            entry = self._entries.get(optimizer) or self._entries.setdefault(optimizer, _Entry())
            if scaler is None:
                self._clock += 1
                entry.updates, entry.last_update = entry.updates + 1, self._clock
            if entry.run is not None and entry.run.may_reopen:
                entry.run, entry.settled = None, False
            opened = not (entry.settled or entry.engine) and self._open(entry, optimizer, scaler)
            if entry.run is not None and scaler is None:
                entry.run.before_update()
                self._use_open_runs(entry.run)
                if entry.updates == _SUPERSEDED_AFTER:
                    self._close_superseded(entry)
                if entry.updates == _SHORT_RUN_UPDATES:
                    self._recent.clear()
            for other in entry.intrudes_on:
                other.note_foreign_update()
            return opened
        return False

    def expect_engine(self, engine: Any) -> None:
        """The script has built a DeepSpeed engine. One for inference has no optimizer."""
        with notices().guarded("watching a DeepSpeed engine"):
            if isinstance(optimizer := optimizer_chain(engine.optimizer)[-1], Optimizer):
                entry = self._entries.setdefault(optimizer, _Entry())
                if entry.first is not None:
                    entry.first.stop()
                entry.first, entry.engine = None, weakref.ref(engine)
                try:
                    deepspeed_engines.served_optimizer(engine)
                except AutopilotError as error:
                    notices().unprotected("DeepSpeed", error)
                    self._settle(entry, None)

    def before_engine_call(self, engine: Any) -> bool:
        """That engine is about to train. Returns whether this has opened a run."""
        with notices().guarded("watching a DeepSpeed engine"):
            optimizer = optimizer_chain(engine.optimizer)[-1]
            if not isinstance(optimizer, Optimizer) or not (entry := self._entries.get(optimizer)):
                return False
            if entry.run is not None and entry.run.may_reopen:
                entry.run, entry.settled = None, False
            return not entry.settled and self._open(entry, optimizer, None)
        return False

    def foreign_update(self, optimizer: Any, name: str, weights: Callable[[], list[Any]]) -> None:
        """An optimizer that is not torch's is about to update its `weights`."""
        if (entry := self._entries.get(optimizer)) is None:
            entry = self._entries[optimizer] = _Entry(settled=True)
            self._note_intrusion(entry, name, weights())
        for other in entry.intrudes_on:
            other.note_foreign_update()

    def assign(self, optimizer: Optimizer, run: ProtectedRun | None) -> None:
        """For a trainer's optimizer: its callback has opened `run`, or has said why it cannot."""
        optimizer = optimizer_chain(optimizer)[-1]
        self._settle(self._entries.setdefault(optimizer, _Entry()), run)

    def script_logged(self, metrics: Mapping[Any, Any], mlflow_run: MlflowRun | None) -> None:
        """Passes metrics to each open run, unless it is idle since the newest optimizer was built.

        Such a run belongs to an earlier trial, which these metrics do not describe.
        """
        for entry in list(self._active):
            if entry.run is not None and entry.last_update > self._latest_built:
                self._use_open_runs(entry.run, mlflow_run)
                entry.run.script_logged(metrics)

    def script_saves(self, saved: object) -> None:
        for run in self._runs():
            run.script_saves(saved)

    def close(self, error: BaseException | None) -> None:
        for run in self._runs():
            with notices().guarded("closing a run"):
                run.close(error)
        close_dropped_runs(error)

    def end_task(self, error: BaseException | None) -> None:
        """A pool worker's task is over. An optimizer that comes back in a later one stays open."""
        for entry in list(self._active):
            if entry.run is not None and not entry.superseded:
                with notices().guarded("closing a run"):
                    entry.run.close_for_now(error)
                entry.superseded = True
        close_dropped_runs(error)

    def _may_recover(self) -> bool:
        """Whether to mend a lack of memory before a run is open. A search must see the error."""
        if may_become_private() or _is_probing():
            return False
        return may_halve(load_config(self.launch.config, strict=False))

    def _forget_parents_runs(self) -> None:
        """The child may share its weights with the parent, so it must not roll them back."""
        for entry in self._active:
            entry.run, entry.settled, entry.inherited = None, False, True
        self._active.clear()

    def _runs(self) -> list[ProtectedRun]:
        """The open runs. Those that have ended, or that the script has dropped, are forgotten."""
        self._active[:] = [entry for entry in self._active if entry.run and entry.run.is_open]
        return list(dict.fromkeys(entry.run for entry in self._active if entry.run))

    def _open(self, entry: _Entry, optimizer: Optimizer, scaler: GradScaler | None) -> bool:
        if _is_probing() or any(map(private.is_fake, parameters_of(optimizer))):
            return False  # it is no training, but a search for a rate or an estimate of memory
        if guards_of(optimizer) or self._is_stepped_by_another(optimizer):
            notices().has_run |= bool(guards_of(optimizer))
            self._settle(entry, None)
            return False
        if entry.inherited:
            notices().unprotected("a forked child", "its optimizer's run is the parent process's")
            self._settle(entry, None)
            return False
        if entry.updates < _SHORT_RUN_UPDATES and self._has_many_short_runs():
            notices().say(
                "the script builds many short-lived optimizers, so from here on each runs "
                f"unprotected until its update {_SHORT_RUN_UPDATES}"
            )
            entry.held_back = entry.updates
            if entry.first is not None:  # no run would skip an update whose batch was dropped
                entry.first.memory.close()
            return False
        run = None
        try:
            config, trackers = self.launch
            engine = entry.engine and entry.engine()
            pilot = open_pilot(optimizer, scaler, config, settings().run_dir, engine)
            run = ProtectedRun(pilot, trackers)
            if entry.first is not None:
                entry.first.hand_over(pilot.updates)
            if entry.held_back:
                run.record_unprotected(
                    "start", f"its first {entry.held_back} updates went unwatched"
                )
        except Exception as error:
            name = type(optimizer).__name__
            notices().unprotected(name, error)
            self._note_intrusion(entry, name, parameters_of(optimizer))
        self._settle(entry, run)
        return run is not None

    def _note_intrusion(self, entry: _Entry, name: str, weights: list[Any]) -> None:
        entry.intrudes_on = [one for one in self._runs() if one.trains_any(weights)]
        for other in entry.intrudes_on:
            other.record_unprotected("optimizer", f"{name} trained this model unprotected")

    def _settle(self, entry: _Entry, run: ProtectedRun | None) -> None:
        if entry.first is not None:
            entry.first.stop()
        entry.first, entry.run, entry.settled = None, run, True
        entry.first_update = entry.last_update = self._clock
        if not self._active:
            notices().found_training()
        if run is not None:
            notices().has_run = True
            self._active[:] = [*(other for other in self._active if other is not entry), entry]
            self._recent.append(entry)
            self._close_at_exit()

    def _has_many_short_runs(self) -> bool:
        """Counts only optimizers that stopped before the newest was built, so not an ensemble's."""
        ended = [entry for entry in self._recent if entry.last_update <= self._latest_built]
        short = sum(entry.updates < _SHORT_RUN_UPDATES for entry in ended)
        return short >= _MOST_SHORT_RUNS

    def _is_stepped_by_another(self, optimizer: Optimizer) -> bool:
        """Whether an outer optimizer, such as ZeRO, calls this one and has the run for both."""
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            outer = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
            if isinstance(outer, Optimizer) and optimizer_chain(outer)[-1] is not optimizer:
                entry = self._entries.get(outer)
                if entry is not None and entry.settled:
                    return True
        return False

    def _close_superseded(self, newer: _Entry) -> None:
        """Closes the runs of earlier phases or folds, which would hold snapshots and seem hung."""
        for entry in list(self._active):
            idle = entry.last_update < newer.first_update and not entry.superseded
            if idle and entry.run is not None and entry.run is not newer.run:
                entry.run.close_for_now()
                entry.superseded = True

    def _use_open_runs(self, run: ProtectedRun, mlflow_run: MlflowRun | None = None) -> None:
        if run.use_open_runs(mlflow_run):
            self._close_at_exit()

    def _close_at_exit(self) -> None:
        """Registers anew each time, so as to come before the exit hooks of pilots and W&B."""
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)
        if self._pid != os.getpid() and multiprocessing.parent_process() is not None:
            # A forked process runs no exit hooks.
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=100)
        self._pid = os.getpid()

    def _at_exit(self) -> None:
        self.close(exit_status.process_error())


def _is_probing() -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_PROBING_MODULES) or frame.f_code.co_name in _PROBING_FUNCTIONS:
            return True
    return False
