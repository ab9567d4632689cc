"""Ends a run: the last checkpoint, the final weights, the end record, and what must be released."""

import contextlib
import math
import signal
from dataclasses import dataclass
from typing import Any

from autopilot._torch.out_of_memory import is_out_of_memory
from autopilot.errors import TrainingStopped
from autopilot.loop.crashes import CrashSaver, in_words, is_crash, lost_a_rank
from autopilot.loop.hangs import Watchdog
from autopilot.loop.oom.errors import STRANDED, OomInfo, validation_advice
from autopilot.loop.operator_commands import CommandSources
from autopilot.loop.recorder import Recorder
from autopilot.loop.update import UpdatePath
from autopilot.loop.validation import add_validation
from autopilot.records import Status
from autopilot.signals import Sigterm, Terminated
from autopilot.state import run_folder
from autopilot.state.snapshot_store import SnapshotStore
from autopilot.state.weights_files import LAST

_SIGNALLED = (128 + signal.SIGINT, 128 + signal.SIGTERM)  # the statuses that a shell would give


@dataclass(frozen=True, slots=True)
class Resources:
    """What must be released even if a pilot is dropped unclosed. None of it holds the model."""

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


def shut_down(
    updates: UpdatePath,
    resources: Resources,
    error: BaseException | None,
    may_save: bool,
    torn: bool,
    oom_advice: str,
) -> dict[str, Any] | None:
    """Ends a run whose hooks are gone, and returns its best weights, which outlive the snapshots.

    `error` is what ended the run. Without `may_save`, no weights are written. `torn` says that the
    last update was cut short, so that only a snapshot's may be.
    """
    recorder, controller, checkpointer = updates.recorder, updates.controller, updates.checkpointer
    if isinstance(error, Exception) and is_crash(error):
        updates.ranks.publish_error(in_words(error))
    crash = error if may_save and _has_unsaved_work(updates, error) else None
    if crash is not None:
        checkpointer.sigterm.hold()
    may_save = may_save and not torn
    if may_save and not is_crash(error):
        with recorder.guarded("the last checkpoint"):
            checkpointer.finish(lambda: _last_exchange(updates))
    # After a rank has died, the launcher's signal is no cause.
    signalled = checkpointer.sigterm.received and not lost_a_rank(error)
    with recorder.guarded("closing"), contextlib.suppress(SystemExit):
        _record_leftovers(updates, error, oom_advice)
    checkpointer.files.wait()
    if crash is not None:
        with recorder.guarded("saving the run"):
            saver = CrashSaver(checkpointer.files, recorder, torn)
            saver.save(crash, updates.data.last_batch, checkpointer.write_after_error)
    if may_save and _status(updates, error, signalled)[0] == "finished":
        is_stale = recorder.has_crashed and (recorder.run_dir / LAST).exists()
        if is_stale and controller.stop_reason is None:
            controller.ending.renew_last()
        with recorder.guarded("judging the open trial"):  # a resume goes on with it instead
            controller.settle_trial()
    best_weights = None
    with recorder.guarded("keeping the best weights"):  # the last validation is in by now
        best_weights = controller.ending.weights.best_state_dict()
    if may_save:
        controller.ending.save_at_close(stopped=controller.stop_reason is not None)
    unchecked = recorder.weights_finite is None
    if may_save and unchecked and (isinstance(error, SystemExit) or not is_crash(error)):
        _check_final_weights(updates)
    controller.finish()
    resources.release(*_status(updates, error, signalled))
    updates.ranks.close()
    return best_weights


def _has_unsaved_work(updates: UpdatePath, error: BaseException | None) -> bool:
    """A stop has saved its weights, and an exit of autopilot's own what it was meant to."""
    controller = updates.controller
    own_exit = isinstance(error, SystemExit) and (
        updates.checkpointer.wrote_last or controller.run.exit_code is not None
    )
    return is_crash(error) and controller.steps > 0 and not (controller.stop_reason or own_exit)


def _last_exchange(updates: UpdatePath) -> None:
    """What the ranks tell each other at `close`, if they all come."""
    add_validation(updates, {}, on_all_ranks=True)
    if updates.ranks.size > 1:
        _check_final_weights(updates)
        if False in updates.ranks.gather(updates.recorder.weights_finite):
            updates.recorder.weights_finite = False


def _check_final_weights(updates: UpdatePath) -> None:
    with updates.recorder.guarded("checking the final weights"):
        state = updates.snapshots.train_state
        model = {"weights": state.view()["weights"], "buffers": state.buffers.live()}
        updates.recorder.weights_finite = state.damage(model, healthy=True) is None


def _record_leftovers(updates: UpdatePath, error: BaseException | None, oom_advice: str) -> None:
    left = updates.meter.training.take() | updates.meter.validation.take()
    unused_loss = left.pop("loss", 0.0)  # of an update that never came
    updates.recorder.left_on_nan = not math.isfinite(unused_loss)
    updates.recorder.write_unjudged(updates.controller.steps, left)
    for facts in updates.memory.unreported if updates.ranks.rank == 0 else ():
        updates.memory.report(facts)
    if error is not None and is_out_of_memory(error) and not updates.memory.has_reported_failure:
        validating = updates.checks.loop.began_in_train_mode and not updates.objects.model.training
        advice = validation_advice(error) if validating else updates.memory.refusal or oom_advice
        if updates.objects.sharded:
            advice = STRANDED
        updates.memory.report(OomInfo(RuntimeError, str(error), None, obstacle=advice).facts())
    updates.controller.warn_of_missing_metrics()


def _status(
    updates: UpdatePath, error: BaseException | None, signalled: bool
) -> tuple[Status, str]:
    """The status of a run that no policy has stopped. The recorder knows of a stop."""
    if cause := updates.ranks.peer_error():
        return "failed", cause
    if signalled or isinstance(error, Terminated):
        return "interrupted", "SIGTERM"
    if updates.controller.run.exit_code is not None:
        return "interrupted", "exited to be restarted"
    return _status_after(error)


def _status_after(error: BaseException | None) -> tuple[Status, str]:
    if isinstance(error, TrainingStopped):  # another run's, since the recorder knows of its own
        return "failed", in_words(error)
    if error is None or not is_crash(error):
        return "finished", ""
    if isinstance(error, SystemExit):  # Lightning answers Ctrl-C with `exit(1)`
        by_signal = isinstance(error.__context__, KeyboardInterrupt) or error.code in _SIGNALLED
        return "interrupted" if by_signal else "failed", in_words(error)
    return "failed" if isinstance(error, Exception) else "interrupted", in_words(error)
