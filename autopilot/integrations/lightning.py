"""autopilot under Lightning: `Trainer(callbacks=[AutopilotCallback()])`."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

try:
    from lightning.pytorch import Callback
except ModuleNotFoundError as missing:
    missing.add_note('Install it with: pip install "torch-autopilot[lightning]"')
    raise
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger
from lightning.pytorch.loops.optimization.automatic import Closure, ClosureResult
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden

from autopilot.config_loading import ConfigSource
from autopilot.core.records import MEASURED
from autopilot.integrations._fit import Fit, RunDir, plan_for, unserved
from autopilot.pilot import Pilot
from autopilot.training.microbatch.runner import Weight
from autopilot.training.objects import TrainingObjects
from autopilot.training.sigterm import Terminated

__all__ = ["AutopilotCallback"]

_ADVICE = (
    "Lower the DataLoader's batch_size and raise the Trainer's accumulate_grad_batches by the "
    "same factor."
)
_MANUAL_ADVICE = (
    "With manual optimization the step is the module's own and cannot be retried: lower the "
    "DataLoader's batch_size and accumulate in training_step."
)


class AutopilotCallback(Callback):
    """Guards and logs each `trainer.fit()`.

    Args:
        config: a YAML path, a dict or a `Config`. None means the default policies.
        run_dir: by default a new folder under ./autopilot-runs, or that of the run resumed.
        weight: when memory runs out and a batch is split, `weight(part)` gives a part's share of
            the mean loss: its number of tokens, say. The default is its number of rows.
    """

    def __init__(
        self, config: ConfigSource = None, run_dir: RunDir = None, *, weight: Weight = None
    ) -> None:
        self._config, self._run_dir, self._weight = config, run_dir, weight
        self._fit: Fit | None = None
        self._resumed: str | None = None

    @property
    def pilot(self) -> Pilot | None:
        """That of the present or the latest fit; None before the first."""
        return self._fit.pilot if self._fit else None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        self._fit = self._resumed = None
        name = type(trainer.strategy).__name__
        if isinstance(trainer.strategy, DeepSpeedStrategy) or "XLA" in name:
            raise unserved(name, "it reduces and applies the gradients out of autopilot's sight")
        if isinstance(trainer.strategy, FSDPStrategy):
            raise unserved(name, "its flat shards cannot be judged; use ModelParallelStrategy")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if len(trainer.optimizers) != 1:
            why = "it guards exactly one; call autopilot.wrap for each in on_train_start"
            raise unserved(f"{len(trainer.optimizers)} optimizers", why)
        scheduler = next((each.scheduler for each in trainer.lr_scheduler_configs), None)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        objects = TrainingObjects.of(trainer.model, trainer.optimizers[0], scheduler, scaler)
        objects.norm_by_group = True
        automatic = pl_module.automatic_optimization
        plan = plan_for(
            self._run_dir,
            self._resumed,
            trainer.estimated_stepping_batches - trainer.global_step,
            _ADVICE if automatic else _MANUAL_ADVICE,
            **_tracker_runs(trainer),
        )
        clip_norm = _plain_clip_norm(trainer, pl_module)
        self._fit = fit = Fit(objects, self._config, plan, clip_norm)
        if clip_norm:
            fit.borrow(trainer, "gradient_clip_val", None)
        if automatic:  # no callback hook spans the forward and the backward pass
            loop = trainer.fit_loop.epoch_loop.automatic_optimization
            make = partial(_make_closure, fit, trainer, self._weight, loop._make_closure)
            fit.borrow(loop, "_make_closure", make)
        else:  # `on_before_backward` gets the loss only after the scaler has multiplied it
            backward = partial(_manual_backward, fit, trainer.strategy.backward)
            fit.borrow(trainer.strategy, "backward", backward)
        self._pass_on_stop(trainer)

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._pass_on_stop(trainer)

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._fit:
            self._fit.alive()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:  # there is none yet during the sanity check
            self._fit.validated(_logged_in_this_stage(trainer))
            self._pass_on_stop(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._pass_on_stop(trainer)
        self._close(trainer, None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        signalled = isinstance(exception, SIGTERMException)  # an exit with status 0
        self._close(trainer, Terminated() if signalled else exception)

    def state_dict(self) -> dict[str, Any]:
        return {"state": self._fit.state()} if self._fit else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed = state_dict["state"]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fit": None}  # spawned ranks get a copy of the callback

    def _pass_on_stop(self, trainer: Any) -> None:
        if self._fit and self._fit.open and self._fit.must_stop():
            trainer.should_stop = True
            # A stop is final, and Lightning would train on until these are met.
            self._fit.borrow(trainer.fit_loop, "min_epochs", 0)
            self._fit.borrow(trainer.fit_loop.epoch_loop, "min_steps", None)

    def _close(self, trainer: Any, error: BaseException | None) -> None:
        if not self._fit:
            return
        if trainer.checkpoint_callbacks:  # they come after this one, and may still save
            self._fit.state()
        self._fit.close(error)


def _plain_clip_norm(trainer: Any, module: Any) -> float | None:
    """The Trainer's clip, unless it is by value or the module does its own."""
    own = is_overridden("configure_gradient_clipping", module, LightningModule)
    by_norm = trainer.gradient_clip_algorithm in (None, "norm")
    return max(trainer.gradient_clip_val or 0, 0) if by_norm and not own else None


def _tracker_runs(trainer: Any) -> dict[str, Any]:
    runs: dict[str, Any] = {}
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if isinstance(logger, MLFlowLogger):
            runs.setdefault("mlflow_run", (logger._tracking_uri, logger.run_id))
        elif isinstance(logger, WandbLogger):
            runs.setdefault("wandb_run", logger.experiment)
    return runs


def _logged_in_this_stage(trainer: Any) -> dict[str, Tensor]:
    """`trainer.callback_metrics` mixes training with validation, and keeps stale values."""
    return dict(trainer._logger_connector.metrics["callback"])


def _make_closure(
    fit: Fit,
    trainer: Any,
    weight: Weight,
    make: Callable[..., Any],
    kwargs: OrderedDict[str, Any],
    optimizer: Any,
    batch_idx: int,
) -> Closure:
    """A closure that runs Lightning's own on the batch, or on each part of it."""
    batch = kwargs.get("batch")
    extra: dict[str, Any] = {}
    zeroed = False

    def attempt(part: Any, share: float) -> Tensor | None:
        nonlocal zeroed
        arguments = kwargs if part is batch else OrderedDict(kwargs, batch=part)
        closure = make(arguments, optimizer, batch_idx)
        if zeroed:
            closure._zero_grad_fn = None
        if share != 1 and (backward := closure._backward_fn):
            closure._backward_fn = lambda loss: backward(loss * share)
        result = closure.closure()
        zeroed = True
        extra.update(result.extra)
        return None if result.loss is None else result.loss * share

    def run() -> ClosureResult:
        obstacle = None if "batch" in kwargs else "This training_step fetches its own batches."
        loss = fit.accumulator.run(batch, attempt, weight, obstacle)
        fit.trained_on(batch, None if loss is None else loss * trainer.accumulate_grad_batches)
        if wanted := fit.watched.difference(MEASURED):
            logged = _logged_in_this_stage(trainer)
            fit.measured({name: logged[name] for name in wanted if name in logged})
        return ClosureResult(loss, extra=extra)

    return Closure(run)


def _manual_backward(
    fit: Fit, backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if loss.numel() == 1:
        fit.trained_on(None, loss)
    return backward(loss, *args, **kwargs)
