"""Measures whether a loss and its gradients add up over the rows of a batch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from autopilot._torch import rng
from autopilot._torch.batch_rows import Weight, count_rows, shares_of, take_rows
from autopilot._torch.out_of_memory import is_out_of_memory
from autopilot.diagnostics.sandbox import copy_batch, loss_sandbox
from autopilot.loop.oom.errors import free_memory
from autopilot.loop.oom.rows import StillRandomness, normalizes_over_rows, sampled_gradient
from autopilot.state.objects import TrainingObjects

# The loss of some rows times a share, with its graph. None where they are to be left out.
SharedLoss = Callable[[Any, float], Tensor | None]

Kind = Literal[
    "mean",  # of the parts' losses, by their weights
    "sum",
    "other_mean",  # by weights that were not given
    "related",  # the rows affect each other
    "batch_norm",
    "raises",  # on a part of the batch
    "too_large",  # not even two rows fit
    "no_signal",  # the loss is zero or not finite, so this batch shows nothing
]


class Additivity(NamedTuple):
    """How the loss of a batch follows from those of its parts, or why that is not known."""

    kind: Kind
    detail: str = ""  # the error, for `raises`

    @property
    def adds_up(self) -> bool:
        return self.kind in ("mean", "sum")


def measure_additivity(
    objects: TrainingObjects, loss: SharedLoss, batch: Any, most: int, weight: Weight = None
) -> Additivity:
    """Runs samples of at most `most` rows whole and in two parts, and compares the results.

    It takes fewer rows until they fit. Where two fit only without gradients, the losses alone are
    compared. It runs on this rank alone, and leaves the model and the generators as they were.
    """
    if normalizes_over_rows(objects.model):
        return Additivity("batch_norm")
    size, with_gradients = max(most, 2), True
    while True:
        try:
            return Additivity(_over_samples(objects, loss, batch, size, weight, with_gradients))
        except Exception as error:
            if not is_out_of_memory(error):
                return Additivity("raises", f"{type(error).__name__}: {error}"[:200])
        free_memory()
        if not with_gradients:
            return Additivity("too_large")
        size, with_gradients = (size + 1) // 2 if size > 2 else 2, size > 2


def _over_samples(
    objects: TrainingObjects,
    loss: SharedLoss,
    batch: Any,
    size: int,
    weight: Weight,
    with_gradients: bool,
) -> Kind:
    """A sample takes every n-th row, since a batch may be sorted by length or by class."""
    rows = count_rows(batch) or 0
    stride = -(-rows // size)
    run = partial(_run, objects, loss, with_gradients)
    found: set[Kind] = set()
    for sample in (range(first, rows, stride) for first in range(stride)):
        shared = _two_parts(batch, rows, sample, weight)
        if shared is None:
            continue
        (whole,), tolerance = run([(take_rows(batch, rows, sample), 1.0)])
        results, _ = run(shared)
        found.add(_compare(whole, results, [share for _, share in shared], tolerance))
    found.discard("no_signal")
    if len(found) > 1:
        return "other_mean" if found == {"mean", "other_mean"} else "related"
    return found.pop() if found else "no_signal"


def _two_parts(
    batch: Any, rows: int, sample: range, weight: Weight
) -> list[tuple[Any, float]] | None:
    """Each with its share. Neither may be without one, or a sum would look like a mean."""
    # After an odd number of rows, so that a loss over neighbouring pairs shows.
    for cut in sorted(range(1, len(sample), 2), key=lambda cut: abs(2 * cut - len(sample))):
        parts = [(take_rows(batch, rows, span), len(span)) for span in (sample[:cut], sample[cut:])]
        if all(shares := shares_of(parts, weight)):
            return [(part, share) for (part, _), share in zip(parts, shares, strict=True)]
    return None


def _run(
    objects: TrainingObjects,
    loss: SharedLoss,
    with_gradients: bool,
    parts: Sequence[tuple[Any, float]],
) -> tuple[list[Tensor], float]:
    """For each part, a vector of its loss and then its gradient. Also what rounding may do.

    The parts run one after the other, so that one which changes the model for the next shows.
    """
    results = []
    with loss_sandbox(objects), StillRandomness() as still, torch.set_grad_enabled(with_gradients):
        for part, share in parts:
            with rng.preserved(objects.devices):
                value = loss(copy_batch(part), share)
                gradient = sampled_gradient(value, objects.optimized())
            number = 0.0 if value is None else float(value.detach())
            results.append(torch.cat([gradient.new_tensor([number]), gradient]))
    return results, still.tolerance


def _compare(whole: Tensor, shared: list[Tensor], shares: list[float], tolerance: float) -> Kind:
    """`shared` are the parts' results, which have been multiplied by their `shares`."""
    if not (whole.isfinite().all() and whole.any()):
        return "no_signal"
    parts = [result / share for result, share in zip(shared, shares, strict=True)]
    if _is_total(whole, shared, tolerance):
        return "mean"
    if _is_total(whole, parts, tolerance):
        return "sum"
    first, second = (part.nan_to_num() for part in parts)  # 0/0 for padding alone
    share = ((whole - second) @ (first - second) / (first - second).square().sum()).clamp(0, 1)
    fits = _is_total(whole, [first * share, second * (1 - share)], tolerance)
    return "other_mean" if fits else "related"


def _is_total(whole: Tensor, terms: list[Tensor], tolerance: float) -> bool:
    """Whether the losses add up, and the gradients too. Terms may cancel, so they set the scale."""
    stacked = torch.stack(terms)
    error = stacked.sum(0) - whole
    return all(
        error[span].norm() <= tolerance * stacked[:, span].norm(dim=1).sum() < torch.inf
        for span in (slice(1), slice(1, None))
    )
