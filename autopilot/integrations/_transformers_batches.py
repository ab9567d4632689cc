"""Running the Hugging Face Trainer's batches, in micro-batches where that gives the same update."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from autopilot.diagnostics.preserve import preserve_contents
from autopilot.integrations import _transformers_compat as compat
from autopilot.integrations._fit import Fit, patched
from autopilot.training.microbatch.splitting import count_rows

# The classes whose loss is a mean over independent rows. A preference trainer's is not: its batch
# is the chosen answers followed by the rejected ones, and a part would pair the wrong rows.
_ROW_WISE = ("transformers.trainer.Trainer", "trl.trainer.sft_trainer.SFTTrainer")
_OPT_IN = "If the loss is a mean over independent rows, pass AutopilotCallback(split_batches=True)."


class TrainingStep:
    """Stands in for `trainer.training_step`, to see each loss and to retry on a lack of memory."""

    def __init__(self, fit: Fit, trainer: Any, split_batches: bool | None) -> None:
        self._fit, self._trainer = fit, trainer
        self._step: Callable[..., Tensor] = trainer.training_step
        self._trusted = bool(split_batches)
        self._own_loss = _own_loss(trainer) if split_batches is None else None
        self._forbidden = split_batches is False
        # A trainer with a step of its own may generate, or buffer its batches, as TRL's GRPO does.
        self._repeatable = not _own_method(trainer, "training_step", compat.PREPARE_INPUTS)

    def __call__(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        trainer = self._trainer
        run_part = partial(self._run_part, model, num_items_in_batch)
        weight = partial(_counted_items, trainer)
        batcher, obstacle = self._fit.micro_batcher, self._obstacle(inputs)
        if self._repeatable:
            forward = partial(self._forward, model, num_items_in_batch)
            batcher.offer(inputs, forward, weight, obstacle)
        loss = batcher.run(inputs, run_part, weight, obstacle)
        assert loss is not None
        self._fit.report_batch(inputs, loss * trainer.current_gradient_accumulation_steps)
        return loss

    def _run_part(self, model: Any, items: Any, part: Any, share: float) -> Tensor:
        if share == 1:
            return self._step(model, part, items)
        # A loss may be a sum over the update's item count, or ignore that count and be a mean.
        # Taking the share of both the count and the loss is right for either.
        accelerator = self._trainer.accelerator
        backward = accelerator.backward
        with patched(accelerator, "backward", lambda loss, **k: backward(loss * share, **k)):
            return self._step(model, part, None if items is None else items * share) * share

    def _forward(self, model: Any, items: Any, part: Any, share: float) -> Tensor:
        """The loss for the paired test. What `compute_loss` counts on the trainer is put back."""
        trainer = self._trainer
        with contextlib.ExitStack() as undo:
            preserve_contents([trainer, trainer.state, trainer.control], undo)
            undo.enter_context(patched(trainer.accelerator, "backward", lambda *_, **__: None))
            undo.enter_context(patched(trainer, "log", lambda *_, **__: None))
            steps: int = trainer.current_gradient_accumulation_steps
            return self._run_part(model, items, part, share) * steps

    def _obstacle(self, inputs: Any) -> str | None:
        """Why this batch must not be split, in words."""
        if self._forbidden:
            return "The callback has split_batches=False."
        if not isinstance(inputs, Mapping):
            return "This Trainer's batch is not a mapping."
        if self._trusted:
            return None
        if self._own_loss:
            return f"{self._own_loss} may relate rows to each other, so none is split. {_OPT_IN}"
        if inputs.get("return_loss") is True:
            return f"A loss without labels, as CLIP's, may compare the rows of a batch. {_OPT_IN}"
        lengths = {len(t) for t in inputs.values() if isinstance(t, Tensor) and t.ndim} - {1}
        if len(lengths) > 1:
            return f"The tensors of this batch differ in their first dimension. {_OPT_IN}"
        return None


def _own_loss(trainer: Any) -> str | None:
    """The name of the code that computes the loss, if it is not known to treat rows apart."""
    if trainer.compute_loss_func is not None:
        return "compute_loss_func"
    return _own_method(trainer, "compute_loss", "training_step")


def _own_method(trainer: Any, *methods: str) -> str | None:
    """The first of these methods that the trainer has from neither of the known classes."""
    for method in methods:
        if method in vars(trainer):
            return method
        for kind in type(trainer).__mro__:
            if method in vars(kind) and f"{kind.__module__}.{kind.__name__}" not in _ROW_WISE:
                return f"{kind.__name__}.{method}"
    return None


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
