"""Writes a checkpoint at the right moments: between updates, before an exit, and at close."""

import contextlib
from typing import NoReturn

from autopilot.config.model import Config
from autopilot.distributed.step_metrics import CheckpointRequest
from autopilot.loop.assembly import Components
from autopilot.loop.checkpoint_files import SavedProgress
from autopilot.loop.options import SessionOptions
from autopilot.loop.signals import Terminated

_PATIENCE_STEPS = 50  # how long a due checkpoint waits for a suspicion to clear
_HURRIED_SECONDS = 8.0  # how long ranks wait for each other after a SIGTERM


class Checkpointer:
    """Acts on the checkpoint schedule, and makes the ranks write together where they can."""

    def __init__(self, parts: Components, config: Config, options: SessionOptions) -> None:
        self._ranks, self._live, self._recorder = parts.ranks, parts.live, parts.recorder
        self._controller, self._meter = parts.controller, parts.meter
        self._files, self._schedule = parts.checkpoint_files, parts.checkpoint_schedule
        self._position, self._sigterm = parts.position, parts.sigterm
        self._layout, self._validations = parts.layout, parts.validations
        self._on_sigterm = config.checkpoint.on_sigterm
        self._close_seconds = config.close_seconds
        resumable = options.resume and not options.saved  # else from a trainer's checkpoints
        # Whether the user relies on these checkpoints, and so wants a last one at close.
        self._in_use = bool(config.checkpoint.every_steps) or (resumable and self._on_sigterm)
        self._written_step = parts.checkpoint_step
        self._wrote_last = False

    def between_updates(self) -> None:
        """Writes a checkpoint if one is due, and exits after a SIGTERM or a `restart`."""
        step, schedule = self._controller.steps, self._schedule
        request = schedule.take_request(step)
        if step < schedule.due_step:
            return
        if request is CheckpointRequest.TERMINATE:
            self._write_and_exit(Terminated())
        asked = request is CheckpointRequest.NOW
        if asked and self._live.exit_code is not None:
            self._write_and_exit(SystemExit(self._live.exit_code))
        overdue = step >= schedule.due_step + _PATIENCE_STEPS
        if asked or overdue or not self._controller.suspects_fault():
            self._write()

    def after_loader_error(self) -> None:
        """A SIGTERM to the whole job ends the loader's workers, and the loader then raises."""
        if self._sigterm.received_at is not None:
            with contextlib.nullcontext() if self._all_ranks_arrive() else self._ranks.alone():
                self._write_and_exit(Terminated())

    def write_before_failing(self, together: bool) -> str:
        """For a batch that cannot be trained on. Returns where a restart would begin, in words."""
        self._wrote_last = True
        if self._on_sigterm or self._in_use:
            with contextlib.nullcontext() if together else self._ranks.alone():
                self._write_last(without_stop=True)  # it may fit a smaller batch or larger device
        newest = self._files.newest_name()
        return f" With resume=True the run goes on from {newest}." if newest else ""

    def finish(self) -> None:
        """At close: decides on a validation that is still waiting, and writes a last checkpoint."""
        if self._wrote_last:
            return
        ranks = self._ranks
        together = self._all_ranks_arrive()
        if not together and (ranks.rank or not self._layout.one_rank_has_all):
            if self._in_use:
                self._recorder.warn(
                    "the ranks did not close together, so there is no last checkpoint: close the "
                    "pilot on all of them, before destroy_process_group"
                )
            return
        with contextlib.nullcontext() if together else ranks.alone():
            with contextlib.suppress(SystemExit):  # a `restart`, with nothing left to restart
                self._validations.add_on_all_ranks({})
            if any(ranks.gather(self._in_use or bool(self._schedule.own_request()))):
                self._write_last()

    def _all_ranks_arrive(self) -> bool:
        hurried = self._sigterm.received_at is not None
        seconds = _HURRIED_SECONDS if hurried else self._close_seconds
        return self._ranks.barrier(self._controller.steps, seconds)

    def _write_and_exit(self, exit_: SystemExit) -> NoReturn:
        self._wrote_last = True
        self._write_last()
        raise exit_

    def _write_last(self, without_stop: bool = False) -> None:
        self._files.wait()
        step = self._controller.steps
        # One rank may hold only a part, and must not replace a checkpoint written by all.
        partial = not self._layout.one_rank_has_all
        pointless = self._ranks.is_alone and (partial or self._written_step == step)
        if step and not pointless:
            self._write(last=True, without_stop=without_stop)

    def _write(self, last: bool = False, without_stop: bool = False) -> None:
        controller, step = self._controller, self._controller.steps
        self._in_use = True
        self._schedule.restart(step)
        if controller.gave_up and not without_stop:  # a resume should try again, not stop at once
            return
        self._written_step = step
        self._recorder.flush()
        waiting = self._meter.validation.take()
        self._meter.validation.add(waiting)
        with self._recorder.guarded("a checkpoint"):
            engine = controller.engine_state(without_stop)
            position, habitual = self._position.state(step), self._live.writes.habitual(step)
            self._files.write(SavedProgress(step, engine, position, waiting, habitual), last)
