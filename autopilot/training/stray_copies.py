"""Finding a copy of the model, such as an EMA, that has taken in a NaN and was not rolled back."""

import gc
import math
from collections.abc import Iterator

import torch
from torch import nn

from autopilot.torch_utils.chunks import extremes, read_all
from autopilot.torch_utils.subclasses import plain_tensors
from autopilot.torch_utils.tree import size_of
from autopilot.training.objects import TrainingObjects


def damaged_copy_warning(objects: TrainingObjects) -> str | None:
    """A warning if a live module of the model's class and shapes holds NaN, and the model not.

    It searches the interpreter's objects, so it is for the moment after a rollback only.
    """
    if not any(True for _ in _damaged_copies(objects.model)):
        return None
    gc.collect()  # the model of an earlier trial may only be waiting to be freed
    for name in _damaged_copies(objects.model):
        return (
            f"a copy of the model still holds NaN in '{name}' after the rollback. If it is an "
            "average of the weights, such as an EMA, it will stay NaN: pass it as "
            'state={"ema": ema}, so that it is rolled back too'
        )
    return None


def _damaged_copies(model: nn.Module) -> Iterator[str]:
    """The name of a parameter with NaN, for each copy that has one."""
    # An average may be of the network inside a wrapper, such as a LightningModule.
    half = size_of(model.parameters()) / 2
    originals = [
        model,
        *(child for child in model.children() if size_of(child.parameters()) > half),
    ]
    for original in originals:
        if _parameter_with_nan(original):
            continue
        for other in gc.get_referrers(type(original)):
            is_copy = type(other) is type(original) and _shapes(other) == _shapes(original)
            if is_copy and (name := _parameter_with_nan(other)):
                yield name


def _shapes(module: nn.Module) -> list[torch.Size]:
    return [p.shape for p in module.parameters() if not nn.parameter.is_lazy(p)]


@torch.no_grad()
def _parameter_with_nan(module: nn.Module) -> str | None:
    parts = [
        (name, plain)
        for name, parameter in module.named_parameters()
        for plain in (() if nn.parameter.is_lazy(parameter) else plain_tensors(parameter))
        if plain.numel() and plain.is_floating_point() and plain.element_size() > 1
    ]
    ends = read_all([extremes(plain) for _, plain in parts])
    damaged = (name for (name, _), (_, high) in zip(parts, ends, strict=True) if math.isnan(high))
    return next(damaged, None)
