"""The data that a diagnosis reads (`StepCapture`) and the result that it gives (`Cause`)."""

import math
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from autopilot._torch import rng
from autopilot._torch.tensors import named_tensors
from autopilot._torch.wrappers import named_modules
from autopilot.diagnostics import module_names
from autopilot.diagnostics.activations import Activation, ActivationRecorder
from autopilot.diagnostics.autograd import gradient_stats
from autopilot.diagnostics.clone import parameters_of
from autopilot.diagnostics.dead_units import DeadUnitRecorder, DeadUnitStats
from autopilot.diagnostics.sandbox import LossFn, copy_batch, sandbox
from autopilot.diagnostics.tensor_stats import TensorStats, measure_all
from autopilot.diagnostics.trace import Trace, TraceEvent
from autopilot.views.wording import listed


@dataclass(slots=True)
class Cause:
    """The explanation of a fault. `source` is its kind, and `where` the tensor or module."""

    summary: str
    advice: list[str]
    source: str | None = None
    where: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    conclusive: bool = True  # false where tracing the next occurrence would tell more


@dataclass
class StepCapture:
    """The weights, gradients and batch of one step. The lists are filled only by hooks."""

    model: nn.Module
    optimizer: torch.optim.Optimizer | None = None
    batch: Any = None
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
        named = module_names.named_parameters(self.model)
        known = {id(parameter) for parameter in named.values()}
        for g, group in enumerate(self.optimizer.param_groups if self.optimizer else ()):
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
        held = set(parameters_of(self.optimizer) if self.optimizer else self.parameters.values())
        updated = {name: p for name, p in self.parameters.items() if p in held}
        found = {name: p.grad for name, p in updated.items() if p.grad is not None}
        measured = measure_all(found, self.grad_scale)
        own = {name: self._before_clip(found[name]) or stats for name, stats in measured.items()}
        return own or {n: stats for n, stats in self.rerun_gradients.items() if n in updated}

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
    def inputs(self) -> dict[str, TensorStats]:
        return measure_all({n: t for n, t in named_tensors(self.batch) if t.is_floating_point()})

    @property
    def forward(self) -> list[TraceEvent]:
        return [event for event in self.events if event.place != "gradient"]

    @property
    def backward(self) -> list[TraceEvent]:
        return [event for event in self.events if event.place == "gradient"]

    def label(self, name: str) -> str:
        return module_names.label(name, self.modules[name]) if name in self.modules else name

    def rerun(self, loss_fn: LossFn, rng_state: Tensor | None = None) -> None:
        """Runs the batch forward and backward under hooks, and leaves nothing changed."""
        trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}
        with sandbox(self.model), ExitStack() as hooks:
            if rng_state is not None and "torch" not in rng.shared_with_threads():
                torch.set_rng_state(rng_state)
            trace = hooks.enter_context(closing(Trace(self.model)))
            with (
                closing(ActivationRecorder(self.model)) as outputs,
                closing(DeadUnitRecorder(self.modules)) as units,
            ):
                loss = loss_fn(copy_batch(self.batch)).mean()
            trace.follow_loss(loss)
            scale = self.grad_scale
            self.rerun_gradients = gradient_stats(loss * scale, trainable, scale)
            self.loss = float(loss.detach())
            self.events = trace.read()
            self.activations = outputs.seen
            self.dead_units = units.read()


def join_names(names: list[str], limit: int = 3) -> str:
    """Joins names for a sentence, as in `a, b, c and 4 more`."""
    if len(names) > limit:
        return f"{', '.join(names[:limit])} and {len(names) - limit} more"
    return listed(names)
