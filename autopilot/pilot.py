"""`wrap`, and the `Pilot` that it returns: all that a training loop calls."""

import contextlib
import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from autopilot.backends import deepspeed_engines
from autopilot.backends.deepspeed_checkpoints import EngineCheckpoints
from autopilot.config.loading import ConfigSource, load_config
from autopilot.config.model import Config
from autopilot.diagnostics.sandbox import in_sandbox
from autopilot.errors import AutopilotError, TrainingStopped
from autopilot.loop.batches import iterate_batches
from autopilot.loop.late_engine import await_engine
from autopilot.loop.resume import RunOptions
from autopilot.loop.run import Run
from autopilot.loop.shared_runs import offer_to_older_runs
from autopilot.loop.update import UpdatePath
from autopilot.loop.validation import add_validation
from autopilot.records import Decision, is_validation_metric
from autopilot.state.host_memory import host_copy
from autopilot.state.objects import TrainingObjects
from autopilot.views.report import Summary

Batch = TypeVar("Batch")


def wrap(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    scheduler: Any = None,
    *,
    scaler: GradScaler | None = None,
    config: ConfigSource = None,
    run_dir: str | os.PathLike[str] | None = None,
    state: Mapping[str, Any] | None = None,
    resume: bool = False,
    total_steps: int | None = None,
) -> "Pilot":
    """Hooks the optimizer and the scaler in place, and starts to guard and log the run.

    Args:
        optimizer: one, or a list of those that train the model together.
        scheduler: one, or a list.
        config: a YAML path, a dict or a `Config`. None means the default policies.
        run_dir: by default a new folder under ./autopilot-runs.
        state: more objects with `state_dict` and `load_state_dict`, such as an EMA or a loader.
        resume: go on from `run_dir`'s newest good checkpoint, if it has one.
        total_steps: the planned number of updates, for the ETA.
    """
    if total_steps is not None and not (hasattr(total_steps, "__index__") and total_steps > 0):
        raise AutopilotError(f"total_steps must be a whole number above 0, not {total_steps!r}")
    objects = TrainingObjects.of(model, optimizer, scheduler, scaler, state)
    options = RunOptions(run_dir, resume, total_steps and int(total_steps))
    return Pilot.of_script(objects, config, options)


