"""autopilot under the Hugging Face Trainer: `Trainer(..., callbacks=[AutopilotCallback()])`."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

try:
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError as missing:
    missing.add_note('Install it with: pip install "torch-autopilot[transformers]"')
    raise

from autopilot.config_loading import ConfigSource
from autopilot.core.errors import AutopilotError
from autopilot.integrations._fit import Fit, RunDir, plan_for, swapped, unserved
from autopilot.pilot import Pilot
from autopilot.training.microbatch.splitting import count_rows
from autopilot.training.objects import TrainingObjects

__all__ = ["AutopilotCallback"]

# Not the class's name: under that, the Trainer may replace the callback with a new object.
_STATE_KEY = "autopilot"
_TIMINGS = re.compile(r"epoch|num_input_tokens_seen|.*_(runtime|per_second|preparation_time)")
_ADVICE = (
    "Lower per_device_train_batch_size and raise gradient_accumulation_steps by the same factor, "
    "or, if it struck in evaluation, lower per_device_eval_batch_size."
)


class AutopilotCallback(TrainerCallback):
    """Guards and logs each `trainer.train()`.

    Args:
        config: a YAML path, a dict or a `Config`. None means the default policies.
        run_dir: by default a new folder under ./autopilot-runs, or that of the run resumed.
    """

    def __init__(self, config: ConfigSource = None, run_dir: RunDir = None) -> None:
        self._config, self._run_dir = config, run_dir
        self._fit: Fit | None = None

    @property
    def pilot(self) -> Pilot | None:
        """That of the present or the latest training; None before the first."""
        return self._fit.pilot if self._fit else None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = _calling_trainer()
        self._close()
        _refuse_unserved(trainer)
        _open_tracker_runs(trainer)
        objects = TrainingObjects.of(
            trainer.model_wrapped,
            trainer.optimizer,
            trainer.lr_scheduler,
            trainer.accelerator.scaler,
        )
        saved = state.stateful_callbacks.pop(_STATE_KEY, None)
        plan = plan_for(self._run_dir, saved, state.max_steps - state.global_step, _ADVICE)
        clip_norm = max(args.max_grad_norm or 0, 0)
        self._fit = fit = Fit(objects, self._config, plan, clip_norm)
        # The Trainer's events carry no loss, batch or error, and come after its clip.
        for name, stand_in in _STAND_INS.items():
            fit.borrow(trainer, name, partial(stand_in, fit, trainer, getattr(trainer, name)))
        fit.borrow(trainer, "_clip_grad_norm", partial(_norm_without_clipping, trainer, objects))
        self._pass_on_stop(control)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._pass_on_stop(control)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._fit:
            self._fit.alive()

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._fit:
            return
        metrics = {}
        for name, value in kwargs["metrics"].items():
            if name in self._fit.watched:
                metrics[name] = value
            if not _TIMINGS.fullmatch(name):
                metrics[re.sub("^eval_", "val_", name)] = value
        self._fit.validated(metrics)
        self._pass_on_stop(control)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close()

    def _pass_on_stop(self, control: Any) -> None:
        if self._fit and self._fit.open and self._fit.must_stop():
            control.should_training_stop = True

    def _close(self) -> None:
        if self._fit:
            self._fit.close()


def _calling_trainer() -> Any:
    """The Trainer gives its callbacks everything but itself."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(trainer := frame.f_locals.get("self"), Trainer):
            return trainer
        frame = frame.f_back
    raise AutopilotError("this AutopilotCallback works only inside transformers.Trainer.train()")


def _refuse_unserved(trainer: Any) -> None:
    accelerator = trainer.accelerator
    kind = accelerator.distributed_type.value
    if kind in ("DEEPSPEED", "MEGATRON_LM", "XLA"):
        raise unserved(kind, "it reduces and applies the gradients out of autopilot's sight")
    if kind == "FSDP" and not accelerator.is_fsdp2:
        raise unserved("FSDP version 1", "its flat shards cannot be judged; use version 2")
    if re.search("lomo|layerwise", optimizer := trainer.args.optim.value):
        raise unserved(f"optim={optimizer}", "it updates the weights during the backward pass")


