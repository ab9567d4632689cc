"""One step's weights, gradients and batch, as a diagnosis reads them, and a rerun of that step."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from autopilot._torch import rng
from autopilot._torch.graph import graph_nodes
from autopilot._torch.tensors import named_tensors
from autopilot._torch.wrappers import named_modules, parameters_by_name, parameters_of
from autopilot.backends.base import Backend
from autopilot.diagnostics.layers import Activation, DeadUnitStats, OutputRecorder, display_name
from autopilot.diagnostics.sandbox import LossFn, copy_batch, sandbox, stash_gradients
from autopilot.diagnostics.tensor_stats import TensorStats, chunk_stats, measure_all, read_stats
from autopilot.diagnostics.trace import Trace, TraceEvent


@dataclass
class StepCapture:
    """The weights, gradients and batch of one step. The lists are filled only by hooks."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    batch: Any = None
    backend: Backend | None = None  # of the live run; preflight has none
    grad_scale: float = 1.0
    norms_before_clip: dict[int, float] = field(default_factory=dict)  # by the gradient's id
    loss: float | None = None  # of the rerun
    reported_loss: float | None = None  # of the step itself
    events: list[TraceEvent] = field(default_factory=list)
    activations: list[Activation] = field(default_factory=list)
    dead_units: list[DeadUnitStats] = field(default_factory=list)
    rerun_gradients: dict[str, TensorStats] = field(default_factory=dict)
    leaf_ids: set[int] = field(default_factory=set)  # of the tensors in the loss's graph

    @cached_property
    def modules(self) -> dict[str, nn.Module]:
        return named_modules(self.model)

    @cached_property
    def parameters(self) -> dict[str, Tensor]:
        """The model's parameters, and any others that the optimizer updates."""
        shards = self.backend.shards if self.backend else {}
        named = {n: shards.get(id(p), p) for n, p in parameters_by_name(self.modules).items()}
        known = {id(parameter) for parameter in named.values()}
        for g, group in enumerate(self.optimizer.param_groups):
            for p, parameter in enumerate(group["params"]):
                if id(parameter) not in known:
                    named[f"param_groups[{g}][{p}]"] = parameter
        return named

    @cached_property
    def weights(self) -> dict[str, TensorStats]:
        return measure_all(self.parameters)

    @cached_property
    def gradients(self) -> dict[str, TensorStats]:
        """The unscaled gradients of this update, or those of the rerun where it has none.

        Another optimizer's parameters are left out: their gradients are no part of this update.
        """
        held = set(self.backend.parameters() if self.backend else parameters_of(self.optimizer))
        updated = {name: p for name, p in self.parameters.items() if p in held}
        found = {n: grad for n in updated if (grad := self.live_gradient(n)) is not None}
        measured = measure_all(found, self.grad_scale)
        own = {name: self._before_clip(found[name]) or stats for name, stats in measured.items()}
        return own or {n: stats for n, stats in self.rerun_gradients.items() if n in updated}

    def live_gradient(self, name: str) -> Tensor | None:
        return self.backend.gradient(self.parameters[name]) if self.backend else None

    def _before_clip(self, gradient: Tensor) -> TensorStats | None:
        """A gradient's statistics from its norm, where a non-finite clip has since ruined it."""
        norm = self.norms_before_clip.get(id(gradient), math.nan)
        if self._clip_was_non_finite and math.isfinite(norm) and (count := gradient.numel()):
            rms = norm / math.sqrt(count)
            return TensorStats(count, std=rms, low=-rms, high=rms)
        return None

    @cached_property
    def _clip_was_non_finite(self) -> bool:
        return not math.isfinite(sum(self.norms_before_clip.values()))

    @cached_property
    def input_peaks(self) -> dict[str, float]:
        """The largest size in each input but the masks: from the batch, or else from the trace."""
        floats = {name: t for name, t in named_tensors(self.batch) if t.is_floating_point()}
        peaks = {name: stats.peak for name, stats in measure_all(floats).items()}
        peaks = peaks or {e.worst: e.peak for e in self.forward[:1] if e.place == "input"}
        return {name: peak for name, peak in peaks.items() if "mask" not in name}

    @property
    def forward(self) -> list[TraceEvent]:
        return [event for event in self.events if event.place != "gradient"]

    @property
    def backward(self) -> list[TraceEvent]:
        return [event for event in self.events if event.place == "gradient"]

    def label(self, name: str, noun: str = "layer") -> str:
        """A module's name with its class, as in `layer 3 (Linear)`."""
        module = self.modules.get(name)
        return name if module is None else f"{display_name(name, noun)} ({type(module).__name__})"

    def rerun(self, loss_fn: LossFn, rng_state: Tensor | None = None) -> None:
        """Runs the batch forward and backward under hooks, and leaves nothing changed."""
        trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}
        with sandbox(self.model), ExitStack() as hooks:
            if rng_state is not None and "torch" not in rng.shared_with_threads():
                torch.set_rng_state(rng_state)
            trace = hooks.enter_context(closing(Trace(self.model)))
            with closing(OutputRecorder(self.modules)) as outputs:
                loss = loss_fn(copy_batch(self.batch)).mean()
            trace.follow_loss(loss)
            scale = self.grad_scale
            self.rerun_gradients = measure_gradients(loss * scale, trainable, scale)
            self.loss = float(loss.detach())
            self.events = trace.read()
            self.activations = outputs.activations
            self.dead_units = outputs.dead_units()


def gradients_of(loss: Tensor, parameters: Sequence[Tensor]) -> list[Tensor | None]:
    """The gradient of `loss` for each parameter, leaving every `.grad` alone."""
    if not parameters or not loss.requires_grad:
        return [None] * len(parameters)
    nodes = list(graph_nodes(loss))
    if not any(map(_is_reentrant_checkpoint, nodes)):
        return list(torch.autograd.grad(loss, parameters, allow_unused=True))
    # Reentrant checkpointing works only with backward().
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    with ExitStack() as undo:
        stash_gradients((*parameters, *leaves), undo)
        loss.backward()
        return [parameter.grad for parameter in parameters]


def measure_gradients(
    loss: Tensor, parameters: Mapping[str, Tensor], divisor: float
) -> dict[str, TensorStats]:
    """The statistics of each parameter's gradient, over `divisor`.

    Each gradient is measured and freed as it arrives: the device may have no room for a second set.
    """
    rows: dict[str, list[Tensor]] = {}

    def measure_and_free(name: str, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or gradient.layout != torch.strided:
            return None
        rows[name] = chunk_stats(gradient)
        return gradient.new_zeros(()).expand_as(gradient)

    with ExitStack() as hooks:
        # Under reentrant checkpointing a gradient arrives in parts, which must add up first.
        if loss.requires_grad and not any(map(_is_reentrant_checkpoint, graph_nodes(loss))):
            for name, parameter in parameters.items():
                hooks.enter_context(parameter.register_hook(partial(measure_and_free, name)))
        found = zip(parameters, gradients_of(loss, list(parameters.values())), strict=True)
    ordered = {name: rows.get(name) or chunk_stats(g) for name, g in found if g is not None}
    return read_stats(ordered, divisor)


def _is_reentrant_checkpoint(node: Any) -> bool:
    return bool(node.name() == "CheckpointFunctionBackward")
