"""The public inspection functions, meant for a notebook. None of them changes the model."""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autopilot._torch.tensors import named_tensors, tensors_in
from autopilot._torch.wrappers import (
    buffers_by_name,
    is_sharded,
    named_modules,
    parameters_by_name,
    parameters_of,
)
from autopilot.diagnostics.layers import CONVOLUTIONS, ROOT, OutputRecorder
from autopilot.diagnostics.sandbox import LossFn, clone_without_hooks, copy_batch, sandbox
from autopilot.diagnostics.tensor_stats import TensorStats, dtype_name, measure, values
from autopilot.errors import AutopilotError
from autopilot.redact import printable

_WIDTH = 80


@dataclass(frozen=True, repr=False)
class Table:
    """Rows that print as a table.

    Iterate for the rows as dicts, or look one up by its first column: `table["0.weight"]`.
    """

    rows: Sequence[dict[str, Any]]
    empty: str = "Nothing to show."

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: str | int) -> dict[str, Any]:
        if isinstance(key, int):
            return self.rows[key]
        return {next(iter(row.values())): row for row in self.rows}[key]

    def __repr__(self) -> str:
        if not self.rows:
            return self.empty
        columns = [self._column(key) for key in self.rows[0]]
        room = max(_WIDTH - sum(len(column[0]) + 2 for column in columns[1:]), 9)
        width = min(len(columns[0][0]), room)
        lines = []
        for name, *cells in zip(*columns, strict=True):
            name = name.rstrip()
            if len(name) > width:  # on a line of its own, since a cut name cannot be searched for
                lines += [name[start : start + _WIDTH] for start in range(0, len(name), _WIDTH)]
                name = ""
            lines.append("  ".join([name.ljust(width), *cells]).rstrip())
        lines.insert(1, "-" * max(map(len, lines)))
        return "\n".join(lines)

    def _column(self, key: str) -> list[str]:
        cells = [key, *(_cell(row[key]) for row in self.rows)]
        align = str.ljust if isinstance(self.rows[0][key], str | tuple) else str.rjust
        width = max(map(len, cells))
        return [align(cell, width) for cell in cells]


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        text = f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"
        return f"{value:.1e}" if 0 < abs(value) < 0.01 else text
    if isinstance(value, tuple):
        return "x".join(map(str, value)) or "scalar"
    return printable(str(value))


def gradient_stats(
    model: nn.Module, optimizer: Optimizer | None = None, *, grad_scale: float = 1.0
) -> Table:
    """Each trainable parameter's gradient. Call it between `backward` and `zero_grad`.

    `update_ratio` is the norm of the update that `optimizer` would make now, over the norm of
    the weight; it is found by stepping a copy. `grad_scale` is a loss scale not yet removed.
    """
    parameters = parameters_by_name(named_modules(model))
    trainable = {name: p for name, p in parameters.items() if p.requires_grad}
    if all(parameter.grad is None for parameter in trainable.values()):
        raise AutopilotError("there are no gradients; call this between backward and zero_grad")
    ratios = _update_ratios(model, optimizer, grad_scale) if optimizer else {}
    return Table(
        [
            {"parameter": name}
            | _columns(TensorStats() if p.grad is None else measure(p.grad, grad_scale))
            | ({"update_ratio": ratios.get(id(p))} if optimizer else {})
            for name, p in trainable.items()
        ]
    )


def _update_ratios(model: nn.Module, optimizer: Optimizer, grad_scale: float) -> dict[int, float]:
    if is_sharded(model) or isinstance(optimizer, torch.optim.LBFGS):
        return {}
    trial = clone_without_hooks(optimizer, {})
    pairs = list(zip(parameters_of(optimizer), parameters_of(trial), strict=True))
    for real, copied in pairs:
        copied.grad = None if real.grad is None else real.grad.detach() / grad_scale
    with sandbox(model):  # an optimizer may draw random numbers
        trial.step()
    return {
        id(real): measure(copied.detach() - real.detach()).norm / norm
        for real, copied in pairs
        if (norm := measure(real).norm) and not measure(copied).non_finite
    }


def _columns(stats: TensorStats) -> dict[str, Any]:
    numbers = {"mean": stats.mean, "std": stats.std, "min": stats.low, "max": stats.high}
    known = stats.count > stats.non_finite
    return (numbers if known else dict.fromkeys(numbers)) | {"non_finite": stats.non_finite}


