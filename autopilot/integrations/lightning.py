"""The callback for Lightning: `Trainer(callbacks=[AutopilotCallback()])`."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from autopilot._torch.batch_rows import Weight
from autopilot._torch.patching import Patch, around
from autopilot._torch.wrappers import optimizer_chain
from autopilot.config.loading import ConfigSource, load_config
from autopilot.errors import AutopilotError
from autopilot.integrations import lightning_private as private
from autopilot.integrations.fit import (
    Fit,
    FitCallback,
    Opening,
    RunDir,
    load_states,
    read_states,
    run_options,
    unserved,
)
from autopilot.loop.guarded import guards_of
from autopilot.loop.loaders.data_errors import DataErrors
from autopilot.loop.oom.errors import SHRINK
from autopilot.records import MEASURED
from autopilot.signals import Terminated
from autopilot.state.objects import TrainingObjects

try:
    from lightning.pytorch import Callback
except ModuleNotFoundError:
    if not TYPE_CHECKING:
        try:
            from pytorch_lightning import Callback
        except ModuleNotFoundError as missing:
            missing.add_note('Install it with: pip install "torch-autopilot[lightning]"')
            raise

__all__ = ["AutopilotCallback"]

_OOM_ADVICE = (
    "If the loss adds up over rows, lower the DataLoader's batch_size and raise the Trainer's "
    "accumulate_grad_batches by the same factor."
)
_MANUAL_OOM_ADVICE = f"With manual optimization only the model's call can be retried. {SHRINK}"


class AutopilotCallback(FitCallback, Callback):
    """Guards and logs each `trainer.fit()`.

    Args:
        config: a YAML path, a dict or a `Config`. None means the default policies.
        run_dir: by default a new folder under ./autopilot-runs, or that of the run resumed.
        weight: when memory runs out and a batch is split, `weight(part)` gives a part's share of
            the mean loss: its number of tokens, say. The default is its number of rows.
        state: more objects to roll back and resume, as in `wrap`. Weight averages are found and
            rolled back without it.
    """

    def __init__(
        self,
        config: ConfigSource = None,
        run_dir: RunDir = None,
        *,
        weight: Weight = None,
        state: Mapping[str, Any] | None = None,
    ) -> None:
        self._config, self._run_dir, self._weight, self._state = config, run_dir, weight, state
        self._resumed: str | None = None
        # Held only to keep it listening: Lightning fetches batches before the run opens.
        self._data_errors: DataErrors | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self.fit = self._resumed = None
            _refuse_unserved_strategy(trainer)
            self._data_errors = DataErrors(partial(load_config, self._config, strict=False))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        objects = _training_objects(trainer, pl_module, self._state)
        automatic = pl_module.automatic_optimization
        options = run_options(
            self._run_dir,
            self._resumed,
            trainer.estimated_stepping_batches - trainer.global_step // len(trainer.optimizers),
            _OOM_ADVICE if automatic else _MANUAL_OOM_ADVICE,
            **_tracker_runs(trainer),
        )
        clip_norm = _plain_clip_norm(trainer, pl_module)
        self.fit = fit = Fit(objects, self._config, options, clip_norm)
        self._data_errors = None
        if clip_norm and fit.replaces_clip:
            fit.patch(trainer, "gradient_clip_val", lambda _: None, "its clip may hide explosions")
        if automatic:  # no callback hook spans the forward and the backward pass
            fit.patch(
                private.optimization_loop(trainer),
                private.MAKE_CLOSURE,
                around(_closure, fit, trainer, self._weight),
                "a batch can be neither split when memory runs out nor tested on a snapshot",
            )
        elif len(trainer.optimizers) == 1:  # several may each have a loss, which `backward` tells
            # `on_before_backward` gets the loss only after the scaler has multiplied it.
            loses = "the loss of manual optimization may go unseen"
            fit.patch(trainer.strategy, "backward", around(_manual_backward, fit), loses)
        self._stop_if_told(trainer)

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._stop_if_told(trainer)

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self.fit:
            self.fit.heartbeat()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self.fit:  # there is none yet during the sanity check
            self.fit.report_validation(private.metrics_of_this_stage(trainer))
            self._stop_if_told(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._stop_if_told(trainer)
        self._close(trainer, None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        exceptions = private.package_module(trainer, "utilities.exceptions")
        signalled = isinstance(exception, exceptions.SIGTERMException)  # an exit with status 0
        self._close(trainer, Terminated() if signalled else exception)

    def state_dict(self) -> dict[str, Any]:
        objects = {"objects": read_states(self._state)} if self._state else {}
        return {"state": self.fit.state(), **objects} if self.fit else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed = state_dict["state"]
        load_states(self._state, state_dict.get("objects", {}))

    def __getstate__(self) -> dict[str, Any]:
        """Spawned ranks get a copy of the callback."""
        return vars(self) | {"fit": None, "_data_errors": None}

    def _stop_if_told(self, trainer: Any) -> None:
        if self.fit and self.fit.open and self.fit.must_stop():
            trainer.should_stop = True
            # A stop is final, and Lightning would train on until these are met.
            loop, loses = trainer.fit_loop, "a stop may come late"
            self.fit.patch(loop, "min_epochs", lambda _: 0, loses)
            self.fit.patch(loop.epoch_loop, "min_steps", lambda _: None, loses)

    def _close(self, trainer: Any, error: BaseException | None) -> None:
        self._data_errors = None
        if not self.fit:
            return
        # They run after this callback and may still save, so the best weights go to disk now.
        if trainer.checkpoint_callbacks:
            self.fit.state()
        self.fit.close(error)


class LaunchedCallback(AutopilotCallback):
    """The callback that `autopilot run` adds, which never ends the script with a refusal.

    A set-up that it cannot serve trains unprotected, and it stands aside for a script's own pilot.
    """

    def __init__(self, config: ConfigSource, run_dir: RunDir, opening: Opening) -> None:
        super().__init__(config, run_dir)
        self._opening = opening
        self._refusal: AutopilotError | None = None

    @property
    def state_key(self) -> str:
        return AutopilotCallback.__qualname__  # so that either resumes the other's checkpoints

    @contextlib.contextmanager
    def added_to(self, trainer: Any) -> Iterator[None]:
        has_one = any(isinstance(each, AutopilotCallback) for each in trainer.callbacks)
        with contextlib.nullcontext() if has_one else private.added_callback(self, trainer):
            yield

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._refusal = None
        try:
            super().setup(trainer, pl_module, stage)
        except AutopilotError as error:
            self._refusal = error

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._refusal is None and _is_guarded_by_script(trainer):
            return
        with self._opening(self, "Lightning", trainer.optimizers):
            if self._refusal is not None:
                raise self._refusal
            super().on_train_start(trainer, pl_module)


def _is_guarded_by_script(trainer: Any) -> bool:
    """A module may add the callback in `configure_callbacks`, or wrap its own optimizer."""
    callbacks = sum(isinstance(callback, AutopilotCallback) for callback in trainer.callbacks)
    return callbacks > 1 or any(guards_of(optimizer_chain(o)[-1]) for o in trainer.optimizers)


class SwaState:
    """The average and the count of Lightning's `StochasticWeightAveraging`, as one state object."""

    def __init__(self, callback: Any, average: nn.Module, model: nn.Module) -> None:
        self._callback, self._average, self._model = callback, average, model

    def state_dict(self) -> dict[str, Any]:
        return {"average": self._average.state_dict(), "count": self._callback.n_averaged}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call it after the model's weights have been restored."""
        count = self._callback.n_averaged
        if count is None or state["count"] is not None:
            self._average.load_state_dict(state["average"])
            if count is not None:
                count.copy_(state["count"])
            return
        # Averaging began after the snapshot, and may be over. It would leave the initial weights.
        self._average.load_state_dict(self._model.state_dict())
        count.fill_(1)


