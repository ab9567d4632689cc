"""The checks that run off the training thread: hangs, SIGTERM, failed ranks, a lost folder."""

import contextlib
import os
import sys
import time
from typing import cast

import psutil

from autopilot import journal
from autopilot.loop import watchdog as stacks
from autopilot.loop.assembly import Components
from autopilot.loop.memory import workers
from autopilot.loop.watchdog import Watchdog
from autopilot.records import Facts

_SIGTERM_SECONDS = 25.0  # for the update in hand to end, besides two of the run's own steps
_EVAL_PATIENCE = 5  # times that, while the model is in eval mode
_RESTART_SECONDS = 5.0


class LivenessChecks:
    """Acts where the training thread cannot, because it is stuck or busy."""

    def __init__(self, parts: Components, watchdog: Watchdog | None) -> None:
        self._controller, self._recorder, self._ranks = (
            parts.controller,
            parts.recorder,
            parts.ranks,
        )
        self._live, self._sigterm, self._heartbeat = parts.live, parts.sigterm, parts.heartbeat
        self._model, self._checkpoint_files = parts.objects.model, parts.checkpoint_files
        self._total_steps = parts.start.setup["total_steps"]
        self._watchdog = watchdog
        self._stopped = False

    def stop(self) -> None:
        """The session is closing, so a hang that is being described is no longer reported."""
        self._stopped = True
        self._warn_if_deleted()

    def poll(self) -> None:
        controller = self._controller
        self._warn_if_deleted()
        if self._sigterm.received_at is not None:
            self._enforce_sigterm_deadline(time.monotonic() - self._sigterm.received_at)
        if self._ranks.rank == 0 and (cause := self._ranks.peer_error()):
            self._recorder.warn(cause)  # this rank may never get to its end
        over = controller.stop_reason is not None or controller.steps == self._total_steps
        if self._watchdog is None or over:
            return
        facts = self._watchdog.poll(self._model, controller.steps + 1)
        if facts is not None and not self._stopped:
            with controller.lock:  # the loop may wake, and its next step must follow the decision
                controller.report("hang", cast(Facts, facts))
            if self._live.exit_code is not None:
                self._exit_process(self._live.exit_code)

    def _warn_if_deleted(self) -> None:
        path = self._recorder.run_dir / journal.FILE_NAME
        if self._ranks.rank == 0 and not path.exists():
            self._recorder.warn(
                f"{path} has been deleted or moved, so the run has no journal there"
            )

    def _enforce_sigterm_deadline(self, waited: float) -> None:
        limit = _SIGTERM_SECONDS * (1 if self._model.training else _EVAL_PATIENCE)
        limit += 2 * self._controller.last_step_time()
        if waited > limit and not stacks.is_saving(stacks.frames_of(self._heartbeat.thread)):
            self._recorder.warn("no clean point came after SIGTERM, so there is no new checkpoint")
            self._sigterm.insist()

    def _exit_process(self, code: int) -> None:
        """The main thread is stuck, so nothing that it would run at exit can be relied on."""
        try:
            self._checkpoint_files.wait(60)
            if self._ranks.rank:  # the first exit has the others killed: let rank 0 write
                time.sleep(_RESTART_SECONDS)
            self._recorder.close("interrupted", "exited to be restarted", _RESTART_SECONDS)
            for worker in workers():
                with contextlib.suppress(psutil.Error):
                    worker.kill()
            sys.stdout.flush()
        finally:
            os._exit(code)
