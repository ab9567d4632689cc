"""The evidence at the moment of a fault, and what an explanation of it looks like."""

from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from autopilot.diagnostics import modules
from autopilot.diagnostics.activations import Activation, ActivationWatch
from autopilot.diagnostics.dead_units import DeadUnitStats, UnitWatch
from autopilot.diagnostics.graph import gradients
from autopilot.diagnostics.sandbox import LossFn, fresh, sandbox
from autopilot.diagnostics.tensors import Stats, measure, tensors_in
from autopilot.diagnostics.trace import Event, Trace


@dataclass(slots=True)
class Cause:
    summary: str
    advice: list[str]
    source: str | None = None
    where: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    settled: bool = True  # false where watching the next occurrence would tell more


@dataclass
class StepCapture:
    """What can be seen of one step. The lists are empty unless it ran under hooks."""

    model: nn.Module
    optimizer: torch.optim.Optimizer | None = None
    batch: Any = None
    grad_scale: float = 1.0
    loss: float | None = None
    events: list[Event] = field(default_factory=list)
    activations: list[Activation] = field(default_factory=list)
    silences: list[DeadUnitStats] = field(default_factory=list)
    rerun_gradients: dict[str, Stats] = field(default_factory=dict)

    @cached_property
    def modules(self) -> dict[str, nn.Module]:
        return modules.named_modules(self.model)

    @cached_property
    def parameters(self) -> dict[str, Tensor]:
        """The model's parameters, and any others that the optimizer updates."""
        named = modules.named_parameters(self.model)
        known = {id(parameter) for parameter in named.values()}
        for g, group in enumerate(self.optimizer.param_groups if self.optimizer else ()):
            for p, parameter in enumerate(group["params"]):
                if id(parameter) not in known:
                    named[f"param_groups[{g}][{p}]"] = parameter
        return named

    @cached_property
    def weights(self) -> dict[str, Stats]:
        return {name: measure(parameter) for name, parameter in self.parameters.items()}

    @cached_property
    def gradients(self) -> dict[str, Stats]:
        """The step's own gradients, unscaled; where it has none, those of the rerun."""
        own = {name: p.grad for name, p in self.parameters.items() if p.grad is not None}
        return {n: measure(g, self.grad_scale) for n, g in own.items()} or self.rerun_gradients

    @cached_property
    def inputs(self) -> dict[str, Stats]:
        return {n: measure(t) for n, t in tensors_in(self.batch) if t.is_floating_point()}

    @property
    def forward(self) -> list[Event]:
        return [event for event in self.events if event.place != "gradient"]

    @property
    def backward(self) -> list[Event]:
        return [event for event in self.events if event.place == "gradient"]

    def label(self, name: str) -> str:
        return modules.label(name, self.modules[name]) if name in self.modules else name

    def rerun(self, loss_fn: LossFn, rng_state: Tensor | None = None) -> None:
        """Runs the batch forward and backward under hooks, and leaves nothing changed."""
        trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}
        with sandbox(self.model), ExitStack() as hooks:
            if rng_state is not None:
                torch.set_rng_state(rng_state)
            trace = hooks.enter_context(closing(Trace(self.model)))
            with (
                closing(ActivationWatch(self.model)) as outputs,
                closing(UnitWatch(self.modules)) as units,
            ):
                loss = loss_fn(fresh(self.batch)).mean()
            trace.follow_loss(loss)
            found = gradients(loss * self.grad_scale, list(trainable.values()))
            self.loss = float(loss.detach())
            self.events, self.activations, self.silences = trace.read(), outputs.seen, units.read()
            self.rerun_gradients = {
                name: measure(gradient, self.grad_scale)
                for name, gradient in zip(trainable, found, strict=True)
                if gradient is not None
            }


def listed(names: list[str], limit: int = 3) -> str:
    """`a, b, c and 4 more`."""
    if len(names) > limit:
        return f"{', '.join(names[:limit])} and {len(names) - limit} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
