"""Parameters that take part in the loss and are never trained."""

from __future__ import annotations

import weakref
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from autopilot.engine.registry import register
from autopilot.mistakes.base import (
    MAX_NAMES,
    LoopCheck,
    Measurement,
    Mistake,
    MistakeDetector,
    Values,
    named,
)
from autopilot.mistakes.lazy import detached, model_calls, private, torch, wrappers
from autopilot.mistakes.sampling import is_dense, norms, spread
from autopilot.state.live_objects import live_instances

_UPDATES = 10
_MAX_TRIGGERED_SAMPLES = 8
_TRACED_UPDATES = (3, 4)  # the second is for a model that is called only through its parts
_CHOSEN_SHARE = 0.5  # of the trainable weights; to leave out this many is a choice


@dataclass
class LeftOut(Measurement):
    """Parameters of the model that get gradients, and that no optimizer holds."""

    kind = "left_out"
    names: list[str]
    count: int
    share: float  # of the trainable weights
    orphans: int  # the optimizer's parameters that are not in the model and get no gradient
    unfrozen: bool

    @property
    def message(self) -> str:
        names = named(self.names, self.count)
        return f"no optimizer holds {names}, though the loss depends on them"

    def judge(self) -> Mistake | None:
        if self.orphans:
            return Mistake(
                f"{self.message}; the optimizer has {self.orphans} that are not in the model",
                "Build the optimizer after replacing the layer.",
            )
        if self.unfrozen:
            return Mistake(
                f"{self.message}: they were unfrozen after the optimizer was built",
                "Add them with optimizer.add_param_group() when they are unfrozen.",
            )
        if self.share >= _CHOSEN_SHARE:
            return None
        return Mistake(
            self.message,
            "Give them to the optimizer, or set requires_grad to False if they are to stay.",
        )


class Unregistered(LeftOut):
    """The same, where the model does not know the parameters either."""

    kind = "unregistered"

    def judge(self) -> Mistake:
        return Mistake(
            f"{self.message}: a plain list or dict hides them from model.parameters()",
            "Keep the layers in an nn.ModuleList or nn.ModuleDict.",
        )


@dataclass
class Detached(Measurement):
    """Parameters whose output is used only after a `detach`."""

    kind = "detached"
    names: list[str]
    count: int

    @classmethod
    def behind(cls, cut: detached.Cut) -> Detached:
        return cls(list(cut.names[:MAX_NAMES]), len(cut.names), where=cut.where)

    def judge(self) -> Mistake:
        names = named(self.names, self.count)
        return Mistake(
            f"no gradient reaches {names}: the output is detached before it is used",
            "Remove the detach() or .data, or set requires_grad to False if they are to stay.",
        )


class ParameterCensus:
    """Sorts a model's parameters by whether the model registers them and the optimizer has them."""

    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        modules = wrappers.named_modules(model)
        held = {id(p): p for p in wrappers.parameters_of(optimizer)}
        own = wrappers.parameters_by_name(modules)
        known = {id(parameter) for parameter in own.values()}
        self.frozen = {n: p for n, p in own.items() if id(p) not in held and not p.requires_grad}
        self.held = {n: p for n, p in own.items() if id(p) in held and p.requires_grad}
        self.left_out = {n: p for n, p in own.items() if id(p) not in held and p.requires_grad}
        hidden = wrappers.parameters_by_name(_in_plain_containers(modules))
        placed = known | held.keys()
        self.unregistered = {
            n: p for n, p in hidden.items() if id(p) not in placed and p.requires_grad
        }
        self.foreign = [p for key, p in held.items() if key not in known]  # not in the model

    def measure(self, names: list[str], orphans: int, unfrozen: bool = False) -> LeftOut | None:
        """Describes those of `names`, which get gradients, that no live optimizer holds.

        `orphans` counts the `foreign` parameters that get none.
        """
        anywhere: set[int] = set()
        for optimizer in live_instances(torch.optim.Optimizer):
            theirs = {id(p) for g in getattr(optimizer, "param_groups", ()) for p in g["params"]}
            # One that also has this optimizer's parameters is an earlier one, and no partner.
            if theirs.isdisjoint(map(id, self.held.values())):
                anywhere |= theirs
        if orphans < len(self.foreign):  # the others are master weights
            anywhere |= {id(p) for p in self.left_out.values() if p.element_size() < 4}
        for kind, among in ((Unregistered, self.unregistered), (LeftOut, self.left_out)):
            lost = [name for name in names if name in among and id(among[name]) not in anywhere]
            if lost:
                size = sum(among[name].numel() for name in lost)
                share = size / (size + sum(p.numel() for p in self.held.values()))
                return kind(lost[:MAX_NAMES], len(lost), share, orphans, unfrozen)
        return None


