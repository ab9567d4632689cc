"""Measures whether a model treats each row of a batch on its own, and joins the parts' outputs."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import product
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from autopilot._torch import private, rng
from autopilot._torch.batch_rows import (
    count_rows,
    obstacle_to_splitting,
    padding_signs,
    take_rows,
    wider_padding,
)
from autopilot._torch.tensors import map_tensors, tensors_in
from autopilot.diagnostics.gradients import summarize_gradients
from autopilot.diagnostics.sandbox import NeedsOtherRanks, call_sandbox, copy_batch

_GRADIENT_ENTRIES = 1024  # compared for each parameter, so that no whole gradient is kept
_ROUNDINGS = 8  # times the precision of the coarsest type in use
_LEAST_TOLERANCE = 2e-4
_SAMPLE_ROWS = 3  # in a larger sample, one row's effect on another could pass for rounding
_FIRST_ENTRIES = 16  # in which a momentum encoder's update shows
_IGNORED_LABEL = -100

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
        self.has_drawn = False

    @property
    def tolerance(self) -> float:
        """The relative difference that rounding may make, in what has run so far."""
        return max(_ROUNDINGS * self.precision, _LEAST_TOLERANCE)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.name().partition("::")[2].partition(".")[0].rstrip("_").removesuffix("_like")
        given = dict(zip(private.argument_names(func), args, strict=False))
        # Fused kernels, as for attention and RNNs, take their dropout as an argument.
        for rate in ("p",) if name == "native_dropout" else ("dropout_p", "dropout"):
            if rate in given:
                self.has_drawn |= bool(given[rate])
                args = [0.0 if key == rate else value for key, value in given.items()]
        result = func(*args, **(kwargs or {}))
        if name in _TYPICAL:
            self.has_drawn = True
            result.copy_(torch.as_tensor(_TYPICAL[name](given | (kwargs or {}))))
        if isinstance(result, Tensor) and result.is_floating_point():
            # An accelerator may multiply float32 as TF32, which is as precise as float16.
            rounded = result.dtype is torch.float32 and not result.is_cpu
            dtype = torch.float16 if rounded else result.dtype
            if dtype.itemsize > 1:  # eight bits only store, and round each row alike
                self.precision = max(self.precision, torch.finfo(dtype).eps)
        return result


class Call(NamedTuple):
    """One call to a module."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def inputs(self) -> dict[Any, Any]:
        """The arguments as one batch, by their place or their name."""
        return {**dict(enumerate(self.args)), **self.kwargs}

    @property
    def rows(self) -> int:
        """0 where the arguments share no first dimension."""
        return count_rows(self.inputs) or 0

    def with_inputs(self, inputs: dict[Any, Any]) -> "Call":
        args = tuple(inputs[place] for place in range(len(self.args)))
        return Call(self.module, args, {name: inputs[name] for name in self.kwargs})

    def take(self, wanted: range) -> "Call":
        return self.with_inputs(take_rows(self.inputs, self.rows, wanted))

    def copy(self) -> "Call":
        """For a run that may write to its arguments."""
        return self.with_inputs(copy_batch(self.inputs))

    def run(self) -> Any:
        return self.module(*self.args, **self.kwargs)


class Join(NamedTuple):
    """How one tensor of a call's output follows from those of its parts."""

    kind: Literal["rows", "sum", "mean", "same"]
    dim: int = 0  # along which the rows lie
    # For a mean over the entries of an input: its place among them, the value that does not count,
    # and the first position that does. Otherwise the mean is over rows.
    counted: tuple[int, int, int] | None = None

    def of(self, tensors: Sequence[Tensor], parts: Sequence[Call]) -> Tensor:
        if self.kind == "rows":
            return torch.cat(list(tensors), self.dim)
        if self.kind == "same":
            return tensors[0]
        if self.kind == "sum":
            return sum(tensors[1:], tensors[0])
        weights = list(map(self._weight, parts))
        # A part with nothing to count has a mean of 0/0, and is left out.
        terms = [t * (w / sum(weights)) for t, w in zip(tensors, weights, strict=True) if w]
        return sum(terms[1:], terms[0]) if terms else tensors[0]

    def _weight(self, part: Call) -> int:
        if self.counted is None:
            return part.rows
        place, ignored, first = self.counted
        return int((tensors_in(part.inputs)[place][..., first:] != ignored).sum())


class IndependentRows(NamedTuple):
    """The finding that a model's call gives the same in parts of its rows as it does whole."""

    joins: tuple[Join, ...]  # one for each tensor of the output
    draws: bool  # random numbers, which in parts would go to other rows

    @property
    def has_means(self) -> bool:
        """Whether the output has a loss or a metric of all the rows."""
        return any(join.kind in ("mean", "sum") for join in self.joins)

    def join(self, outputs: Sequence[Any], parts: Sequence[Call]) -> Any:
        """The output of the whole call, from those of its parts."""
        columns = zip(self.joins, zip(*map(tensors_in, outputs), strict=True), strict=True)
        joined = (join.of(tensors, parts) for join, tensors in columns)
        return map_tensors(lambda _: next(joined), outputs[0])


