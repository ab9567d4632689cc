"""What `autopilot.wrap` returns."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from autopilot.core.errors import AutopilotError, TrainingStopped
from autopilot.core.records import Decision
from autopilot.reports.summary import Summary
from autopilot.runtime.managed_step import ManagedStep
from autopilot.runtime.session import Session
from autopilot.training.data_position import length_of
from autopilot.training.microbatch.splitting import count_rows

Batch = TypeVar("Batch")

_VALIDATION = re.compile(r"(val|valid|validation|eval|dev|test)[_/.]")


class Pilot:
    """Watches one optimizer. Made by `autopilot.wrap`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._controller = controller = session.controller
        self._stepper = ManagedStep(session)
        self._watched = frozenset(controller.engine.panel.watched)
        monitor = controller.config.settings_for("overfitting").monitor
        self._monitored = sorted({"val_loss", monitor} - {"loss"})
        self._passes = 0  # open calls to `batches`
        controller.before_judging = self._clean_point_without_batches

    @property
    def steps(self) -> int:
        """Updates attempted so far. A rollback never rewinds it."""
        return self._controller.steps

    @property
    def epoch(self) -> int:
        """Training passes through `batches` that have finished. A resume restores it."""
        return self._session.checkpointer.position.epoch

    @property
    def should_stop(self) -> bool:
        return self._controller.engine.standing.stop_reason is not None

    @property
    def decisions(self) -> list[Decision]:
        return list(self._session.recorder.decisions)

    @property
    def run_dir(self) -> Path:
        return self._session.run_dir

    def observe(self, **metrics: Any) -> None:
        """Reports numbers or scalar tensors.

        They go with the next update, averaged if reported several times. A call with a validation
        metric (`val_*`, `eval_*`, or one that a policy reads, without `loss`) is judged at once.
        """
        self._refuse_if_closed()
        controller = self._controller
        controller.heartbeat.beats += 1
        if "loss" not in metrics:
            if any(name in self._watched or _VALIDATION.match(name) for name in metrics):
                controller.validate(metrics)
            else:
                controller.meter.metric_buffer.add(metrics)
            return
        validation = {}
        if len(metrics) > 1:
            validation = {n: metrics.pop(n) for n in self._monitored if n in metrics}
        controller.meter.metric_buffer.add(metrics)
        if not self._passes:
            controller.idle.count()
        if validation:
            controller.validate(validation)

    def step(
        self,
        loss_fn: Callable[[Batch], Tensor],
        batch: Batch,
        *,
        weight: Callable[[Batch], Any] | None = None,
    ) -> Tensor:
        """Zeroes the gradients, runs forward and backward, clips and updates.

        `loss_fn(batch)` returns a mean loss, which is returned detached. When memory runs out the
        batch is split, and `weight(part)` gives each part's share of the mean: its number of
        tokens, say. The default is its number of rows.
        """
        self._refuse_if_closed()
        controller = self._controller
        controller.refuse_if_stopped()
        if not self._passes:
            self._session.checkpointer.clean_point(controller)
            controller.meter.rows = count_rows(batch) or 0
        return self._stepper.step(loss_fn, batch, weight)

    def batches(self, iterable: Iterable[Batch]) -> Iterator[Batch]:
        """Yields the batches, shows progress, writes checkpoints, and ends early after a stop."""
        self._refuse_if_closed()
        controller, session = self._controller, self._session
        if self._passes or not torch.is_grad_enabled():  # validation: nothing to count or save
            for batch in iterable:
                controller.heartbeat.beats += 1
                yield batch
            return
        if self.should_stop:
            return
        self._passes += 1
        session.recorder.console_reporter.begin(None, length_of(iterable))
        try:
            yield from self._training_pass(iterable)
        except SystemExit as exit_:
            session.close(exit_)
            raise
        finally:
            self._passes -= 1
            session.recorder.console_reporter.end()

    def _training_pass(self, iterable: Iterable[Batch]) -> Iterator[Batch]:
        controller, checkpointer = self._controller, self._session.checkpointer
        heartbeat, position = controller.heartbeat, checkpointer.position
        trained, steps = position.mid_pass, controller.steps
        heartbeat.phase = "data"
        heartbeat.beats += 1
        iterator = position.open(iterable, steps, heartbeat.beat)
        while not self.should_stop:
            if (
                controller.steps != steps and not self._session.closed
            ):  # no accumulation is under way
                trained, steps = True, controller.steps
                checkpointer.clean_point(controller)
            heartbeat.phase = "data"
            try:
                batch = next(iterator)
            except StopIteration:
                if trained or controller.objects.model.training:
                    position.close()
                break
            except Exception:
                checkpointer.fetch_failed(controller)
                raise
            finally:
                heartbeat.phase = "between_epochs"
            heartbeat.phase = "loop"
            heartbeat.beats += 1
            position.advance(controller.steps)
            if controller.objects.model.training:
                controller.meter.rows += count_rows(batch) or 0
                controller.idle.count()
            yield batch
            del batch

    @contextlib.contextmanager
    def long_phase(self) -> Iterator[None]:
        """Declares a stretch, such as an export or an upload, that is not a hang however long."""
        heartbeat = self._controller.heartbeat
        heartbeat.long_phases += 1
        try:
            yield
        finally:
            heartbeat.long_phases -= 1
            heartbeat.beats += 1
            self._controller.meter.restart_clock()

    def summary(self) -> Summary:
        """Best validation loss, final loss, mean step time, warnings and interventions."""
        return self._session.recorder.digest.summary()

    def close(self) -> None:
        """Removes every hook, and flushes within `close_seconds`. It also runs at exit."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        self._session.close(error)
        return isinstance(error, TrainingStopped) and not error.gave_up and self.should_stop

    def _clean_point_without_batches(self) -> None:
        # The start of an update stands for the end of the one before: the scheduler has stepped.
        controller = self._controller
        if not self._passes and controller.diagnoses.attempt is None and controller.steps:
            try:
                self._session.checkpointer.clean_point(controller)
            except SystemExit as exit_:
                self._session.close(exit_)
                raise

    def _refuse_if_closed(self) -> None:
        if self._session.closed:
            raise AutopilotError("this pilot is closed; call autopilot.wrap again")