class UntrainedParametersCheck(LoopCheck):
    """Follows the parameters that get a gradient outside the optimizer, or none inside it.

    One whose values change during the sample is trained by other means, such as a second
    optimizer or a moving average. Unfreezing the last frozen parameter brings on a new sample.
    """

    def setup(self) -> None:
        self._once_frozen: set[str] = set()
        self._tracing = ExitStack()
        self._is_tracing = self._follows_loop = False
        self._samples = 0

    def triggered(self) -> bool:
        return self._last_frozen.requires_grad

    def start(self) -> None:
        self._samples += 1
        self._suspects: dict[str, torch.Tensor] = {}
        self._gradientless: dict[str, torch.Tensor] = {}
        self._weighed: list[torch.Tensor] = []
        self._cuts: list[detached.Cut] = []

    def before_forward(self, module: torch.nn.Module, inputs: Any) -> None:
        if torch.is_grad_enabled() and not (self._cuts or self._is_tracing):
            finder = detached.DetachFinder(self._gradientless)
            self._cuts, self._is_tracing = self._tracing.enter_context(finder).cuts, True

    def after_forward(self, call: model_calls.FinishedCall) -> None:
        """Where a whole part gets no gradient, its output is followed into the loop's own code."""
        trained = [id(p) for p in call.module.parameters() if p.requires_grad]
        is_cut_off = trained and set(trained) <= set(map(id, self._gradientless.values()))
        self._follows_loop |= bool(is_cut_off and call.outputs and self._is_tracing)
        if not self._follows_loop:
            self.close()

    def close(self) -> None:
        self._tracing.close()
        self._is_tracing = self._follows_loop = False

    def before_update(self) -> dict[str, torch.Tensor]:
        self.close()
        if self.updates == 1:
            self._list_suspects()
        self._gradientless = self._without_gradient(self._gradientless)
        if self.updates in (1, _UPDATES) and self._weighed:
            return {"weights": norms(self._weighed)}
        return {}

    def after_read(self, values: Values) -> None:
        if self.updates == 1:
            self._first_weights = values.get("weights")
        traceable = bool(self._gradientless) and not self.loop.compiled
        self.watches_forward = traceable and self.updates + 1 in _TRACED_UPDATES
        if self.updates == _UPDATES and values.get("weights") == self._first_weights:
            self._report()
        if self.updates == _UPDATES or not (self._outside or self._gradientless):
            frozen = self._census.frozen
            self._once_frozen.update(frozen)
            # A loop that freezes and unfreezes all the time must not keep this check awake.
            self.armed = bool(frozen) and self._samples < _MAX_TRIGGERED_SAMPLES
            if frozen:
                self._last_frozen: torch.Tensor = next(reversed(frozen.values()))
            self.sleep()

    def _list_suspects(self) -> None:
        census = self._census = ParameterCensus(self.objects.model, self.objects.optimizer)
        outside = census.left_out | census.unregistered
        self._outside = {
            n: _mark(g) for n, p in outside.items() if (g := self.gradient(p)) is not None
        }
        self._gradientless = self._without_gradient(census.held)
        self._suspects = {name: outside[name] for name in self._outside} | self._gradientless
        self._versions = {name: private.version(p) for name, p in self._suspects.items()}
        self._weighed = spread([p for p in self._suspects.values() if is_dense(p)])

    def _without_gradient(self, parameters: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: p for name, p in parameters.items() if self.gradient(p) is None}

    def _report(self) -> None:
        still = {n for n, p in self._suspects.items() if private.version(p) == self._versions[n]}
        marks = self._outside.items()
        fed = [n for n, mark in marks if _is_new(self.gradient(self._suspects[n]), mark)]
        if names := [name for name in fed if name in still]:
            unfrozen = not self._once_frozen.isdisjoint(names)
            orphans = sum(self.gradient(parameter) is None for parameter in self._census.foreign)
            if measurement := self._census.measure(names, orphans, unfrozen):
                self.report(measurement)
        for cut in self._cuts:  # the finder stops at its first
            if behind := tuple(n for n in cut.names if n in still and n in self._gradientless):
                self.report(Detached.behind(replace(cut, names=behind)))


def _mark(grad: torch.Tensor) -> tuple[weakref.ref[torch.Tensor], int]:
    return weakref.ref(grad), private.version(grad)


def _is_new(grad: torch.Tensor | None, mark: tuple[weakref.ref[torch.Tensor], int]) -> bool:
    """Whether a gradient has arrived since `mark`, and is not left from an earlier stage."""
    return grad is not None and (grad is not mark[0]() or private.version(grad) != mark[1])


def _in_plain_containers(modules: dict[str, torch.nn.Module]) -> dict[str, torch.nn.Module]:
    """The modules that others keep in a list, tuple or dict, where torch does not look."""
    found: dict[str, torch.nn.Module] = {}
    for prefix, module in modules.items():
        for attribute, value in vars(module).items():
            if type(value) not in (list, tuple, dict) or value is private.child_table(module):
                continue
            for key, item in value.items() if type(value) is dict else enumerate(value):
                if not isinstance(item, torch.nn.Module):
                    break  # it may be a long list of something else
                name = f"{prefix}.{attribute}[{key!r}]".lstrip(".")
                found.update(item.named_modules(prefix=name))
    return found


@register
class UntrainedParameters(MistakeDetector):
    """Parameters that take part in the loss did not change in ten updates.

    They are in no optimizer (`left_out`), in a plain list or dict (`unregistered`), or behind a
    `detach` (`detached`).

    An optimizer that holds under half of the trainable weights is taken to be a choice, as in a
    linear probe. A smaller part that is frozen only by being left out is reported.
    """

    name = "untrained_parameters"
    checks = (UntrainedParametersCheck,)
    kinds = (LeftOut, Unregistered, Detached)
