"""Measures which parameters take part in the model and are never trained."""

import weakref
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autopilot._torch import private
from autopilot._torch.wrappers import named_modules
from autopilot.mistakes.base import MAX_NAMES, Measurement, TriggeredCheck, Values
from autopilot.mistakes.detached import Cut, DetachFinder
from autopilot.mistakes.lookup import live_instances
from autopilot.mistakes.sampling import is_dense, norms, spread

_UPDATES = 10
_MAX_TRIGGERED_SAMPLES = 8
_TRACED_UPDATES = (3, 4)  # the second is for a model that is called only through its parts


class ParameterCensus:
    """Sorts a model's parameters by whether the model registers them and the optimizer has them."""

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        modules = named_modules(model)
        held = {id(p): p for group in optimizer.param_groups for p in group["params"]}
        own = _parameters_of(modules, known=set())
        known = {id(parameter) for parameter in own.values()}
        self.frozen = {n: p for n, p in own.items() if id(p) not in held and not p.requires_grad}
        self.held = {n: p for n, p in own.items() if id(p) in held and p.requires_grad}
        self.left_out = {n: p for n, p in own.items() if id(p) not in held and p.requires_grad}
        hidden = _parameters_of(_in_plain_containers(modules), known)
        self.unregistered = {
            n: p for n, p in hidden.items() if id(p) not in held and p.requires_grad
        }
        self.foreign = [p for key, p in held.items() if key not in known]  # not in the model

    def measure(self, names: list[str], unfrozen: bool = False) -> Measurement | None:
        """Describes those of `names`, which get gradients, that no live optimizer holds."""
        anywhere: set[int] = set()
        for optimizer in live_instances(Optimizer):
            theirs = {id(p) for g in getattr(optimizer, "param_groups", ()) for p in g["params"]}
            # One that also has this optimizer's parameters is an earlier one, and no partner.
            if theirs.isdisjoint(map(id, self.held.values())):
                anywhere |= theirs
        if any(parameter.grad is not None for parameter in self.foreign):  # master weights
            anywhere |= {id(p) for p in self.left_out.values() if p.element_size() < 4}
        for kind, among in (("unregistered", self.unregistered), ("left_out", self.left_out)):
            lost = [name for name in names if name in among and id(among[name]) not in anywhere]
            if lost:
                size = sum(among[name].numel() for name in lost)
                return {
                    "kind": kind,
                    "names": lost[:MAX_NAMES],
                    "count": len(lost),
                    "share": size / (size + sum(p.numel() for p in self.held.values())),
                    "orphans": sum(parameter.grad is None for parameter in self.foreign),
                    "unfrozen": unfrozen,
                }
        return None


def measure_cut(cut: Cut) -> Measurement:
    names = list(cut.names)
    return {"kind": "detached", "names": names[:MAX_NAMES], "count": len(names), "where": cut.where}


class UntrainedParametersCheck(TriggeredCheck):
    """Follows the parameters that get a gradient outside the optimizer, or none inside it.

    One whose values change during the sample is trained by other means, such as a second
    optimizer or a moving average. Unfreezing the last frozen parameter brings on a new sample.
    """

    detector = "untrained_parameters"

    def setup(self) -> None:
        self._once_frozen: set[str] = set()
        self._tracing = ExitStack()
        self._samples = 0

    def triggered(self) -> bool:
        return self._last_frozen.requires_grad

    def start(self) -> None:
        self._samples += 1
        self._suspects: dict[str, Tensor] = {}
        self._gradientless: dict[str, Tensor] = {}
        self._weighed: list[Tensor] = []
        self._cuts: list[Cut] = []

    def before_forward(self, inputs: Any) -> None:
        if torch.is_grad_enabled() and not self._cuts:
            self._cuts = self._tracing.enter_context(DetachFinder(self._gradientless)).cuts

    def after_forward(self) -> None:
        self._tracing.close()

    close = after_forward

    def before_update(self) -> dict[str, Tensor]:
        self.close()
        if self.updates == 1:
            self._list_suspects()
        self._gradientless = {n: p for n, p in self._gradientless.items() if p.grad is None}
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
                self._last_frozen: Tensor = next(reversed(frozen.values()))
            self.sleep()

    def _list_suspects(self) -> None:
        census = self._census = ParameterCensus(self.objects.model, self.objects.optimizer)
        outside = census.left_out | census.unregistered
        self._outside = {n: _mark(p.grad) for n, p in outside.items() if p.grad is not None}
        self._gradientless = {n: p for n, p in census.held.items() if p.grad is None}
        self._suspects = {name: outside[name] for name in self._outside} | self._gradientless
        self._versions = {name: private.version(p) for name, p in self._suspects.items()}
        self._weighed = spread([p for p in self._suspects.values() if is_dense(p)])

    def _report(self) -> None:
        still = {n for n, p in self._suspects.items() if private.version(p) == self._versions[n]}
        fed = [n for n, mark in self._outside.items() if _is_new(self._suspects[n].grad, mark)]
        if names := [name for name in fed if name in still]:
            unfrozen = not self._once_frozen.isdisjoint(names)
            if measurement := self._census.measure(names, unfrozen):
                self.report(**measurement)
        for cut in self._cuts[:1]:
            if behind := tuple(n for n in cut.names if n in still and n in self._gradientless):
                self.report(**measure_cut(Cut(behind, cut.where)))


def _mark(grad: Tensor) -> tuple[weakref.ref[Tensor], int]:
    return weakref.ref(grad), private.version(grad)


def _is_new(grad: Tensor | None, mark: tuple[weakref.ref[Tensor], int]) -> bool:
    """Whether a gradient has arrived since `mark`, and is not left from an earlier stage."""
    return grad is not None and (grad is not mark[0]() or private.version(grad) != mark[1])


def _parameters_of(modules: dict[str, nn.Module], known: set[int]) -> dict[str, Tensor]:
    found: dict[int, tuple[str, Tensor]] = {}
    for prefix, module in modules.items():
        for name, parameter in module.named_parameters(prefix, recurse=False):
            if id(parameter) not in known and not nn.parameter.is_lazy(parameter):
                found.setdefault(id(parameter), (name, parameter))
    return dict(found.values())


def _in_plain_containers(modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """The modules that others keep in a list, tuple or dict, where torch does not look."""
    found: dict[str, nn.Module] = {}
    for prefix, module in modules.items():
        for attribute, value in vars(module).items():
            if type(value) not in (list, tuple, dict) or value is private.child_table(module):
                continue
            for key, item in value.items() if type(value) is dict else enumerate(value):
                if not isinstance(item, nn.Module):
                    break  # it may be a long list of something else
                name = f"{prefix}.{attribute}[{key!r}]".lstrip(".")
                found.update(item.named_modules(prefix=name))
    return found
