"""Mistakes with the GradScaler, and with float16 weights."""

from __future__ import annotations

from dataclasses import dataclass

from autopilot._torch.user_code import user_line
from autopilot.engine.registry import register
from autopilot.mistakes.base import (
    MAX_NAMES,
    NEVER,
    LoopCheck,
    Measurement,
    Mistake,
    MistakeDetector,
    Values,
    named,
)
from autopilot.mistakes.lazy import graph, private, torch, wrappers
from autopilot.mistakes.sampling import is_dense, norms, optimized_parameters, spread

_UPDATES = 3
_MIN_SCALE = 16.0  # a smaller factor may be meant
_MIN_LIMIT = 1e-3  # of the scale; a clip above it has been multiplied by the scale on purpose
_FLOAT16_ZERO = 2.0**-25  # anything up to this rounds to zero


@dataclass
class EpsUnderflow(Measurement):
    """The smallest `eps` that the optimizer adds to a divisor in float16."""

    kind = "eps_underflow"
    causes_damage = True
    eps: float
    optimizer: str
    names: list[str]
    count: int

    def judge(self) -> Mistake | None:
        if self.eps > _FLOAT16_ZERO:
            return None
        return Mistake(
            f"{self.optimizer}'s eps of {self.eps:g} is zero in the float16 of "
            f"{named(self.names, self.count)}, so a small gradient makes the update divide by zero",
            "Keep the weights in float32 and use torch.autocast, or set eps to 1e-4.",
        )


def measure_eps(
    parameters: dict[str, torch.Tensor], optimizer: torch.optim.Optimizer
) -> EpsUnderflow | None:
    optim = torch.optim
    add_eps = (optim.Adam, optim.AdamW, optim.NAdam, optim.Adamax, optim.RMSprop, optim.Adagrad)
    members = [member for member in wrappers.members_of(optimizer) if type(member) in add_eps]
    eps = {
        id(parameter): group["eps"]
        for member in members
        for group in member.param_groups
        for parameter in group["params"]
        if parameter.dtype is torch.float16 and not group.get("fused")  # that computes in float32
    }
    names = [name for name, p in parameters.items() if id(p) in eps and p.requires_grad]
    if not names:
        return None
    return EpsUnderflow(min(eps.values()), type(members[0]).__name__, names[:MAX_NAMES], len(names))


class HalfPrecisionEpsCheck(LoopCheck):
    """Reads the optimizer's `eps` for float16 weights, before the first update can spoil them."""

    def after_read(self, values: Values) -> None:
        if measurement := measure_eps(self.objects.named_parameters(), self.objects.optimizer):
            self.report(measurement)
        self.sleep(NEVER)


@dataclass
class SteppedScaled(Measurement):
    """The optimizer was stepped on gradients that still carried the loss scale."""

    kind = "stepped_scaled"
    causes_damage = True
    scale: float

    def judge(self) -> Mistake | None:
        if self.scale < _MIN_SCALE:
            return None
        return Mistake(
            f"optimizer.step() gets gradients that are still {self.scale:,.0f} times too large",
            "Call scaler.step(optimizer) and scaler.update() in place of optimizer.step().",
        )


@dataclass
class ClippedScaled(Measurement):
    """The loop clipped gradients that still carried the loss scale."""

    kind = "clipped_scaled"
    limit: float
    scale: float

    def judge(self) -> Mistake | None:
        limit, scale = self.limit, self.scale
        if scale < _MIN_SCALE or limit >= _MIN_LIMIT * scale:
            return None
        return Mistake(
            f"the gradients are clipped while they still carry the loss scale of {scale:,.0f}, so "
            f"the limit is {limit / scale:.2g} and not {limit:g}",
            "Call scaler.unscale_(optimizer) before the clip.",
        )


class ScaledGradientsCheck(LoopCheck):
    """Notices a clip or an update that gets gradients which still carry the loss scale."""

    def setup(self) -> None:
        self.wake_at = self.wake_at if self.objects.scaler else NEVER

    def start(self) -> None:
        self._parameters = list(optimized_parameters(self.objects).values())
        self._begin_update()

    def _begin_update(self) -> None:
        self._scaled = False  # the latest loss was multiplied by the scale
        self._sampled: list[torch.Tensor] = []
        self._after_backward: torch.Tensor | None = None
        self._tensors: dict[str, torch.Tensor] = {}  # from the first call that is under suspicion

    def before_backward(self, loss: torch.Tensor) -> None:
        scale = self.objects.backend.loss_scale()
        products = (node for node in graph.rescalings(loss) if graph.operation(node) == "Mul")
        factors = (f.data_ptr() for f in map(private.saved_factor, products) if f is not None)
        self._scaled = scale is not None and scale.data_ptr() in factors

    def after_backward(self) -> None:
        self._sampled = spread([p for p in self._parameters if is_dense(self.gradient(p))])
        self._after_backward = self._norms() if self._scaled and self._sampled else None

    def before_clip(self, parameters: list[torch.Tensor], limit: float) -> None:
        if not set(map(id, parameters)).isdisjoint(map(id, self._parameters)):
            self._suspect(limit)

    def before_update(self) -> dict[str, torch.Tensor]:
        if not self.loop.through_scaler:
            self._suspect(limit=None)
        return self._tensors

    def after_read(self, values: Values) -> None:
        # The loop may have divided by the scale itself, so the gradients have the last word.
        if values and values["then"] == values["now"] and max(values["now"]) > 0:
            [scale] = values["scale"]
            if self._limit is None:
                self.report(SteppedScaled(scale))
            else:
                self.report(ClippedScaled(self._limit, scale))
            self.sleep()
        elif self.updates >= (10 * _UPDATES if values else _UPDATES):
            self.sleep()  # the first updates often overflow, and then prove nothing
        self._begin_update()

    def _suspect(self, limit: float | None) -> None:
        """Notes a clip to `limit`, or else an update, that no `unscale_` came before."""
        scale = self.objects.backend.loss_scale()
        if scale is None or self._after_backward is None or self._tensors:
            return
        present = all(self.gradient(parameter) is not None for parameter in self._sampled)
        if present and self.objects.backend.gradients_are_scaled():
            self._limit, self.where = limit, user_line()
            self._tensors = {"then": self._after_backward, "now": self._norms(), "scale": scale}

    def _norms(self) -> torch.Tensor:
        return norms(map(self.gradient, self._sampled)).nan_to_num(0.0, 0.0)


@register
class ScalerMisuse(MistakeDetector):
    """Mixed precision is set up wrongly.

    The loop clips (`clipped_scaled`) or updates with (`stepped_scaled`) gradients that still carry
    the loss scale, or the optimizer's `eps` is zero in the weights' float16 (`eps_underflow`).

    It misses the first two where `wrap` is not given the scaler.
    """

    name = "scaler_misuse"
    checks = (HalfPrecisionEpsCheck, ScaledGradientsCheck)
    kinds = (EpsUnderflow, SteppedScaled, ClippedScaled)
