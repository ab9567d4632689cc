"""The callback for the Hugging Face Trainer: `Trainer(..., callbacks=[AutopilotCallback()])`."""

import inspect
import re
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

try:
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError as missing:
    missing.add_note('Install it with: pip install "torch-autopilot[transformers]"')
    raise
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from autopilot.config.loading import ConfigSource
from autopilot.errors import AutopilotError
from autopilot.integrations import _transformers_compat as compat
from autopilot.integrations._fit import Fit, RunDir, session_options, unserved
from autopilot.integrations._state_objects import load_states, read_states
from autopilot.integrations._transformers_batches import TrainingStep
from autopilot.pilot import Pilot
from autopilot.state.objects import TrainingObjects
from autopilot.state.serialization import load_file, save_file

__all__ = ["AutopilotCallback"]

# The key of our state in trainer_state.json. Under the class's name, the Trainer might replace the
# callback with a new object on a resume.
_STATE_KEY = "autopilot"
_OBJECTS_FILE = "autopilot_state.pt"  # in each of the Trainer's checkpoints
_TIMINGS = re.compile(r"epoch|num_input_tokens_seen|.*_(runtime|per_second|preparation_time)")
_OOM_ADVICE = (
    "Lower per_device_train_batch_size and raise gradient_accumulation_steps by the same factor, "
    "or, if it struck in evaluation, lower per_device_eval_batch_size."
)


class AutopilotCallback(TrainerCallback):
    """Guards and logs each `trainer.train()`.

    Args:
        config: a YAML path, a dict or a `Config`. None means the default policies.
        run_dir: by default a new folder under ./autopilot-runs, or that of the run resumed.
        state: more objects to roll back and resume, as in `wrap`. Weight averages are found and
            rolled back without it.
        split_batches: whether a batch may be split by rows when memory runs out, where its loss is
            measured to add up over them.
    """

    def __init__(
        self,
        config: ConfigSource = None,
        run_dir: RunDir = None,
        *,
        state: Mapping[str, Any] | None = None,
        split_batches: bool = True,
    ) -> None:
        self._config, self._run_dir, self._state = config, run_dir, state
        self._split_batches = split_batches
        self._fit: Fit | None = None

    @property
    def pilot(self) -> Pilot | None:
        """The pilot of the present or the latest training. It is None before the first."""
        return self._fit.pilot if self._fit else None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = _calling_trainer()
        self._close()
        _refuse_unserved(trainer)
        _open_tracker_runs(trainer)
        resumed = _resumed_folder() if self._state else None
        if resumed and (resumed / _OBJECTS_FILE).exists():
            load_states(self._state, load_file(resumed / _OBJECTS_FILE))
        model, scaler = trainer.model_wrapped, trainer.accelerator.scaler
        objects = TrainingObjects.of(
            model, trainer.optimizer, trainer.lr_scheduler, scaler, self._state
        )
        saved = state.stateful_callbacks.pop(_STATE_KEY, None)
        steps_left = state.max_steps - state.global_step
        options = session_options(self._run_dir, saved, steps_left, _OOM_ADVICE)
        own_clip = _overrides(trainer, compat.CLIP_GRAD_NORM)
        clip_norm = None if own_clip else max(args.max_grad_norm or 0, 0)
        self._fit = fit = Fit(objects, self._config, options, clip_norm)
        # The Trainer's events carry no loss, batch or error, and come after its clip.
        fit.patch(trainer, "training_step", TrainingStep(fit, trainer, self._split_batches))
        for name, wrapper in _METHOD_WRAPPERS.items():
            fit.patch(trainer, name, partial(wrapper, fit, trainer, getattr(trainer, name)))
        if not own_clip:
            fit.patch(trainer, compat.CLIP_GRAD_NORM, partial(_unclipped_norm, trainer, objects))
        self._stop_if_told(state, control)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop_if_told(state, control)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        folder = Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        if self._state and args.should_save and folder.is_dir():
            save_file(read_states(self._state), folder / _OBJECTS_FILE)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._fit:
            self._fit.heartbeat()

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._fit:
            return
        metrics = {}
        for name, value in kwargs["metrics"].items():
            if name in self._fit.watched:
                metrics[name] = value
            if not _TIMINGS.fullmatch(name):
                metrics[re.sub("^eval_", "val_", name)] = value
        self._fit.report_validation(metrics)
        self._stop_if_told(state, control)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close()

    def _stop_if_told(self, state: Any, control: Any) -> None:
        if self._fit and self._fit.open and _must_stop(self._fit, state):
            control.should_training_stop = True

    def _close(self) -> None:
        if self._fit:
            self._fit.close()


