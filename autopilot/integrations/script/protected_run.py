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
from autopilot.loop.launched import LaunchedSession
from autopilot.loop.session import Session
from autopilot.records import Unprotected
from autopilot.state.objects import refuse_unserved
from autopilot.trackers import wandb_private
from autopilot.trackers.wandb import WandbSink

MlflowRun = tuple[str | None, str]  # the tracking URI and the run's id

_WRITING_SHARE = 0.02  # of the time, at most, goes to writing the best weights during the run


class ProtectedRun:
    """Joins the script's tracker runs, passes its validations on, and keeps `best.pt` current.

    It holds the session weakly, so that a model that the script drops is freed.
    """

    def __init__(
        self, session: Session, trackers: Trackers, close: Callable[..., None] | None = None
    ) -> None:
        """`close` is given for a trainer's session, whose callback reports the validations."""
        self._session = weakref.ref(session)
        self._close = weakref.WeakMethod(close or session.close)
        self._trackers = trackers
        self._metrics = None if close else ScriptMetrics(session.watched_metrics)
        self._thread = threading.get_ident()
        self._saved_best: tuple[int, float] | None = None
        self._write_after = 0.0
        self._pinned: Session | None = None  # while it has best weights that are not on disk
        self._outlives_optimizer: Session | None = None
        # On several ranks only one finishes W&B's run, and a trainer's callback closes in time.
        publishes = trackers.auto or trackers.wandb is not None
        self._awaits_wandb = publishes and close is None and session.world_size == 1
        self.may_reopen = False  # the optimizer gets a new run if it steps again
        self._launched: LaunchedSession = weakref.proxy(session.mark_launched(self.close))

    @property
    def is_open(self) -> bool:
        return self._open_session() is not None

    def continue_update(self, first: FirstUpdate) -> None:
        self._launched.continue_update(first, first.clips)

    def expect(self, optimizer: Optimizer) -> None:
        """Stays open to judge the weights that an optimizer leaves, if it cannot be guarded."""
        if (session := self._open_session()) and self.shares_weights_with(optimizer):
            try:
                refuse_unserved(session.objects.model, optimizer)
            except AutopilotError:
                self._outlives_optimizer = session

    def shares_weights_with(self, optimizer: Optimizer) -> bool:
        session = self._open_session()
        own = set(map(id, session.objects.optimized())) if session else set()
        return not own.isdisjoint(map(id, parameters_of(optimizer)))

    def record_unprotected(self, part: Unprotected, message: str) -> None:
        self._launched.record_unprotected(part, message)

    def note_foreign_update(self) -> None:
        if session := self._open_session():
            session.note_foreign_update()

    def before_update(self) -> None:
        if session := self._open_session():
            self._thread = threading.get_ident()
            self._follow_best(session)

    def join_trackers(self, mlflow_run: MlflowRun | None = None) -> bool:
        """Joins the script's open runs, one of each tracker. Returns whether one is new."""
        session = self._open_session()
        if session is None or threading.get_ident() != self._thread:
            return False
        joined = self._launched.join_tracker_runs(self._trackers, mlflow_run)
        if self._awaits_wandb and (wandb_run := WandbSink.users_run()) is not None:
            self._awaits_wandb = False
            wandb_private.call_before_finish(wandb_run, self._before_wandb_finishes)
        return joined

    def script_logged(self, logged: Mapping[Any, Any]) -> None:
        """A call from another thread is left out, since the weights may be changing under it."""
        session = self._open_session()
        if session is None or self._metrics is None or threading.get_ident() != self._thread:
            return
        session.heartbeat()
        if not session.should_stop and (metrics := self._metrics.select(logged, session.steps)):
            session.observe(metrics)
            self._follow_best(session)

    def save_best_weights(self) -> None:
        """Writes them now if they are waiting, after which the model can be freed."""
        self._write_after = 0.0
        if session := self._open_session():
            self._follow_best(session)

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

    def _open_session(self) -> Session | None:
        session = self._session()
        if session is None or session.closed:
            self._pinned = session = None
        return session

    def _follow_best(self, session: Session) -> None:
        if self._launched.best == self._saved_best:
            return
        self._pinned, began = session, time.monotonic()
        if began >= self._write_after:
            self._launched.save_best_weights()
            self._pinned, self._saved_best = None, self._launched.best
            self._write_after = began + (time.monotonic() - began) / _WRITING_SHARE
