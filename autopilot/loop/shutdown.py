"""Ends a session: the last checkpoint, the end record with its status, and the resources."""

import contextlib
import math
import signal
import time
from dataclasses import dataclass
from typing import Any

from autopilot.errors import TrainingStopped
from autopilot.loop.assembly import Components
from autopilot.loop.checkpointer import Checkpointer
from autopilot.loop.oom import OomInfo, is_out_of_memory, validation_advice
from autopilot.loop.recorder import Recorder
from autopilot.loop.signals import Sigterm, Terminated
from autopilot.loop.steering import CommandSources
from autopilot.loop.watchdog import Watchdog
from autopilot.records import Observation, Status
from autopilot.redact import redact
from autopilot.state import run_folder
from autopilot.state.checkpoint_folder import BEST
from autopilot.state.snapshots import SnapshotStore

_SIGNALLED = (128 + signal.SIGINT, 128 + signal.SIGTERM)  # the statuses that a shell would give


@dataclass(frozen=True, slots=True)
class Resources:
    """What must be released even if a session is dropped unclosed. None of it holds the model."""

    recorder: Recorder
    snapshots: SnapshotStore
    sigterm: Sigterm
    command_sources: CommandSources
    watchdog: Watchdog | None
    close_seconds: float

    def release_dropped(self, error: BaseException | None) -> None:
        self.release(*_status_after(error))

    def release(self, status: Status, message: str) -> None:
        if self.watchdog is not None:
            self.watchdog.disarm()
        self.snapshots.close()
        self.command_sources.close()
        self.recorder.close(status, message, self.close_seconds)
        run_folder.release(self.recorder.run_dir)
        self.sigterm.remove()


class Shutdown:
    """The steps of `Session.close` that follow the removal of its hooks."""

    def __init__(
        self, parts: Components, checkpointer: Checkpointer, resources: Resources, oom_advice: str
    ) -> None:
        self._controller, self._recorder, self._ranks = (
            parts.controller,
            parts.recorder,
            parts.ranks,
        )
        self._live, self._meter, self._cycle = parts.live, parts.meter, parts.cycle
        self._diagnoses, self._sigterm = parts.diagnoses, parts.sigterm
        self._checkpoint_files, self._ending = parts.checkpoint_files, parts.ending
        self._final_weights, self._loop = parts.final_weights, parts.checks.loop
        self._checkpointer, self._resources, self._oom_advice = checkpointer, resources, oom_advice
        self.best_weights: dict[str, Any] | None = None  # they outlive the store
        self.always_saves_best = False  # for a script that has no pilot to ask for them

    def run(self, error: BaseException | None, may_save: bool) -> None:
        """`error` is what ended the run. Without `may_save`, no weights are written."""
        recorder = self._recorder
        self._diagnoses.close()
        if isinstance(error, Exception) and not isinstance(error, TrainingStopped):
            self._ranks.publish_error(_in_words(error))
        if may_save and isinstance(error, TrainingStopped | None):
            with recorder.guarded("the last checkpoint"):
                self._checkpointer.finish()
        signalled = self._sigterm.received
        with recorder.guarded("closing"), contextlib.suppress(SystemExit):
            self._record_leftovers(error)
        self._checkpoint_files.wait()
        with recorder.guarded("keeping the best weights"):  # the last validation is in by now
            self.best_weights = self._final_weights.best_state_dict(copied=False)
        if may_save:
            self._save_weights()
        if may_save and isinstance(error, TrainingStopped | SystemExit | None):
            with recorder.guarded("checking the final weights"):
                recorder.weights_finite = self._weights_are_finite()
        self._controller.finish()
        self._resources.release(*self._status(error, signalled))
        self._ranks.close()
        if self._sigterm.pass_on() and error is None:
            raise Terminated

    def _weights_are_finite(self) -> bool:
        state = self._live.train_state
        model = {"weights": state.view()["weights"], "buffers": state.buffers.live()}
        return state.damage(model, healthy=True) is None

    def _save_weights(self) -> None:
        self._ending.save_weights(together=False)  # after a stop that another thread decided
        # A run that was only told of its overfitting ends on worse weights than it had.
        overfitted = any(
            decision.detector == "overfitting" for decision in self._recorder.decisions
        )
        if (overfitted or self.always_saves_best) and self._controller.stop_reason is None:
            with self._recorder.guarded("saving the best weights"):
                if path := self._final_weights.save_best(BEST):
                    self._recorder.announce(f"the best validation's weights are in {path}")

    def _record_leftovers(self, error: BaseException | None) -> None:
        left = self._meter.training.take() | self._meter.validation.take()
        unused_loss = left.pop("loss", 0.0)  # of an update that never came
        self._recorder.left_on_nan = not math.isfinite(unused_loss)
        if left:
            self._recorder.write(Observation("aside", self._controller.steps, time.time(), left))
        if error is not None and is_out_of_memory(error) and not self._cycle.oom_reported:
            validating = self._loop.began_in_train_mode and not self._loop.objects.model.training
            advice = validation_advice(error) if validating else self._oom_advice
            oom = OomInfo(RuntimeError, str(error), None, obstacle=advice)
            self._cycle.report_oom(oom.facts())
        self._controller.warn_of_missing_metrics()

    def _status(self, error: BaseException | None, signalled: bool) -> tuple[Status, str]:
        """The status of a run that no policy has stopped. The recorder knows of a stop."""
        if cause := self._ranks.peer_error():
            return "failed", cause
        if signalled or isinstance(error, Terminated):
            return "interrupted", "SIGTERM"
        if self._live.exit_code is not None:
            return "interrupted", "exited to be restarted"
        return _status_after(error)


def _status_after(error: BaseException | None) -> tuple[Status, str]:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "finished", ""
    if isinstance(error, SystemExit):  # Lightning answers Ctrl-C with `exit(1)`
        by_signal = isinstance(error.__context__, KeyboardInterrupt) or error.code in _SIGNALLED
        return "interrupted" if by_signal else "failed", _in_words(error)
    return "failed" if isinstance(error, Exception) else "interrupted", _in_words(error)


def _in_words(error: BaseException) -> str:
    return redact(f"{type(error).__name__}: {error}")[:1000]