def activation_stats(model: nn.Module, forward: LossFn, batch: Any) -> Table:
    """Each layer's output during `forward(batch)`, where `forward` is the model or a loss."""
    with sandbox(model), closing(OutputRecorder(named_modules(model))) as recorder:
        forward(copy_batch(batch))
    return Table(
        [
            {"layer": seen.layer}
            | _columns(seen.stats)
            | {"zeros": seen.stats.zeros / max(seen.stats.count, 1)}
            for seen in recorder.activations
        ],
        empty="No layer of this model was called.",
    )


def dead_neurons(
    model: nn.Module, forward: LossFn | None = None, *batches: Any, threshold: float = 1e-3
) -> Table:
    """Dead units in each layer.

    Given `forward` and batches: the units of each activation module that never fired.
    Given the model alone: the units of each linear or convolutional layer whose incoming weights
    have a norm of at most `threshold` times the layer's largest.
    """
    named = named_modules(model)
    if forward is None:
        with sandbox(model) if _computes_weights(model) else contextlib.nullcontext():
            counts = list(_weak_units(named, threshold))
        empty = "The model has no linear or convolutional layer."
    elif not batches:
        raise AutopilotError("dead_neurons needs at least one batch to go with `forward`")
    else:
        with sandbox(model), closing(OutputRecorder(named)) as recorder:
            for batch in batches:
                forward(copy_batch(batch))
        counts = [(layer.layer, layer.units, layer.dead) for layer in recorder.dead_units()]
        empty = "No ReLU, GELU, SiLU or similar module was called."
    rows = [{"layer": n, "units": u, "dead": dead, "share": dead / u} for n, u, dead in counts]
    return Table(rows, empty)


def _computes_weights(model: nn.Module) -> bool:
    """Reading a parametrized weight runs code, which for spectral norm moves buffers."""
    return any(map(nn.utils.parametrize.is_parametrized, model.modules()))


def _weak_units(named: dict[str, nn.Module], threshold: float) -> Iterator[tuple[str, int, int]]:
    for name, module in named.items():
        if isinstance(module, (nn.Linear, *CONVOLUTIONS)):
            if nn.parameter.is_lazy(module.weight):
                continue
            weight = values(module.weight)
            if weight.ndim > 1 and weight.numel():
                norms = weight.flatten(1).float().norm(dim=1)
                largest = norms.nan_to_num(0.0, 0.0).max()
                yield name or ROOT, len(norms), int((norms <= threshold * largest).sum())


def batch_summary(batch: Any) -> Table:
    """Each tensor in a batch, however it is nested."""
    rows = []
    for name, tensor in named_tensors(batch):
        shape = (tensor.size(0),) if tensor.is_nested else tuple(tensor.shape)
        kind = f"{tensor.device} {dtype_name(tensor)}"
        row = {"tensor": name, "shape": shape, "type": kind} | _columns(measure(tensor))
        del row["std"]
        rows.append(row)
    return Table(rows, empty="The batch holds no tensors.")


def memory_report(model: nn.Module | None = None, optimizer: Optimizer | None = None) -> Table:
    """Memory in MiB: this process, its workers, the host, each device, and what the model holds."""
    process = psutil.Process()
    workers = 0
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):  # it may have just ended
            workers += child.memory_info().rss
    host = psutil.virtual_memory()
    sizes = {
        "this process": process.memory_info().rss,
        "child processes": workers,
        "host available": host.available,
        "host total": host.total,
    } | _device_memory()
    held: dict[str, list[Tensor]] = {}
    if model is not None:
        parameters = list(parameters_by_name(named_modules(model)).values())
        held["parameters"] = parameters
        held["gradients"] = [p.grad for p in parameters if p.grad is not None]
        held["buffers"] = list(buffers_by_name(named_modules(model)).values())
    if optimizer is not None:
        held["optimizer state"] = tensors_in(optimizer.state)
    for what, tensors in held.items():
        for tensor in tensors:
            key = f"{what} on {tensor.device}"
            sizes[key] = sizes.get(key, 0) + values(tensor).numel() * tensor.element_size()
    return Table([{"what": what, "MiB": size / 2**20} for what, size in sizes.items()])


def _device_memory() -> dict[str, int]:
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        return {}
    backend = torch.get_device_module(device)
    if device.type == "mps":
        return {
            "mps allocated": backend.current_allocated_memory(),
            "mps reserved": backend.driver_allocated_memory(),
        }
    sizes = {}
    for index in range(backend.device_count()):
        if reserved := backend.memory_reserved(index):  # else unused by this process
            name = f"{device.type}:{index}"
            sizes[f"{name} allocated"] = backend.memory_allocated(index)
            sizes[f"{name} peak"] = backend.max_memory_allocated(index)
            sizes[f"{name} reserved"] = reserved
            sizes[f"{name} total"] = backend.get_device_properties(index).total_memory
    return sizes
