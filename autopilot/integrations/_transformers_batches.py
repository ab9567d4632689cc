"""Running the Hugging Face Trainer's batches, in micro-batches where that gives the same update."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autopilot.diagnostics.sandbox import preserve_contents
from autopilot.integrations import _transformers_compat as compat
from autopilot.integrations._fit import Fit, patched
from autopilot.loop.splitting import count_rows

# The classes whose step is known to depend on its batch alone.
_PLAIN_STEPS = ("transformers.trainer.Trainer", "trl.trainer.sft_trainer.SFTTrainer")


class TrainingStep:
    """Stands in for `trainer.training_step`, to see each loss and to retry on a lack of memory."""

    def __init__(self, fit: Fit, trainer: Any, split_batches: bool) -> None:
        self._fit, self._trainer = fit, trainer
        self._step: Callable[..., Tensor] = trainer.training_step
        self._forbidden = split_batches is False
        # A trainer with a step of its own may generate, or buffer its batches, as TRL's GRPO does.
        self._repeatable = not _has_own_step(trainer)

    def __call__(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        trainer = self._trainer
        run_part = partial(self._run_part, model, num_items_in_batch)
        weight = partial(_counted_items, trainer)
        batcher, obstacle = self._fit.micro_batcher, self._obstacle(inputs)
        forward = partial(self._forward, model, num_items_in_batch)
        if self._repeatable:
            batcher.offer(inputs, forward, weight, obstacle)
        loss = batcher.run(inputs, run_part, forward, weight, obstacle)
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
        """The loss for a measurement. What `compute_loss` counts on the trainer is put back."""
        trainer = self._trainer
        with_graph: list[Tensor] = []  # the step returns its loss detached
        with contextlib.ExitStack() as undo:
            preserve_contents([trainer, trainer.state, trainer.control], undo)
            undo.enter_context(
                patched(trainer.accelerator, "backward", lambda loss, **_: with_graph.append(loss))
            )
            undo.enter_context(patched(trainer, "log", lambda *_, **__: None))
            returned = self._run_part(model, items, part, share)
        steps: int = trainer.current_gradient_accumulation_steps
        return (torch.stack(with_graph).sum() if with_graph else returned) * steps

    def _obstacle(self, inputs: Any) -> str | None:
        """Why this batch must not be split, in words."""
        if self._forbidden:
            return "The callback has split_batches=False."
        if not isinstance(inputs, Mapping):
            return "This Trainer's batch is not a mapping."
        return None


def _has_own_step(trainer: Any) -> bool:
    """Whether the trainer prepares or runs a batch with code from neither of the known classes."""
    owners = [
        k for k in type(trainer).__mro__ if f"{k.__module__}.{k.__name__}" not in _PLAIN_STEPS
    ]
    methods = ("training_step", compat.PREPARE_INPUTS)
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