class Pilot:
    """The user's handle on a guarded run. `autopilot.wrap` makes it."""

    @classmethod
    def of_script(cls, objects: TrainingObjects, source: ConfigSource, options: RunOptions) -> Self:
        """For `wrap`, which a script may call before `deepspeed.initialize`."""
        options.may_get_engine = objects.deepspeed is None and deepspeed_engines.is_imported()
        pilot = cls(
            objects, load_config(source, objects.lacks(), objects.backend.clip_norm), options
        )
        if options.may_get_engine and pilot._own.successor is None:
            await_engine(pilot._own, source, options, pilot._open)
        return pilot

    def __init__(self, objects: TrainingObjects, config: Config, options: RunOptions) -> None:
        self._open(objects, config, options)

    def _open(self, objects: TrainingObjects, config: Config, options: RunOptions) -> Run:
        self._own = run = Run(objects, config, options)
        run.pilot = self
        try:
            if objects.deepspeed is not None:
                run.listeners.append(EngineCheckpoints(objects.deepspeed, self, run.recorder.warn))
            offer_to_older_runs(run)
        except BaseException as error:  # the caller gets no pilot to close
            run.close(error)
            raise
        return run

    @property
    def _run(self) -> Run:
        """The run that answers: its own, unless another has taken its optimizer over."""
        return self._own.successor or self._own

    # Where the run stands.

    @property
    def steps(self) -> int:
        """Updates attempted so far. A rollback never rewinds it."""
        run = self._run
        return run.results.steps if run.results else run.updates.controller.steps

    @property
    def epoch(self) -> int:
        """Training passes through `batches` that have finished. A resume restores it."""
        run = self._run
        return run.results.epoch if run.results else run.updates.checkpointer.position.epoch

    @property
    def should_stop(self) -> bool:
        """True once a policy has stopped the run, or autopilot has given up on it."""
        run = self._run
        if run.results:
            return run.results.should_stop
        return run.updates.controller.stop_reason is not None

    @property
    def gave_up(self) -> bool:
        """True where the stop came because a fault could not be repaired."""
        run = self._run
        return run.results.gave_up if run.results else run.updates.controller.engine.gave_up

    @property
    def decisions(self) -> list[Decision]:
        return list(self._run.recorder.decisions)

    @property
    def run_dir(self) -> Path:
        return self._run.recorder.run_dir

    def summary(self) -> Summary:
        """Best validation loss, final loss, mean step time, warnings and interventions."""
        return self._run.recorder.summary()

    def best_state_dict(self) -> dict[str, Any] | None:
        """A copy of the model's state dict at its best validation, also after `close`.

        It is None before the first validation.
        """
        run = self._run
        if run.results:
            return copy.deepcopy(run.results.best_weights)
        best = run.updates.checkpointer.files.weights.best_state_dict()
        return best and dict(host_copy(best))

    def state_dict(self) -> dict[str, Any]:
        """The step count, cuts, clip, micro-batch, limits and baseline, for your own checkpoints.

        It holds no weights, and loads with `weights_only=True`.
        """
        run = self._run
        if run.results is None:
            return run.resumer.state_dict(run.updates)
        if run.results.state is None:
            raise AutopilotError("this run's state could not be read when it was closed")
        return copy.deepcopy(run.results.state)

    # What the loop reports, or hands over.

    @property
    def updates(self) -> UpdatePath:
        """The open run's inner workings, for autopilot's own integrations. Raises once closed."""
        run = self._run
        if run.in_forked_child:
            raise AutopilotError("this pilot is the parent process's; call autopilot.wrap here")
        if run.closed:
            raise AutopilotError("this pilot is closed; call autopilot.wrap again")
        return run.updates

    def observe(self, /, **metrics: Any) -> None:
        """Reports numbers or scalar tensors.

        They go with the next update, averaged if reported several times. A call with a validation
        metric (`val_*`, `eval_*`, or one that a policy reads, without `loss`) is judged at once.
        """
        updates = self.updates
        if in_sandbox():
            return
        if "loss" not in metrics:
            updates.heartbeat.beats += 1
            watched = updates.controller.engine.watched_metrics
            if any(name in watched or is_validation_metric(name) for name in metrics):
                add_validation(updates, metrics)
            else:
                updates.meter.training.add(metrics)
            return
        validation = {}
        if len(metrics) > 1:
            validation = {
                name: metrics.pop(name) for name in self._own.monitored if name in metrics
            }
        updates.meter.training.add(metrics)
        updates.meter.loss_capture.leave_counting_to_loop()
        updates.count_batch()
        if validation:
            add_validation(updates, validation)

    def step(
        self,
        loss_fn: Callable[[Batch], Tensor],
        batch: Batch,
        *,
        weight: Callable[[Batch], Any] | None = None,
    ) -> Tensor:
        """Zeroes the gradients, runs forward and backward, clips and updates.

        The loss of `loss_fn(batch)` is returned detached. When memory runs out the batch is split,
        if its loss is measured to add up over rows. For a mean, `weight(part)` gives each part's
        share: its number of tokens, say. The default is its number of rows.
        """
        self.updates.raise_if_stopped()
        return self._run.managed_step.run(loss_fn, batch, weight)

    def batches(self, iterable: Iterable[Batch]) -> Iterator[Batch]:
        """Yields the batches, shows progress, writes checkpoints, and ends early after a stop."""
        try:
            yield from iterate_batches(self.updates, iterable)
        except SystemExit as exit_:
            self._run.close(exit_)
            raise

    @contextlib.contextmanager
    def long_phase(self) -> Iterator[None]:
        """Declares a stretch, such as an export or an upload, that is not a hang however long."""
        if self._run.closed:
            yield
            return
        heartbeat, meter = self.updates.heartbeat, self.updates.meter
        heartbeat.long_phases += 1
        try:
            yield
        finally:
            heartbeat.long_phases -= 1
            heartbeat.beats += 1
            meter.restart_clock()

    def expect_change(self, reason: str = "") -> None:
        """Says that you are changing the weights, the data or the loss on purpose.

        Call it just before or just after the change. The baseline and the best validation start
        again, and no rollback goes back past this point. With several ranks, one call is enough.
        """
        changes = self.updates.changes
        if not in_sandbox():
            changes.expect(str(reason))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a `state_dict()`. Call it on every rank, after loading the weights."""
        updates = self.updates
        self._run.resumer.load_state_dict(updates, state)

    # How the run ends.

    @property
    def closed(self) -> bool:
        return self._own.closed

    @property
    def on_close(self) -> list[Callable[[], None]]:
        """What is called once it has closed, for autopilot's own integrations."""
        return self._own.on_close

    def close(self, error: BaseException | None = None) -> None:
        """Removes every hook, and flushes within `close_seconds`. It also runs at exit.

        `error` is what ended the run, if anything did.
        """
        self._own.close(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        self.close(error)
        return isinstance(error, TrainingStopped) and not error.gave_up and self.should_stop
