"""One step's weights, gradients and batch, as a diagnosis reads them, and a rerun of that step."""

import math
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from autopilot._torch import rng
from autopilot._torch.tensors import named_tensors
from autopilot._torch.wrappers import named_modules, parameters_by_name, parameters_of
from autopilot.backends.base import Backend
from autopilot.diagnostics.gradients import summarize_gradients
from autopilot.diagnostics.layers import Activation, DeadUnitStats, OutputRecorder, display_name
from autopilot.diagnostics.sandbox import LossFn, copy_batch, sandbox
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
        with sandbox(self.model), closing(Trace(self.model)) as trace:
            if rng_state is not None and "torch" not in rng.shared_with_threads():
                torch.set_rng_state(rng_state)
            with closing(OutputRecorder(self.modules)) as outputs:
                loss = loss_fn(copy_batch(self.batch)).mean()
            trace.follow_loss(loss)
            scale, names = self.grad_scale, list(trainable)
            rows = summarize_gradients(loss * scale, [*trainable.values()], chunk_stats)
            self.rerun_gradients = read_stats({names[i]: own for i, own in rows.items()}, scale)
            self.loss = float(loss.detach())
            self.events = trace.read()
            self.activations = outputs.activations
            self.dead_units = outputs.dead_units()
