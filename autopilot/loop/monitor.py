"""A run's background thread: it flushes the journal, and acts where the training thread cannot.

That is on a hang, on a SIGTERM that the loop does not answer, and on a run that is left open.
"""

import atexit
import contextlib
import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import cast

import psutil

from autopilot import journal
from autopilot.attempts import Job
from autopilot.loop import exit_status
from autopilot.loop.crashes import CrashSaver
from autopilot.loop.hangs import Watchdog, frames_of, is_saving
from autopilot.loop.memory import workers
from autopilot.loop.shutdown import Resources
from autopilot.loop.update import UpdatePath
from autopilot.records import Facts
from autopilot.signals import Terminated

_POLL_SECONDS = 1.0
_JOIN_SECONDS = 5.0
_RESTART_SECONDS = 5.0
_SAVING_SECONDS = 60.0

_running: set["Monitor"] = set()
_inherited: list[object] = []  # never freed in a forked child, lest that remove the parent's files


class Monitor:
    """Polls a run from a thread of its own, and closes it at exit.

    It holds the run weakly, so that a model that is dropped without `close` is still freed. Its
    `resources` are then released in the place of `close`.
    """

    def __init__(
        self,
        updates: UpdatePath,
        total_steps: int | None,
        close: Callable[[BaseException | None], None],
        leave_to_parent: Callable[[], None],
    ) -> None:
        """The last two are the pilot's methods, for the exit and for a forked child."""
        self._updates, self._total_steps = weakref.ref(updates), total_steps
        self._close = weakref.WeakMethod(close)
        self._leave_to_parent = weakref.WeakMethod(leave_to_parent)
        self._recorder = recorder = updates.recorder
        config, ranks = updates.controller.engine.config, updates.ranks
        self._rank, self._watchdog = ranks.rank, None
        if config.guards("hang"):
            hang, heartbeat = config.settings_for("hang"), updates.heartbeat
            self._watchdog = Watchdog(hang, heartbeat, recorder.run_dir, ranks.rank, ranks.size)
        on_hang = (action.name for p in config.policies if "hang" in p.when for action in p.do)
        self._job = Job.current() if "restart" in on_hang else None
        self.resources = Resources(
            recorder,
            updates.snapshots.store,
            updates.checkpointer.sigterm,
            updates.steering.sources,
            self._watchdog,
            config.close_seconds,
        )
        self._stopped, self._releasing = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._run, name="autopilot-monitor", daemon=True)
        self._beat()  # the process may freeze before the first poll
        self._thread.start()
        _running.add(self)
        exit_status.watch_process()
        exit_status.watch_threads()
        atexit.register(self._at_exit)
        if multiprocessing.parent_process() is not None:  # a forked worker runs no exit hooks
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)

    def stop(self) -> None:
        """The run is closing, so a hang that is being described is no longer reported."""
        self._unregister()
        self._warn_if_deleted()
        if threading.current_thread() is not self._thread:
            self._thread.join(_JOIN_SECONDS)

    def _run(self) -> None:
        while not self._stopped.wait(self._watchdog.period if self._watchdog else _POLL_SECONDS):
            with self._recorder.guarded("the watchdog"):
                self.poll()
        if self._job:
            self._job.end_beats(id(self))

    def poll(self) -> None:
        self._recorder.flush()
        if (updates := self._updates()) is None:
            self._release_if_dropped(None)
            return
        self._beat()
        updates.steering.poll()
        self._warn_if_deleted()
        self._enforce_sigterm_deadline(updates)
        if self._rank == 0 and (cause := updates.ranks.peer_error()):
            self._recorder.warn(cause)  # this rank may never get to its end
            if crash := updates.ranks.peer_crash():
                self._recorder.note_crash(crash)
        self._look_for_hang(updates)

    def _beat(self) -> None:
        if self._job and self._watchdog:
            self._job.beat(id(self), 2 * self._watchdog.timeout + _RESTART_SECONDS)

    def _warn_if_deleted(self) -> None:
        path = self._recorder.run_dir / journal.FILE_NAME
        if self._rank == 0 and self._recorder.is_open and not path.exists():
            self._recorder.warn(
                f"{path} has been deleted or moved, so the run has no journal there"
            )

    def _enforce_sigterm_deadline(self, updates: UpdatePath) -> None:
        checkpointer, sigterm = updates.checkpointer, updates.checkpointer.sigterm
        if sigterm.received_at is None:
            return
        late = time.monotonic() - sigterm.received_at > checkpointer.sigterm_patience()
        if not late or is_saving(frames_of(updates.heartbeat.thread)):
            return
        if updates.controller.engine.config.checkpoint.on_sigterm and (close := self._close()):
            self._recorder.warn("no clean point came after SIGTERM, so the run is saved as it is")
            sigterm.insist(partial(close, Terminated()))
        else:
            sigterm.insist(None)

    def _look_for_hang(self, updates: UpdatePath) -> None:
        controller = updates.controller
        over = controller.stop_reason is not None or controller.steps == self._total_steps
        if self._watchdog is None or over:
            return
        facts = self._watchdog.poll(updates.objects.model, controller.steps + 1)
        if facts is not None and not self._stopped.is_set():
            with controller.lock:  # the loop may wake, and its next step must follow the decision
                controller.report("hang", cast(Facts, facts))
            if updates.controller.run.exit_code is not None:
                self._exit_process(updates, updates.controller.run.exit_code)

    def _exit_process(self, updates: UpdatePath, code: int) -> None:
        """The main thread is stuck, so nothing that it would run at exit can be relied on."""
        try:
            if self._job:
                self._job.end_beats(id(self))
            # Reading the weights hangs too, if it is the device that is stuck.
            saving = threading.Thread(target=_save_stuck_run, args=[updates], daemon=True)
            saving.start()
            saving.join(_SAVING_SECONDS)
            if self._rank:  # the first exit has the others killed: let rank 0 write
                time.sleep(_RESTART_SECONDS)
            self._recorder.close("interrupted", "exited to be restarted", _RESTART_SECONDS)
            for worker in workers():
                with contextlib.suppress(psutil.Error):
                    worker.kill()
            sys.stdout.flush()
        finally:
            os._exit(code)

    def _at_exit(self) -> None:
        if self not in _running:
            return
        if close := self._close():
            with contextlib.suppress(SystemExit):
                close(exit_status.process_error())
        else:
            self._release_if_dropped(exit_status.process_error())

    def _release_if_dropped(self, error: BaseException | None) -> None:
        with self._releasing:  # an exit waits here for the thread that has begun to release it
            if self in _running and self._updates() is None:
                self.resources.release_dropped(error)
                self._unregister()

    def _unregister(self) -> None:
        self._stopped.set()
        _running.discard(self)
        atexit.unregister(self._at_exit)


def _save_stuck_run(updates: UpdatePath) -> None:
    files = updates.checkpointer.files
    files.wait()
    if updates.controller.steps and updates.ranks.rank == 0 and files.layout.one_rank_has_all:
        CrashSaver(files, updates.recorder, updates.hooks.mid_update).save_weights_alone()


def close_dropped_runs(error: BaseException | None) -> None:
    """Ends at once the runs whose models are gone, which their threads would notice later."""
    for monitor in list(_running):
        monitor._release_if_dropped(error)


def _leave_runs_to_parent() -> None:
    while _running:
        if leave := _running.pop()._leave_to_parent():
            _inherited.append(leave)
            leave()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_runs_to_parent)
