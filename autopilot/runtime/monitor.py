"""The one background thread: flushes the journal, watches for hangs, and closes what is left."""

import atexit
import contextlib
import os
import sys
import threading
import time
import weakref
from typing import TYPE_CHECKING

import psutil

from autopilot.core.config.model import Config
from autopilot.training import folder, stacks
from autopilot.training.memory import workers
from autopilot.training.watchdog import Watchdog

if TYPE_CHECKING:
    from autopilot.runtime.session import Session

_FLUSH_SECONDS = 1.0
_SIGTERM_SECONDS = 25.0  # for a clean point to come, besides two of the run's own steps
_EVAL_PATIENCE = 5  # times that, while the model is in eval mode
_RESTART_SECONDS = 5.0


class MonitorThread:
    """Holds the run weakly, so that a model that is dropped without `close` is still freed."""

    def __init__(self, session: "Session", config: Config) -> None:
        self._session = weakref.ref(session)
        self._recorder, self._store = session.recorder, session.controller.live.store
        self._sigterm = session.checkpointer.sigterm
        self._seconds = config.close_seconds
        self._pid = os.getpid()
        self._stopped = threading.Event()
        self._watchdog = None
        self._period = _FLUSH_SECONDS
        if config.guards("hang"):
            ranks, settings = session.ranks, config.settings_for("hang")
            heartbeat = session.controller.heartbeat
            self._watchdog = Watchdog(settings, heartbeat, session.run_dir, ranks.rank, ranks.size)
            self._period = min(_FLUSH_SECONDS, self._watchdog.timeout / 10)
        self._thread = threading.Thread(target=self._run, name="autopilot-lookout", daemon=True)
        self._thread.start()
        atexit.register(self._at_exit)

    def stop(self) -> None:
        self._stopped.set()
        atexit.unregister(self._at_exit)
        if threading.current_thread() is not self._thread:
            self._thread.join(_RESTART_SECONDS)
        if self._watchdog is not None:
            self._watchdog.disarm()

    def _run(self) -> None:
        while not self._stopped.wait(self._period):
            with self._recorder.guarded("the watchdog"):
                self._look()

    def _look(self) -> None:
        self._recorder.flush()
        session = self._session()
        if session is None:
            self._close_abandoned()
            return
        controller = session.controller
        if self._sigterm.received_at is not None:
            self._limit_the_wait(session, time.monotonic() - self._sigterm.received_at)
        if session.ranks.rank == 0 and (cause := session.ranks.peer_error()):
            self._recorder.warn(cause)  # this rank may never get to its end
        planned = controller.engine.panel.loss_stats.setup.get("total_steps")
        over = controller.engine.standing.stop_reason is not None or controller.steps == planned
        if self._watchdog is None or over:
            return
        facts = self._watchdog.poll(controller.objects.model, controller.steps + 1)
        if facts is not None and not self._stopped.is_set():
            with controller.lock:  # the loop may wake, and its next step must follow the decision
                controller.interrupt("hang", facts)
            if controller.live.exit_code is not None:
                self._exit(session, controller.live.exit_code)

    def _limit_the_wait(self, session: "Session", waited: float) -> None:
        controller = session.controller
        limit = _SIGTERM_SECONDS * (1 if controller.objects.model.training else _EVAL_PATIENCE)
        limit += 2 * controller.engine.standing.latest.get("step_time", 0.0)
        if waited > limit and not stacks.is_saving(stacks.frames_of(controller.heartbeat.thread)):
            self._recorder.warn("no clean point came after SIGTERM, so there is no new checkpoint")
            self._sigterm.insist()

    def _exit(self, session: "Session", code: int) -> None:
        """The main thread is stuck, so nothing that it would run at exit can be relied on."""
        try:
            session.checkpointer.wait(60)
            if session.ranks.rank:  # the first exit has the others killed: let rank 0 write
                time.sleep(_RESTART_SECONDS)
            self._recorder.close("interrupted", "exited to be restarted", _RESTART_SECONDS)
            for worker in workers():
                with contextlib.suppress(psutil.Error):
                    worker.kill()
            sys.stdout.flush()
        finally:
            os._exit(code)

    def _close_abandoned(self) -> None:
        self._stopped.set()
        self._sigterm.remove()
        self._store.close()
        if self._watchdog is not None:
            self._watchdog.disarm()
        self._recorder.close("finished", "", self._seconds)
        folder.release(self._recorder.run_dir)
        atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        if session := self._session():
            # In a shell, the last error is only the last one shown, and ended nothing.
            with contextlib.suppress(SystemExit):
                session.close(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
        elif self._stopped.is_set():
            self._thread.join(self._seconds)
        else:
            self._close_abandoned()
