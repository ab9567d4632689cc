"""The callback for the Hugging Face Trainer: `Trainer(..., callbacks=[AutopilotCallback()])`."""

import contextlib
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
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

from autopilot._torch.batch_rows import count_rows
from autopilot._torch.patching import Patch, around
from autopilot._torch.wrappers import optimizer_chain
from autopilot.config.loading import ConfigSource
from autopilot.diagnostics.model_state import preserve_state
from autopilot.errors import AutopilotError
from autopilot.integrations import transformers_private as private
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
from autopilot.state.objects import TrainingObjects
from autopilot.state.serialization import load_file, save_file

__all__ = ["AutopilotCallback"]

# The key of our state in trainer_state.json. Under the class's name, the Trainer might replace the
# callback with a new object on a resume.
_STATE_KEY = "autopilot"
_OBJECTS_FILE = "autopilot_state.pt"  # in each of the Trainer's checkpoints
_TIMINGS = re.compile(r"epoch|num_input_tokens_seen|.*_(runtime|per_second|preparation_time)")
# The classes whose step is known to depend on its batch alone.
_PLAIN_STEPS = ("transformers.trainer.Trainer", "trl.trainer.sft_trainer.SFTTrainer")
_OOM_ADVICE = (
    "If the loss adds up over rows, lower per_device_train_batch_size and raise "
    "gradient_accumulation_steps by the same factor. If it struck in evaluation, lower "
    "per_device_eval_batch_size."
)