def _refuse_unserved_strategy(trainer: Any) -> None:
    strategies = private.package_module(trainer, "strategies")
    name = type(trainer.strategy).__name__
    if isinstance(trainer.strategy, strategies.DeepSpeedStrategy) or "XLA" in name:
        raise unserved(name, "it reduces and applies the gradients out of autopilot's sight")
    if isinstance(trainer.strategy, strategies.FSDPStrategy):
        raise unserved(name, "its flat shards cannot be judged; use ModelParallelStrategy")


def _training_objects(trainer: Any, module: Any, state: Any) -> TrainingObjects:
    if not trainer.optimizers:
        raise unserved("a module without an optimizer", "there is no update to guard")
    schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    objects = TrainingObjects.of(trainer.model, trainer.optimizers, schedulers, scaler, state)
    objects.norm_by_group = True
    swa = private.package_module(trainer, "callbacks").StochasticWeightAveraging
    for callback in trainer.callbacks:
        if isinstance(callback, swa):
            average = SwaState(callback, private.swa_average(callback), module)
            objects.state[type(callback).__name__] = average
    return objects


def _plain_clip_norm(trainer: Any, module: Any) -> float | None:
    """The Trainer's clip. It is None where that is by value, or the module does its own."""
    base = private.package_module(trainer, "core").LightningModule
    is_overridden = private.package_module(trainer, "utilities.model_helpers").is_overridden
    own = is_overridden("configure_gradient_clipping", module, base)
    by_norm = trainer.gradient_clip_algorithm in (None, "norm")
    return max(trainer.gradient_clip_val or 0, 0) if by_norm and not own else None