def _open_tracker_runs(trainer: Any) -> None:
    """A tracker's callback that is listed after this one has not started its run yet."""
    from transformers.integrations.integration_utils import MLflowCallback, WandbCallback

    trackers: tuple[type[Any], ...] = (MLflowCallback, WandbCallback)
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, trackers) and not callback._initialized:
            callback.setup(trainer.args, trainer.state, trainer.model)


def _training_step(
    fit: Fit,
    trainer: Any,
    step: Callable[..., Tensor],
    model: Any,
    inputs: Any,
    num_items_in_batch: Any = None,
) -> Tensor:
    def attempt(part: Any, share: float) -> Tensor:
        if share == 1:
            return step(model, part, num_items_in_batch)
        # A loss may be a sum over the update's item count, or ignore that count and be a mean.
        # Taking the share of both the count and the loss is right for either.
        items = None if num_items_in_batch is None else num_items_in_batch * share
        whole = trainer.accelerator.backward
        with swapped(trainer.accelerator, "backward", lambda loss, **k: whole(loss * share, **k)):
            return step(model, part, items) * share

    obstacle = None if isinstance(inputs, Mapping) else "This Trainer's batch is not a mapping."
    loss = fit.accumulator.run(inputs, attempt, partial(_items, trainer), obstacle)
    assert loss is not None
    fit.trained_on(inputs, loss * trainer.current_gradient_accumulation_steps)
    return loss


def _items(trainer: Any, part: Any) -> Any:
    """What the loss is a mean over: the labels that count, else the rows."""
    labels = part.get("shift_labels", part.get("labels"))
    if not isinstance(labels, Tensor):
        return count_rows(part)
    model = trainer.model
    generates = hasattr(model, "can_generate") and model.can_generate()
    if generates and not model.config.is_encoder_decoder and "shift_labels" not in part:
        labels = labels[..., 1:]  # a causal model predicts all but the first
    return labels.ne(-100).sum()


def _norm_without_clipping(trainer: Any, objects: TrainingObjects, model: Any) -> Tensor | None:
    """For the Trainer's log. Given None it measures for itself, which spreads a NaN to all."""
    if objects.sharded:
        return None
    trainer.accelerator.unscale_gradients()
    grads = [p.grad for p in model.parameters() if p.grad is not None]
    return torch.nn.utils.get_total_norm(grads)


def _get_batch_samples(fit: Fit, trainer: Any, get: Callable[..., Any], *a: Any, **k: Any) -> Any:
    # The Trainer looks at its stop flag only after an update, even when it resumes a stopped run.
    return ([], None) if fit.pilot.should_stop else get(*a, **k)


def _closing_on_error(fit: Fit, trainer: Any, work: Callable[..., Any], *a: Any, **k: Any) -> Any:
    try:
        return work(*a, **k)
    except BaseException as error:
        fit.close(error)
        raise


def _save_checkpoint(fit: Fit, trainer: Any, save: Callable[..., Any], *a: Any, **k: Any) -> Any:
    with fit.pilot.long_phase():
        trainer.state.stateful_callbacks[_STATE_KEY] = fit.state()
        try:
            return save(*a, **k)
        finally:
            del trainer.state.stateful_callbacks[_STATE_KEY]


def _closing_first(fit: Fit, trainer: Any, finalize: Callable[..., Any], *a: Any, **k: Any) -> Any:
    # The trackers' callbacks hear of the end before this one does, and end their runs.
    fit.must_stop()
    fit.close()
    return finalize(*a, **k)


_STAND_INS: dict[str, Callable[..., Any]] = {
    "training_step": _training_step,
    "get_batch_samples": _get_batch_samples,
    "_run_epoch": _closing_on_error,
    "_evaluate": _closing_on_error,
    "_save_checkpoint": _save_checkpoint,
    "_finalize_training": _closing_first,
}
