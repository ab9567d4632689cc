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
from autopilot.pilot.flight import Flight
from autopilot.pilot.stepping import Stepper
from autopilot.reports.summary import Summary
from autopilot.training.position import length_of
from autopilot.training.splitting import count_rows

Batch = TypeVar("Batch")

_VALIDATION = re.compile(r"(val|valid|validation|eval|dev|test)[_/.]")


class Pilot:
    """Watches one optimizer. Made by `autopilot.wrap`."""

    def __init__(self, flight: Flight) -> None:
        self._flight = flight
        self._driver = driver = flight.driver
        self._stepper = Stepper(flight)
        self._watched = frozenset(driver.engine.panel.watched)
        monitor = driver.config.settings_for("overfitting").monitor
        self._monitored = sorted({"val_loss", monitor} - {"loss"})
        self._passes = 0  # open calls to `batches`
        driver.before_judging = self._clean_point_without_batches

    @property
    def steps(self) -> int:
        """Updates attempted so far. A rollback never rewinds it."""
        return self._driver.steps

    @property
    def epoch(self) -> int:
        """Training passes through `batches` that have finished. A resume restores it."""
        return self._flight.continuity.position.epoch

    @property
    def should_stop(self) -> bool:
        return self._driver.engine.standing.stop_reason is not None

    @property
    def decisions(self) -> list[Decision]:
        return list(self._flight.recorder.decisions)

    @property
    def run_dir(self) -> Path:
        return self._flight.run_dir

    def observe(self, **metrics: Any) -> None:
        """Reports numbers or scalar tensors.

        They go with the next update, averaged if reported several times. A call with a validation
        metric (`val_*`, `eval_*`, or one that a policy reads, without `loss`) is judged at once.
        """
        self._refuse_if_closed()
        driver = self._driver
        driver.pulse.beats += 1
        if "loss" not in metrics:
            if any(name in self._watched or _VALIDATION.match(name) for name in metrics):
                driver.validate(metrics)
            else:
                driver.gauge.inbox.add(metrics)
            return
        validation = {}
        if len(metrics) > 1:
            validation = {n: metrics.pop(n) for n in self._monitored if n in metrics}
        driver.gauge.inbox.add(metrics)
        if not self._passes:
            driver.idle.count()
        if validation:
            driver.validate(validation)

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
        driver = self._driver
        driver.refuse_if_stopped()
        if not self._passes:
            self._flight.continuity.clean_point(driver)
            driver.gauge.rows = count_rows(batch) or 0
        return self._stepper.step(loss_fn, batch, weight)

    def batches(self, iterable: Iterable[Batch]) -> Iterator[Batch]:
        """Yields the batches, shows progress, writes checkpoints, and ends early after a stop."""
        self._refuse_if_closed()
        driver, flight = self._driver, self._flight
        if self._passes or not torch.is_grad_enabled():  # validation: nothing to count or save
            for batch in iterable:
                driver.pulse.beats += 1
                yield batch
            return
        if self.should_stop:
            return
        self._passes += 1
        flight.recorder.narrator.begin(None, length_of(iterable))
        try:
            yield from self._training_pass(iterable)
        except SystemExit as exit_:
            flight.close(exit_)
            raise
        finally:
            self._passes -= 1
            flight.recorder.narrator.end()

    def _training_pass(self, iterable: Iterable[Batch]) -> Iterator[Batch]:
        driver, continuity = self._driver, self._flight.continuity
        pulse, position = driver.pulse, continuity.position
        trained, steps = position.mid_pass, driver.steps
        pulse.phase = "data"
        pulse.beats += 1
        iterator = position.open(iterable, steps, pulse.beat)
        while not self.should_stop:
            if driver.steps != steps and not self._flight.closed:  # no accumulation is under way
                trained, steps = True, driver.steps
                continuity.clean_point(driver)
            pulse.phase = "data"
            try:
                batch = next(iterator)
            except StopIteration:
                if trained or driver.parts.model.training:
                    position.close()
                break
            except Exception:
                continuity.fetch_failed(driver)
                raise
            finally:
                pulse.phase = "between_epochs"
            pulse.phase = "loop"
            pulse.beats += 1
            position.advance(driver.steps)
            if driver.parts.model.training:
                driver.gauge.rows += count_rows(batch) or 0
                driver.idle.count()
            yield batch
            del batch

    @contextlib.contextmanager
    def long_phase(self) -> Iterator[None]:
        """Declares a stretch, such as an export or an upload, that is not a hang however long."""
        pulse = self._driver.pulse
        pulse.long_phases += 1
        try:
            yield
        finally:
            pulse.long_phases -= 1
            pulse.beats += 1
            self._driver.gauge.restart_clock()

    def summary(self) -> Summary:
        """Best validation loss, final loss, mean step time, warnings and interventions."""
        return self._flight.recorder.digest.summary()

    def close(self) -> None:
        """Removes every hook, and flushes within `close_seconds`. It also runs at exit."""
        self._flight.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        self._flight.close(error)
        return isinstance(error, TrainingStopped) and not error.gave_up and self.should_stop

    def _clean_point_without_batches(self) -> None:
        # The start of an update stands for the end of the one before: the scheduler has stepped.
        driver = self._driver
        if not self._passes and driver.causes.attempt is None and driver.steps:
            try:
                self._flight.continuity.clean_point(driver)
            except SystemExit as exit_:
                self._flight.close(exit_)
                raise

    def _refuse_if_closed(self) -> None:
        if self._flight.closed:
            raise AutopilotError("this pilot is closed; call autopilot.wrap again")
