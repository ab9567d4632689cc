"""Updates that do not reach the weights: their gradients are cleared, or they round away."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from autopilot._torch.user_code import user_line
from autopilot.engine.registry import register
from autopilot.mistakes.base import LoopCheck, Measurement, Mistake, MistakeDetector, Values, named
from autopilot.mistakes.families.schedule_misuse import peak_rate
from autopilot.mistakes.lazy import private, torch, wrappers
from autopilot.mistakes.sampling import is_dense, norms, optimized_parameters, spread

_CLEARED_UPDATES = 6
_ROUNDED_UPDATES = 12
_SAMPLED_WEIGHTS = 256  # of each tensor
_MIN_WEIGHTS = 8  # with a gradient, for a tensor to be judged
_MAX_MOVED = 0.1  # the share of those that move, in a tensor that counts as stuck


@dataclass
class Cleared(Measurement):
    """So many updates in a row found no gradient, though the backward pass had left one."""

    kind = "cleared"
    updates: int

    def judge(self) -> Mistake | None:
        if self.updates < _CLEARED_UPDATES:
            return None
        return Mistake(
            "the gradients are cleared between backward and the update, so nothing is learned",
            "Call optimizer.zero_grad() before backward() or after optimizer.step(), not between.",
        )


class ClearedGradientsCheck(LoopCheck):
    """Counts the updates that found no gradient, though the last backward pass had left one."""

    def start(self) -> None:
        self._parameters = list(optimized_parameters(self.objects).values())
        self._after_backward: torch.Tensor | None = None
        self._cleared = self._sampled = 0

    def after_backward(self) -> None:
        present = [grad for grad in map(self.gradient, self._parameters) if grad is not None]
        grads = [grad for grad in spread(present) if is_dense(grad)]
        self._after_backward = norms(grads) if grads else None

    def before_update(self) -> dict[str, torch.Tensor]:
        self.where = user_line()
        sizes, self._after_backward = self._after_backward, None
        return {} if sizes is None else {"norms": sizes}

    def after_read(self, values: Values) -> None:
        self._sampled += bool(values)
        # Far above the size whose square underflows, so that a norm of 0 means all zeros.
        if max(values.get("norms", [0.0])) > 1e-10 and self.loop.grad_norm == 0:
            self._cleared += 1
        if self._cleared == self._sampled < _CLEARED_UPDATES and self.updates <= _CLEARED_UPDATES:
            return
        if self._cleared:
            self.report(Cleared(self._cleared))
        self.sleep()


@dataclass
class Rounded(Measurement):
    """How the sampled weights of some half-precision tensors moved."""

    kind = "rounded"
    weights: dict[str, list[int]]  # by parameter: how many had a gradient, and how many moved
    updates: int
    dtype: str
    rate: float

    def judge(self) -> Mistake | None:
        stuck = {
            name: (pushed, moved)
            for name, (pushed, moved) in self.weights.items()
            if pushed >= _MIN_WEIGHTS and moved <= _MAX_MOVED * pushed
        }
        if not stuck:
            return None
        pushed, moved = map(sum, zip(*stuck.values(), strict=True))
        return Mistake(
            f"{self.dtype} rounds away the updates of {named(list(stuck))}: {moved} of {pushed} "
            f"sampled weights moved in {self.updates} updates at a rate of {self.rate:.2g}",
            "Keep the weights in float32 and use torch.autocast, or use an optimizer with "
            "stochastic rounding or Kahan summation.",
        )


class WeightMovement:
    """Follows a slice of some half-precision weights across updates, on the device."""

    def __init__(
        self, parameters: dict[str, torch.Tensor], optimizer: torch.optim.Optimizer
    ) -> None:
        # Other optimizers may round at random, or keep the remainder, and so move a weight late.
        members = wrappers.members_of(optimizer)
        plain = [m for m in members if type(m).__module__.startswith("torch.optim")]
        moving = {id(p) for m in plain for g in m.param_groups if g.get("lr") for p in g["params"]}
        half = [
            (name, p)
            for name, p in parameters.items()
            if p.dtype in (torch.bfloat16, torch.float16) and id(p) in moving
            # A bias before a norm, or on attention's keys, has only rounding noise for a gradient.
            if is_dense(p) and not name.endswith("bias")
        ]
        # Norms' weights are near 1, where half precision is coarsest.
        vectors, others = ([x for x in half if (x[1].ndim < 2) == flat] for flat in (True, False))
        self.parameters = dict(spread(vectors, 4) + spread(others, 4))
        self.updates = 0
        self._before: list[tuple[torch.Tensor, torch.Tensor]] = []  # values, and where pushed
        self._pushed: dict[str, torch.Tensor] = {}
        self._moved: dict[str, torch.Tensor] = {}

    def before_update(self, gradient_of: Callable[[torch.Tensor], torch.Tensor | None]) -> None:
        pairs = ((p, gradient_of(p)) for p in self.parameters.values())
        self._before = [
            (_slice(p).clone(), _slice(p.new_zeros(1) if grad is None else grad) != 0)
            for p, grad in pairs
        ]

    def after_update(self) -> None:
        self.updates += bool(self._before)
        for (name, p), (before, pushed) in zip(self.parameters.items(), self._before, strict=False):
            moved = (_slice(p) != before) & pushed
            self._moved[name] = self._moved.get(name, moved) | moved
            self._pushed[name] = self._pushed.get(name, pushed) | pushed

    def counts(self) -> dict[str, torch.Tensor]:
        """For each parameter, how many sampled weights had a gradient and how many moved."""
        return {n: torch.stack([p.sum(), self._moved[n].sum()]) for n, p in self._pushed.items()}

    def measure(self, counts: Values, rate: float) -> Rounded:
        dtype = next(iter(self.parameters.values())).dtype
        weights = {name: list(map(int, pair)) for name, pair in counts.items()}
        return Rounded(weights, self.updates, str(dtype).removeprefix("torch."), rate)


def _slice(tensor: torch.Tensor) -> torch.Tensor:
    """Some leading values, with no copy of the whole tensor whatever its strides."""
    part = private.local(tensor).detach()
    part = part.values() if part.is_sparse else part
    while part.ndim > 1 and part[0].numel() >= _SAMPLED_WEIGHTS:
        part = part[0]
    return (part[:_SAMPLED_WEIGHTS] if part.ndim else part).flatten()[:_SAMPLED_WEIGHTS]


class RoundedUpdatesCheck(LoopCheck):
    """Counts the half-precision weights that move, while the learning rate is near its peak."""

    def setup(self) -> None:
        # A loop that warms up by hand has usually built its optimizer with the peak rate.
        self._peak = peak_rate(self.objects.optimizer, ("lr",))

    def start(self) -> None:
        self._movement = WeightMovement(optimized_parameters(self.objects), self.objects.optimizer)

    def before_update(self) -> dict[str, torch.Tensor]:
        if self.loop.applied:
            self._movement.after_update()
        self._movement.before_update(self.gradient)
        return self._movement.counts() if self._movement.updates == _ROUNDED_UPDATES else {}

    def after_read(self, values: Values) -> None:
        rate = self.loop.rate
        rising = self.updates > 1 and rate > self._peak
        self._peak = max(self._peak, rate, peak_rate(self.objects.optimizer))
        if values:
            self.report(self._movement.measure(values, rate))
        overdue = self.updates > 3 * _ROUNDED_UPDATES
        near_peak = rate > self._peak / 2 and not rising
        if values or overdue or not (near_peak and self._movement.parameters):
            self.sleep()


@register
class LostUpdates(MistakeDetector):
    """Updates do not reach the weights.

    Either the gradients were cleared between `backward` and `step` in six updates in a row
    (`cleared`), or nine in ten sampled weights of a half-precision tensor had a gradient and did
    not move in twelve updates near the peak rate (`rounded`).

    It misses rounding under optimizers from outside `torch.optim`, which may round at random.
    """

    name = "lost_updates"
    checks = (ClearedGradientsCheck, RoundedUpdatesCheck)
    kinds = (Cleared, Rounded)