class AutopilotCallback(FitCallback, TrainerCallback):
    """Guards and logs each `trainer.train()`.

    Args:
        config: a YAML path, a dict or a `Config`. None means the default policies.
        run_dir: by default a new folder under ./autopilot-runs, or that of the run resumed.
        state: more objects to roll back and resume, as in `wrap`. Weight averages are found and
            rolled back without it.
        split_batches: whether a batch may be split by rows when memory runs out, where that is
            measured to give the same update. If not, the model's call is recomputed whole.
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

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, resumed = _calling_trainer()
        self._close()
        _refuse_unserved(trainer)
        _open_tracker_runs(trainer)
        if self._state and resumed and (resumed / _OBJECTS_FILE).exists():
            load_states(self._state, load_file(resumed / _OBJECTS_FILE))
        model, scaler = trainer.model_wrapped, trainer.accelerator.scaler
        objects = TrainingObjects.of(
            model, trainer.optimizer, trainer.lr_scheduler, scaler, self._state
        )
        saved = state.stateful_callbacks.pop(_STATE_KEY, None)
        steps_left = state.max_steps - state.global_step
        options = run_options(self._run_dir, saved, steps_left, _OOM_ADVICE)
        # A subclass keeps its own clip. Under DeepSpeed the method only reads the engine's norm.
        clips = objects.deepspeed is None and not _overrides(trainer, private.CLIP_GRAD_NORM)
        clip_norm = max(args.max_grad_norm or 0, 0) if clips else objects.backend.clip_norm
        self.fit = fit = Fit(objects, self._config, options, clip_norm)
        _patch_trainer(fit, trainer, self._split_batches)
        if clips and fit.replaces_clip:
            norm = partial(_unclipped_norm, trainer, objects)
            fit.patch(trainer, private.CLIP_GRAD_NORM, lambda _: norm, "its clip hides explosions")
        self._stop_if_told(state, control)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop_if_told(state, control)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        folder = Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        if self._state and args.should_save and folder.is_dir():
            save_file(read_states(self._state), folder / _OBJECTS_FILE)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.fit:
            self.fit.heartbeat()

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self.fit:
            return
        metrics = {}
        for name, value in kwargs["metrics"].items():
            if name in self.fit.watched:
                metrics[name] = value
            if not _TIMINGS.fullmatch(name):
                metrics[re.sub("^eval_", "val_", name)] = value
        self.fit.report_validation(metrics)
        self._stop_if_told(state, control)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close()

    def _stop_if_told(self, state: Any, control: Any) -> None:
        if self.fit and self.fit.open and _must_stop(self.fit, state):
            control.should_training_stop = True

    def _close(self) -> None:
        if self.fit:
            self.fit.close()


class LaunchedCallback(AutopilotCallback):
    """The callback that `autopilot run` adds, which never ends the script with a refusal.

    A set-up that it cannot serve trains unprotected, and it stands aside for a script's own pilot.
    """

    def __init__(self, config: ConfigSource, run_dir: RunDir, opening: Opening) -> None:
        super().__init__(config, run_dir)
        self._opening = opening

    @contextlib.contextmanager
    def added_to(self, trainer: Any) -> Iterator[None]:
        if any(isinstance(each, AutopilotCallback) for each in trainer.callback_handler.callbacks):
            yield
            return
        trainer.add_callback(self)
        try:
            yield
        finally:
            trainer.remove_callback(LaunchedCallback)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close()  # of an earlier attempt, as under auto_find_batch_size
        self.fit = None
        optimizer = optimizer_chain(kwargs["optimizer"])[-1]
        if not guards_of(optimizer):
            with self._opening(self, "the Trainer", [optimizer]):
                super().on_train_begin(args, state, control, **kwargs)


def _calling_trainer() -> tuple[Any, Path | None]:
    """The Trainer up the stack, and the checkpoint that it has resumed. No callback gets these."""
    names = (frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe(1)))
    calls = [one for one in names if isinstance(one.get("self"), Trainer)]
    if not calls:
        raise AutopilotError("an AutopilotCallback works only inside transformers.Trainer.train()")
    given = (call.get("resume_from_checkpoint") for call in calls)
    return calls[0]["self"], next((Path(one) for one in given if isinstance(one, str | Path)), None)


def _must_stop(fit: Fit, state: Any) -> bool:
    """Giving up raises, except in a search: there the trial is scored on its last good weights."""
    return fit.pilot.should_stop if state.is_hyper_param_search else fit.must_stop()


def _overrides(trainer: Any, method: str) -> bool:
    return getattr(getattr(trainer, method), "__func__", None) is not getattr(Trainer, method)


def _refuse_unserved(trainer: Any) -> None:
    private.require_known_trainer(trainer)
    accelerator = trainer.accelerator
    kind = accelerator.distributed_type.value
    if kind in ("MEGATRON_LM", "XLA"):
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
        if isinstance(callback, trackers) and not private.has_started_run(callback):
            callback.setup(trainer.args, trainer.state, trainer.model)


def _unclipped_norm(trainer: Any, objects: TrainingObjects, model: Any) -> Tensor | None:
    """The gradient norm for the Trainer's log, in the place of its clip.

    Given None, the Trainer measures with a clip at infinity, which spreads one NaN to all.
    """
    if objects.sharded:
        return None
    trainer.accelerator.unscale_gradients()
    grads = map(objects.backend.gradient, model.parameters())
    return torch.nn.utils.get_total_norm([grad for grad in grads if grad is not None])


def _patch_trainer(fit: Fit, trainer: Any, split_batches: bool) -> None:
    """The Trainer's events carry no loss, batch or error, so its methods are wrapped."""

    def get_batches(get: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # The Trainer looks at its stop flag only after an update, even in a resumed, stopped run.
        return ([], None) if fit.pilot.should_stop else get(*args, **kwargs)

    def close_on_error(work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return work(*args, **kwargs)
        except BaseException as error:
            fit.close(error)
            raise

    def save_with_state(save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with fit.pilot.long_phase():
            trainer.state.stateful_callbacks[_STATE_KEY] = fit.state()
            try:
                return save(*args, **kwargs)
            finally:
                del trainer.state.stateful_callbacks[_STATE_KEY]

    def close_first(finalize: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # The trackers' callbacks hear of the end before this one does, and end their runs.
        _must_stop(fit, trainer.state)
        fit.close()
        return finalize(*args, **kwargs)

    step = partial(TrainingStep, fit, trainer, split_batches)
    fit.patch(trainer, "training_step", step, "a batch can be neither split nor tested")
    fit.patch(trainer, "get_batch_samples", around(get_batches), "a stop may come an update late")
    fit.patch(trainer, private.RUN_EPOCH, around(close_on_error), "an error ends no run")
    fit.patch(trainer, private.EVALUATE, around(close_on_error), "an error ends no run")
    fit.patch(trainer, private.SAVE_CHECKPOINT, around(save_with_state), "no run can be resumed")
    fit.patch(trainer, private.FINALIZE_TRAINING, around(close_first), "trackers miss the end")


class TrainingStep:
    """Stands in for `trainer.training_step`, to see each loss and to retry on a lack of memory."""

    def __init__(
        self, fit: Fit, trainer: Any, split_batches: bool, step: Callable[..., Tensor]
    ) -> None:
        self._fit, self._trainer, self._step = fit, trainer, step
        self._splits = fit.pilot.updates.memory.may_split = split_batches is not False
        # A trainer with a step of its own may generate, or buffer its batches, as TRL's GRPO does.
        self._repeatable = not _has_own_step(trainer)

    def __call__(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        trainer = self._trainer
        if trainer.is_deepspeed_enabled:  # the update is inside the step, and so is its loss
            self._fit.report_batch(inputs, None)
            return self._step(model, inputs, num_items_in_batch)
        run_part = partial(self._run_part, model, num_items_in_batch)
        weight = partial(_counted_items, trainer)
        batcher, splits = self._fit.micro_batcher, self._splits and isinstance(inputs, Mapping)
        forward = partial(self._forward, model, num_items_in_batch)
        if self._repeatable:
            batcher.offer(inputs, forward, weight, splits)
        loss = batcher.run(inputs, run_part, forward, weight, splits)
        assert loss is not None
        self._fit.report_batch(inputs, loss * trainer.current_gradient_accumulation_steps)
        return loss

    def _run_part(self, model: Any, items: Any, part: Any, share: float) -> Tensor:
        if share == 1:
            return self._step(model, part, items)

        # A loss may be a sum over the update's item count, or ignore that count and be a mean.
        # Taking the share of both the count and the loss is right for either.
        def weighted(backward: Callable[..., None]) -> Callable[..., None]:
            return lambda loss, **kwargs: backward(loss * share, **kwargs)

        with Patch(self._trainer.accelerator, "backward", weighted):
            return self._step(model, part, None if items is None else items * share) * share

    def _forward(self, model: Any, items: Any, part: Any, share: float) -> Tensor:
        """The loss for a measurement. What `compute_loss` counts on the trainer is put back."""
        trainer = self._trainer
        with_graph: list[Tensor] = []  # the step returns its loss detached

        def keep_loss(loss: Tensor, **kwargs: Any) -> None:
            with_graph.append(loss)

        with contextlib.ExitStack() as undo:
            preserve_state([trainer, trainer.state, trainer.control], undo)
            undo.enter_context(Patch(trainer.accelerator, "backward", lambda _: keep_loss))
            undo.enter_context(Patch(trainer, "log", lambda _: lambda *args, **kwargs: None))
            returned = self._run_part(model, items, part, share)
        steps: int = trainer.current_gradient_accumulation_steps
        return (torch.stack(with_graph).sum() if with_graph else returned) * steps


def _has_own_step(trainer: Any) -> bool:
    """Whether the trainer prepares or runs a batch with code from neither of the known classes."""
    owners = [
        k for k in type(trainer).__mro__ if f"{k.__module__}.{k.__name__}" not in _PLAIN_STEPS
    ]
    methods = ("training_step", private.PREPARE_INPUTS)
    return any(method in vars(owner) for owner in (trainer, *owners) for method in methods)


def _counted_items(trainer: Any, part: Any) -> Any:
    """The number of items that the loss is a mean over: the labels that count, or else the rows."""
    labels = part.get("shift_labels", part.get("labels"))
    if not isinstance(labels, Tensor):
        return count_rows(part)
    model = trainer.model
    generates = hasattr(model, "can_generate") and model.can_generate()
    if generates and not model.config.is_encoder_decoder and "shift_labels" not in part:
        labels = labels[..., 1:]  # a causal model predicts all but the first
    return labels.ne(-100).sum()
