"""Measures whether a loss and its gradients add up over the rows of a batch."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from autopilot._torch import private, rng
from autopilot._torch.tensors import tensors_in
from autopilot.diagnostics.sandbox import copy_batch, loss_sandbox
from autopilot.loop.oom.errors import free_memory, is_out_of_memory
from autopilot.loop.oom.splitting import Weight, count_rows, shares_of, take_rows
from autopilot.state.objects import TrainingObjects

# What stands for the draws of each operator, from its arguments.
_TYPICAL: dict[str, Callable[[dict[str, Any]], Any]] = {
    "bernoulli": lambda given: 1,
    "exponential": lambda given: 1,
    "rand": lambda given: 0.5,
    "randn": lambda given: 0.5,
    "uniform": lambda given: (given.get("from", 0) + given.get("to", 1)) / 2,
    "normal": lambda given: given.get("mean", 0) + given.get("std", 1) / 2,
    "randint": lambda given: (given.get("low", 0) + given["high"]) // 2,
    "random": lambda given: (given.get("from", 0) + (given.get("to") or 2)) // 2,
    "multinomial": lambda given: given["self"].argmax(-1, keepdim=True),
}


class StillRandomness(private.DispatchMode):
    """A dispatch mode in which dropout drops nothing, and other draws are one typical value.

    A seed would not do: which draw a row gets depends on the shape of the tensor. A permutation
    stays random, since it relates rows to each other.
    """

    def __init__(self) -> None:
        super().__init__()
        self.precision = 0.0  # the rounding error of the coarsest type that an operator returned

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.name().partition("::")[2].partition(".")[0].rstrip("_").removesuffix("_like")
        given = dict(zip(private.argument_names(func), args, strict=False))
        # Fused kernels, as for attention and RNNs, take their dropout as an argument.
        for rate in ("p",) if name == "native_dropout" else ("dropout_p", "dropout"):
            if rate in given:
                args = [0.0 if key == rate else value for key, value in given.items()]
        result = func(*args, **(kwargs or {}))
        if name in _TYPICAL:
            result.copy_(torch.as_tensor(_TYPICAL[name](given | (kwargs or {}))))
        if isinstance(result, Tensor) and result.is_floating_point():
            # An accelerator may multiply float32 as TF32, which is as precise as float16.
            rounded = result.dtype is torch.float32 and not result.is_cpu
            dtype = torch.float16 if rounded else result.dtype
            if dtype.itemsize > 1:  # eight bits only store, and round each row alike
                self.precision = max(self.precision, torch.finfo(dtype).eps)
        return result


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

_GRADIENT_ENTRIES = 1024  # compared for each parameter, so that no whole gradient is kept
_ROUNDINGS = 8  # times the precision of the coarsest type in use
_LEAST_TOLERANCE = 2e-4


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
    if any(isinstance(m, private.BatchNorm) and m.training for m in objects.model.modules()):
        return Additivity("batch_norm")  # its effect on large parts could pass for rounding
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


def unevenness(batch: Any, rows: int) -> list[int]:
    """By how much the rows of each tensor differ in what may be padding, by several signs of it.

    Where they do not differ, a mean over tokens cannot be told from one over rows.
    """
    spreads: list[int] = []
    for tensor in tensors_in(batch):
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.shape[:1] != (rows,):
            continue
        flat = tensor.reshape(rows, tensor.numel() // rows)
        is_index = flat.is_signed() and not (flat.is_floating_point() or flat.is_complex())
        counts = torch.stack(
            [
                (flat == 0).count_nonzero(1),  # a mask
                (flat < 0 if is_index else flat.isnan()).count_nonzero(1),  # an ignored target
                _leading_run(flat != flat[:, :1]),  # any padding token, on either side
                _leading_run((flat != flat[:, -1:]).flip(1)),
                (flat != flat[:1]).any(1).long(),  # a length or a class
            ]
        )
        spreads += (counts.amax(1) - counts.amin(1)).tolist()
    return spreads


def _leading_run(differs: Tensor) -> Tensor:
    """For each row, how many entries come before the first that is true."""
    return torch.nn.functional.pad(differs, (0, 1), value=True).byte().argmax(1)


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
        (whole,), precision = run([(take_rows(batch, rows, sample), 1.0)])
        results, _ = run(shared)
        tolerance = max(_ROUNDINGS * precision, _LEAST_TOLERANCE)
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
    """For each part, a vector of its loss and then its gradient. Also the precision in use.

    The parts run one after the other, so that one which changes the model for the next shows.
    """
    trained = [p for p in objects.optimized() if p.requires_grad]
    entries: dict[Tensor, Tensor] = {}

    def take_gradient(parameter: Tensor) -> None:
        if parameter.grad is not None:
            entries[parameter] += _entries(parameter.grad.to_dense())
            parameter.grad = None

    results = []
    with loss_sandbox(objects) as undo, StillRandomness() as still:
        for parameter in trained:
            undo.callback(parameter.register_post_accumulate_grad_hook(take_gradient).remove)
        for part, share in parts:
            entries.update({p: torch.zeros(_GRADIENT_ENTRIES).double() for p in trained})
            with ExitStack() as context:
                context.enter_context(rng.preserved(objects.devices))
                context.enter_context(torch.set_grad_enabled(with_gradients))
                value = loss(copy_batch(part), share)
                if value is not None and value.requires_grad:
                    value.backward()
            number = 0.0 if value is None else float(value.detach())
            results.append(torch.cat([torch.tensor([number]).double(), *entries.values()]))
    return results, still.precision


def _entries(gradient: Tensor) -> Tensor:
    """Evenly spaced entries of a gradient on the host, filled up with zeros."""
    flat = gradient.detach().reshape(-1)
    flat = torch.view_as_real(flat).reshape(-1) if flat.is_complex() else flat
    taken = flat[:: (len(flat) // _GRADIENT_ENTRIES + 1) | 1].cpu().double()
    return torch.nn.functional.pad(taken, (0, _GRADIENT_ENTRIES - len(taken)))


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