def _tracker_runs(trainer: Any) -> dict[str, Any]:
    """The MLflow and W&B runs that the trainer's loggers have opened."""
    runs: dict[str, Any] = {}
    loggers = private.package_module(trainer, "loggers")
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if isinstance(logger, loggers.MLFlowLogger):
            runs.setdefault("mlflow_run", (private.tracking_uri(logger), logger.run_id))
        elif isinstance(logger, loggers.WandbLogger):
            runs.setdefault("wandb_run", logger.experiment)
    return runs


def _closure(
    fit: Fit,
    trainer: Any,
    weight: Weight,
    make: Callable[..., Any],
    kwargs: OrderedDict[str, Any],
    optimizer: Any,
    batch_idx: int,
) -> Any:
    """A closure that runs Lightning's own on the batch, or on each micro-batch of it."""
    closure_class, result_class = private.closure_classes(trainer)
    batch = kwargs.get("batch")
    rest = [value for name, value in kwargs.items() if name != "batch"]
    extra: dict[str, Any] = {}
    zeroed = False

    def run_part(part: Any, share: float) -> Tensor | None:
        nonlocal zeroed
        arguments = kwargs if part is batch else OrderedDict(kwargs, batch=part)
        closure = make(arguments, optimizer, batch_idx)
        if zeroed:
            private.skip_zero_grad(closure)
        if share != 1:
            private.scale_backward(closure, share)
        result = closure.closure()
        zeroed = True
        extra.update(result.extra)
        return None if result.loss is None else result.loss * share

    def run_batch() -> Any:
        has_batch = "batch" in kwargs  # else the step fetches its own
        forward = partial(_forward, trainer, rest)
        if has_batch:
            fit.micro_batcher.offer(batch, forward, weight)
        loss = fit.micro_batcher.run(batch, run_part, forward, weight, has_batch)
        fit.report_batch(batch, None if loss is None else loss * trainer.accumulate_grad_batches)
        if wanted := fit.watched.difference(MEASURED):
            logged = private.metrics_of_this_stage(trainer)
            fit.pilot.updates.meter.training.add({n: logged[n] for n in wanted if n in logged})
        return result_class(loss, extra=extra)

    return closure_class(run_batch)


def _forward(trainer: Any, rest: list[Any], part: Any, share: float) -> Tensor | None:
    """The loss of `training_step` for a measurement. Nothing is logged, and no hook is called."""
    with contextlib.ExitStack() as undo:
        base = private.package_module(trainer, "core").LightningModule
        for module in trainer.lightning_module.modules():
            if isinstance(module, base):
                undo.enter_context(Patch(module, "log", _silenced))
                undo.enter_context(Patch(module, "log_dict", _silenced))
        for logger in trainer.loggers:
            undo.enter_context(Patch(logger, "log_metrics", _silenced))
        output = trainer.strategy.training_step(part, *rest)
    loss: Tensor | None = output["loss"] if isinstance(output, Mapping) else output
    return None if loss is None else loss * share


def _silenced(log: Callable[..., None]) -> Callable[..., None]:
    return lambda *args, **kwargs: None


def _manual_backward(
    fit: Fit, backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if loss.numel() == 1:
        fit.report_batch(None, loss)
    return backward(loss, *args, **kwargs)