class RowTests:
    """Measures each form of call to one module once, and again where its padding has grown."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[IndependentRows | None, list[int]]] = {}

    def of(self, call: Call) -> IndependentRows | None:
        if call.rows < 2 or obstacle_to_splitting(call.inputs):
            return None
        form = _form_of(call)
        found, padding = self._known.get(form, (None, []))
        is_new = form not in self._known
        if is_new or (found and found.has_means):
            try:
                wider = wider_padding(call.inputs, padding)
            except (RuntimeError, MemoryError):  # not even this fits
                return None
            if is_new or wider:
                found = _measure_what_fits(call)
                self._known[form] = found, wider or padding
        return found

    def forget(self) -> None:
        self._known.clear()


def _form_of(call: Call) -> Hashable:
    """The modes, the switches, and which tensors would be split: one may be as long by chance."""
    rows, inputs = call.rows, call.inputs
    modes = bytes(module.training for module in call.module.modules())
    switches = [value for value in inputs.values() if isinstance(value, bool)]
    split = [tensor.shape[:1] == (rows,) for tensor in tensors_in(inputs)]
    return torch.is_grad_enabled(), modes, *inputs, *switches, *split


def _measure_what_fits(call: Call) -> IndependentRows | None:
    """Where a few rows do not fit with their gradients, the outputs alone are compared."""
    for with_gradients in (True, False) if torch.is_grad_enabled() else (False,):
        try:
            return measure_rows(call, with_gradients)
        except NeedsOtherRanks:
            raise
        except Exception:
            continue
    return None


def measure_rows(call: Call, with_gradients: bool = True) -> IndependentRows | None:
    """Runs a few rows of `call` together and apart, in the module's present mode, with no trace.

    None if they differ or cannot be joined, or if the call changes the model or leaves activations
    in it. Random draws are held still. An error on the rows together is raised.
    """
    if normalizes_over_rows(call.module):
        return None
    step = max(1, call.rows // _SAMPLE_ROWS)  # a batch may be sorted by length or by class
    with call_sandbox(call.module), torch.set_grad_enabled(with_gradients):
        trials = [_try_sample(call, range(0, call.rows, step)[:_SAMPLE_ROWS])]
        if any(not tensor.ndim for tensor in trials[0].whole.tensors):
            with torch.no_grad():  # only unlike rows show what a loss is a mean over
                trials += [_try_sample(call, pair) for pair in _unlike_pairs(call)]
    return _conclude(trials)


def normalizes_over_rows(model: nn.Module) -> bool:
    """Whether a BatchNorm is in training mode. Its effect on large parts may pass for rounding."""
    return any(isinstance(one, private.BatchNorm) and one.training for one in model.modules())


def probe_loss(output: Any) -> Tensor | None:
    """A sum over the entries of an output that need a gradient, which stands in for a loss."""
    tensors = [t for t in tensors_in(output) if t.requires_grad and t.is_floating_point()]
    terms = [tensor.sin().sum(dtype=torch.float32) for tensor in tensors]
    return sum(terms[1:], terms[0]) if terms else None


def written_state(module: nn.Module) -> list[Tensor]:
    """For `has_written`: a copy of the buffers, and of the first entries of each parameter."""
    firsts = [p.detach()[:1].flatten()[:_FIRST_ENTRIES] for p in module.parameters() if p.ndim]
    return [tensor.to("cpu", copy=True) for tensor in (*module.buffers(), *firsts)]


def has_written(module: nn.Module, before: list[Tensor]) -> bool:
    now = written_state(module)
    return len(now) != len(before) or not all(map(torch.equal, now, before))


def sampled_gradient(loss: Tensor | None, parameters: Iterable[Tensor]) -> Tensor:
    """Evenly spaced entries of each trained parameter's gradient, as one vector on the host."""

    def sample(gradient: Tensor) -> Tensor:
        flat = gradient.detach().to_dense().reshape(-1)
        flat = torch.view_as_real(flat).reshape(-1) if flat.is_complex() else flat
        return flat[:: (len(flat) // _GRADIENT_ENTRIES + 1) | 1].to("cpu", copy=True)

    trained = [parameter for parameter in parameters if parameter.requires_grad]
    table = torch.zeros(len(trained), _GRADIENT_ENTRIES, dtype=torch.float64, device="cpu")
    if loss is not None:
        for place, entries in summarize_gradients(loss, trained, sample).items():
            table[place, : len(entries)] = entries
    return table.flatten()


class _Pass(NamedTuple):
    """What one run of some rows gave."""

    tensors: list[Tensor]
    rest: Any  # the output without its tensors
    gradient: Tensor  # of `probe_loss` over the tensors that have rows
    tolerance: float
    stateful: bool
    draws: bool


class _Trial(NamedTuple):
    whole: _Pass
    parts: list[Call]
    apart: list[_Pass]  # empty where the call fails on a part


class _Survivors(StillRandomness):
    """Also follows the operators' results, to see whether any of them outlives the call."""

    def __init__(self) -> None:
        super().__init__()
        self._made: list[weakref.ref[Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self._made += map(weakref.ref, tensors_in(result))
        return result

    def has_activations(self, rows: int) -> bool:
        torch.clear_autocast_cache()
        alive = (tensor for held in self._made if (tensor := held()) is not None)
        return any(t.grad_fn is not None or t.shape[:1] == (rows,) for t in alive)


def _try_sample(call: Call, sample: range) -> _Trial:
    whole, parts = _run(call.take(sample)), [call.take(sample[:1]), call.take(sample[1:])]
    try:
        return _Trial(whole, parts, list(map(_run, parts)))
    except Exception:
        return _Trial(whole, parts, [])


def _unlike_pairs(call: Call) -> list[range]:
    """For each sign of padding, the two rows that differ most in it."""
    signs = padding_signs(call.inputs, call.rows)
    ends = {tuple(sorted((int(counts.argmin()), int(counts.argmax())))) for counts in signs}
    return [range(first, last + 1, last - first) for first, last in sorted(ends) if first < last]


def _run(call: Call) -> _Pass:
    module, watch, copied = call.module, _Survivors(), call.copy()
    before = written_state(module)
    with rng.preserved(p.device for p in module.parameters()), watch:
        output = copied.run()
    loss = probe_loss([tensor for tensor in tensors_in(output) if tensor.ndim])
    gradient = sampled_gradient(loss, module.parameters())
    tensors = [tensor.detach().to("cpu", copy=True) for tensor in tensors_in(output)]
    rest = map_tensors(lambda _: None, output)
    del output, loss, copied
    stateful = has_written(module, before) or watch.has_activations(call.rows)
    return _Pass(tensors, rest, gradient, watch.tolerance, stateful, watch.has_drawn)


def _conclude(trials: list[_Trial]) -> IndependentRows | None:
    whole, _, apart = trials[0]
    count, tolerance = len(whole.tensors), whole.tolerance
    if whole.stateful or any([len(one.tensors) for one in t.apart] != [count] * 2 for t in trials):
        return None
    fits = [_best_join(trials, place) for place in range(count)]
    # The losses of unlike rows are close, so wrong weights make only a small difference.
    strict = max(tolerance / _ROUNDINGS**2, _LEAST_TOLERANCE)
    joined = all(error <= (tolerance if join.kind == "rows" else strict) for join, error in fits)
    varies = any(t.any() if not t.ndim else (t != t.flatten()[:1]).any() for t in whole.tensors)
    adds_up = _difference(apart[0].gradient + apart[1].gradient, whole.gradient) <= tolerance
    if joined and varies and adds_up and all(_alike(one.rest, whole.rest) for one in apart):
        return IndependentRows(tuple(join for join, _ in fits), whole.draws)
    return None


def _best_join(trials: list[_Trial], place: int) -> tuple[Join, float]:
    """Of the ways to join the output's tensor at `place`, the closest, with its error."""

    def error(join: Join) -> float:
        return max(
            _difference(join.of([one.tensors[place] for one in apart], parts), whole.tensors[place])
            for whole, parts, apart in trials
        )

    whole, parts, apart = trials[0]
    shapes = [one.tensors[place].shape for one in (whole, *apart)]
    fits = [(join, error(join)) for join in _candidates(shapes, parts[0])]
    return min(fits, key=lambda fit: fit[1], default=(Join("same"), torch.inf))


def _candidates(shapes: list[torch.Size], part: Call) -> Iterator[Join]:
    """`shapes` are a tensor's in the whole sample and in its two parts."""
    if len(set(map(len, shapes))) > 1:
        return
    varying = [dim for dim, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    if len(varying) == 1:
        yield Join("rows", varying[0])
    elif not varying:
        yield from (Join("same"), Join("mean"), Join("sum"))
        inputs = list(enumerate(tensors_in(part.inputs)))
        for ignored, (place, tensor) in product((_IGNORED_LABEL, 0), inputs):
            if tensor.shape[:1] == (part.rows,):
                # A causal model predicts all positions but the first.
                for first in range(min(2, tensor.ndim)):
                    yield Join("mean", counted=(place, ignored, first))


def _difference(found: Tensor, expected: Tensor) -> float:
    """Relative to their size. Entries that are not finite, as a mask's, must match."""
    if found.shape != expected.shape or not torch.equal(found.isfinite(), expected.isfinite()):
        return torch.inf
    one, other = ((t * 1.0).nan_to_num(0, 0, 0).to(torch.complex128) for t in (found, expected))
    return float((one - other).norm() / max(one.norm(), other.norm(), 1e-30))


def _alike(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except (ValueError, RuntimeError):  # they hold arrays
        return False