def _calling_trainer() -> Any:
    """The Trainer up the stack. It gives its callbacks everything but itself."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(trainer := frame.f_locals.get("self"), Trainer):
            return trainer
        frame = frame.f_back
    raise AutopilotError("this AutopilotCallback works only inside transformers.Trainer.train()")


def _must_stop(fit: Fit, state: Any) -> bool:
    """Giving up raises, except in a search: there the trial is scored on its last good weights."""
    return fit.pilot.should_stop if state.is_hyper_param_search else fit.must_stop()


def _overrides(trainer: Any, method: str) -> bool:
    return getattr(getattr(trainer, method), "__func__", None) is not getattr(Trainer, method)


def _resumed_folder() -> Path | None:
    """The checkpoint that the calling Trainer has resumed, of which it tells no callback."""
    for frame, _ in traceback.walk_stack(None):
        folder = frame.f_locals.get("resume_from_checkpoint")
        if isinstance(frame.f_locals.get("self"), Trainer) and isinstance(folder, str | Path):
            return Path(folder)
    return None


def _refuse_unserved(trainer: Any) -> None:
    compat.require_known_trainer(trainer)
    accelerator = trainer.accelerator
    kind = accelerator.distributed_type.value
    if kind in ("DEEPSPEED", "MEGATRON_LM", "XLA"):
        raise unserved(kind, "it reduces and applies the gradients out of autopilot's sight")
    if kind == "FSDP" and not accelerator.is_fsdp2:
        raise unserved("FSDP version 1", "its flat shards cannot be judged; use version 2")
    if re.search("lomo|layerwise", optimizer := trainer.args.optim.value):
        raise unserved(f"optim={optimizer}", "it updates the weights during the backward pass")


def _open_tracker_runs(trainer: Any) -> None:
    """Starts the runs of tracker callbacks that are listed after this one, so as to join them."""
    from transformers.integrations.integration_utils import MLflowCallback, WandbCallback

    trackers: tuple[type[Any], ...] = (MLflowCallback, WandbCallback)
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, trackers) and not compat.has_started_run(callback):
            callback.setup(trainer.args, trainer.state, trainer.model)


def _unclipped_norm(trainer: Any, objects: TrainingObjects, model: Any) -> Tensor | None:
    """The gradient norm for the Trainer's log, in the place of its clip.

    Given None, the Trainer measures with a clip at infinity, which spreads one NaN to all.
    """
    if objects.sharded:
        return None
    trainer.accelerator.unscale_gradients()
    grads = [p.grad for p in model.parameters() if p.grad is not None]
    return torch.nn.utils.get_total_norm(grads)


def _get_batch_samples(fit: Fit, trainer: Any, get: Callable[..., Any], *a: Any, **k: Any) -> Any:
    # The Trainer looks at its stop flag only after an update, even when it resumes a stopped run.
    return ([], None) if fit.pilot.should_stop else get(*a, **k)


def _close_on_error(fit: Fit, trainer: Any, work: Callable[..., Any], *a: Any, **k: Any) -> Any:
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


def _close_first(fit: Fit, trainer: Any, finalize: Callable[..., Any], *a: Any, **k: Any) -> Any:
    # The trackers' callbacks hear of the end before this one does, and end their runs.
    _must_stop(fit, trainer.state)
    fit.close()
    return finalize(*a, **k)


# Each is called with the fit, the trainer and the method that it wraps, then the arguments.
_METHOD_WRAPPERS: dict[str, Callable[..., Any]] = {
    "get_batch_samples": _get_batch_samples,
    compat.RUN_EPOCH: _close_on_error,
    compat.EVALUATE: _close_on_error,
    compat.SAVE_CHECKPOINT: _save_checkpoint,
    compat.FINALIZE_TRAINING: _close_first,
}
