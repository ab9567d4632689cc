"""One run that `autopilot run` has opened, with what it does in place of the script."""

import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer

from autopilot._torch.wrappers import parameters_of
from autopilot.config.trackers import Trackers
from autopilot.errors import AutopilotError
from autopilot.integrations.script.first_update import FirstUpdate
from autopilot.integrations.script.script_metrics import ScriptMetrics
from autopilot.loop.update import UpdatePath
from autopilot.pilot import Pilot
from autopilot.records import Unprotected
from autopilot.state.checkpoint_folder import BEST
from autopilot.state.objects import refuse_unserved
from autopilot.trackers import wandb_private
from autopilot.trackers.wandb import WandbSink

MlflowRun = tuple[str | None, str]  # the tracking URI and the run's id

_WRITING_SHARE = 0.02  # of the time, at most, goes to writing the best weights during the run
_LAST_PROTECTED = "last-protected.pt"


class ProtectedRun:
    """Joins the script's tracker runs, passes its validations on, and keeps `best.pt` current.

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
        self._pinned: Pilot | None = None  # while it has best weights that are not on disk
        self._outlives_optimizer: Pilot | None = None
        # On several ranks only one finishes W&B's run, and a trainer's callback closes in time.
        publishes = trackers.auto or trackers.wandb is not None
        self._awaits_wandb = publishes and close is None and updates.ranks.size == 1
        self.may_reopen = False  # the optimizer gets a new run if it steps again
        updates.make_way, updates.controller.ending.always_saves_best = self.close, True

    @property
    def is_open(self) -> bool:
        return self._open_pilot() is not None

    def continue_update(self, first: FirstUpdate) -> None:
        """Takes in the backward passes and clips that came before the run was opened."""
        if updates := self._updates():
            updates.meter.loss_capture.continue_from(first)
            for call in first.clips:  # each still holds the norms from before it
                updates.meter.loop_clip.before_clip(call)
                updates.meter.loop_clip.after_clip(call)

    def expect(self, optimizer: Optimizer) -> None:
        """Stays open to judge the weights that an optimizer leaves, if it cannot be guarded."""
        if (pilot := self._open_pilot()) and self.shares_weights_with(optimizer):
            try:
                refuse_unserved(pilot.updates.objects.model, optimizer)
            except AutopilotError:
                self._outlives_optimizer = pilot

    def shares_weights_with(self, optimizer: Optimizer) -> bool:
        pilot = self._open_pilot()
        own = set(map(id, pilot.updates.objects.optimized())) if pilot else set()
        return not own.isdisjoint(map(id, parameters_of(optimizer)))

    def record_unprotected(self, part: Unprotected, message: str) -> None:
        """Before an unprotected optimizer takes over, the weights are saved as they are."""
        if (updates := self._updates()) is None:
            return
        if part == "optimizer" and updates.ranks.size == 1:
            with updates.recorder.guarded("saving the last protected weights"):
                path = updates.controller.ending.weights.save_current(_LAST_PROTECTED, False)
                message += f"; the weights from before it are in {path.name}"
        updates.recorder.warn(message, part)

    def note_foreign_update(self) -> None:
        if pilot := self._open_pilot():
            pilot.updates.end_idle_count()

    def before_update(self) -> None:
        if pilot := self._open_pilot():
            self._thread = threading.get_ident()
            self._follow_best(pilot)

    def join_trackers(self, mlflow_run: MlflowRun | None = None) -> bool:
        """Joins the script's open runs, one of each tracker. Returns whether one is new."""
        pilot = self._open_pilot()
        if pilot is None or threading.get_ident() != self._thread:
            return False
        joined = pilot.updates.recorder.join_tracker_runs(self._trackers, mlflow_run)
        if self._awaits_wandb and (wandb_run := WandbSink.users_run()) is not None:
            self._awaits_wandb = False
            wandb_private.call_before_finish(wandb_run, self._before_wandb_finishes)
        return joined

    def script_logged(self, logged: Mapping[Any, Any]) -> None:
        """A call from another thread is left out, since the weights may be changing under it."""
        pilot = self._open_pilot()
        if pilot is None or self._metrics is None or threading.get_ident() != self._thread:
            return
        pilot.updates.heartbeat.beat()
        if not pilot.should_stop and (metrics := self._metrics.select(logged, pilot.steps)):
            pilot.observe(**metrics)
            self._follow_best(pilot)

    def save_best_weights(self) -> None:
        """Writes them now if they are waiting, after which the model can be freed."""
        self._write_after = 0.0
        if pilot := self._open_pilot():
            self._follow_best(pilot)

    def close(self, error: BaseException | None = None) -> None:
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

    def _updates(self) -> UpdatePath | None:
        pilot = self._open_pilot()
        return pilot.updates if pilot else None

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
                controller.ending.weights.save_best(BEST)
            self._pinned, self._saved_best = None, controller.engine.best
            self._write_after = began + (time.monotonic() - began) / _WRITING_SHARE
