"""`pilot.batches`: a pass over the data that keeps its place and checkpoints between updates."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch

from autopilot.loop.assembly import Components
from autopilot.loop.checkpointer import Checkpointer
from autopilot.loop.idle_counter import IdleCounter
from autopilot.loop.splitting import count_rows
from autopilot.state.data_position import length_of

Batch = TypeVar("Batch")


class BatchLoop:
    """Yields the user's batches. `between_updates` is called wherever a checkpoint is safe."""

    def __init__(
        self,
        parts: Components,
        checkpointer: Checkpointer,
        idle: IdleCounter,
        between_updates: Callable[[], None],
    ) -> None:
        self.training = False  # a training pass is open
        self._controller, self._recorder, self._meter = (
            parts.controller,
            parts.recorder,
            parts.meter,
        )
        self._heartbeat, self._position = parts.heartbeat, parts.position
        self._model, self._checks = parts.objects.model, parts.checks
        self._checkpointer, self._idle, self._between_updates = checkpointer, idle, between_updates

    def iterate(self, iterable: Iterable[Batch]) -> Iterator[Batch]:
        if self.training or not torch.is_grad_enabled():  # validation: nothing to count or save
            for batch in iterable:
                self._heartbeat.beats += 1
                yield batch
            return
        if self._controller.stop_reason is not None:
            return
        self.training = True
        self._checks.begin_epoch(iterable)
        self._recorder.begin_progress(length_of(iterable))
        try:
            yield from self._training_pass(iterable)
        finally:
            self.training = False
            self._recorder.end_progress()

    def _training_pass(self, iterable: Iterable[Batch]) -> Iterator[Batch]:
        controller, heartbeat, position = self._controller, self._heartbeat, self._position
        trained, steps = position.mid_pass, controller.steps
        heartbeat.phase = "data"
        heartbeat.beats += 1
        iterator = position.open(iterable, steps, heartbeat.beat)
        while controller.stop_reason is None:
            if controller.steps != steps:  # an update has come, so no accumulation is under way
                trained, steps = True, controller.steps
                self._between_updates()
            heartbeat.phase = "data"
            try:
                batch = next(iterator)
            except StopIteration:
                if trained or self._model.training:
                    position.close()
                break
            except Exception:
                self._checkpointer.after_loader_error()
                raise
            finally:
                heartbeat.phase = "between_epochs"
            heartbeat.phase = "loop"
            heartbeat.beats += 1
            position.advance(controller.steps)
            if self._model.training:
                self._meter.count_rows(count_rows(batch))
                self._idle.count()
            yield batch
            del batch
