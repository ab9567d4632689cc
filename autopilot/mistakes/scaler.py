"""Measures the use of the GradScaler, and of float16 weights."""

import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from autopilot._torch import private
from autopilot._torch.graph import operation, rescalings
from autopilot._torch.wrappers import members_of
from autopilot.mistakes.base import MAX_NAMES, NEVER, LoopCheck, Measurement, Values
from autopilot.mistakes.lookup import user_line
from autopilot.mistakes.sampling import is_dense, norms, optimized_parameters, spread

_UPDATES = 3
_ADDS_EPS = (
    *(torch.optim.Adam, torch.optim.AdamW, torch.optim.NAdam, torch.optim.Adamax),
    *(torch.optim.RMSprop, torch.optim.Adagrad),
)


def measure_eps(parameters: dict[str, Tensor], optimizer: Optimizer) -> Measurement | None:
    """The smallest `eps` that the optimizer adds to a divisor in float16."""
    members = [member for member in members_of(optimizer) if type(member) in _ADDS_EPS]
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
    return {
        "kind": "eps_underflow",
        "eps": min(eps.values()),
        "optimizer": type(members[0]).__name__,
        "names": names[:MAX_NAMES],
        "count": len(names),
    }


class HalfPrecisionEpsCheck(LoopCheck):
    """Reads the optimizer's `eps` for float16 weights, before the first update can spoil them."""

    detector = "scaler_misuse"

    def after_read(self, values: Values) -> None:
        if measurement := measure_eps(self.objects.named_parameters(), self.objects.optimizer):
            self.report(**measurement)
        self.sleep(NEVER)


class ScaledGradientsCheck(LoopCheck):
    """Notices a clip or an update that gets gradients which still carry the loss scale."""

    detector = "scaler_misuse"

    def setup(self) -> None:
        self.wake_at = self.wake_at if self.objects.scaler else NEVER

    def start(self) -> None:
        self._parameters = list(optimized_parameters(self.objects).values())
        self._begin_update()

    def _begin_update(self) -> None:
        self._scaled = False  # the latest loss was multiplied by the scale
        self._sampled: list[Tensor] = []
        self._after_backward: Tensor | None = None
        self._suspicion: Measurement | None = None
        self._tensors: dict[str, Tensor] = {}

    def before_backward(self, loss: Tensor) -> None:
        scale = self._scale()
        products = (node for node in rescalings(loss) if operation(node) == "Mul")
        factors = (f.data_ptr() for f in map(private.saved_factor, products) if f is not None)
        self._scaled = scale is not None and scale.data_ptr() in factors

    def after_backward(self) -> None:
        self._sampled = spread([p for p in self._parameters if is_dense(p.grad)])
        self._after_backward = self._norms() if self._scaled and self._sampled else None

    def before_clip(self, parameters: list[Tensor], limit: float) -> None:
        if not set(map(id, parameters)).isdisjoint(map(id, self._parameters)):
            self._suspect({"kind": "clipped_scaled", "limit": limit})

    def before_update(self) -> dict[str, Tensor]:
        if not self.loop.through_scaler:
            self._suspect({"kind": "stepped_scaled"})
        return self._tensors

    def after_read(self, values: Values) -> None:
        # The loop may have divided by the scale itself, so the gradients have the last word.
        if self._suspicion and values["then"] == values["now"] and max(values["now"]) > 0:
            self.report(**self._suspicion, scale=values["scale"][0])
            self.sleep()
        elif self.updates >= (10 * _UPDATES if self._suspicion else _UPDATES):
            self.sleep()  # the first updates often overflow, and then prove nothing
        self._begin_update()

    def _suspect(self, measurement: Measurement) -> None:
        scaler, scale = self.objects.scaler, self._scale()
        if scaler is None or scale is None or self._after_backward is None or self._suspicion:
            return
        present = all(parameter.grad is not None for parameter in self._sampled)
        if present and private.scaler_stage(scaler, self.objects.optimizer) is OptState.READY:
            self._suspicion = measurement | {"where": user_line()}
            self._tensors = {"then": self._after_backward, "now": self._norms(), "scale": scale}

    def _scale(self) -> Tensor | None:
        return private.loss_scale(self.objects.scaler) if self.objects.scaler else None

    def _norms(self) -> Tensor:
        return norms(parameter.grad for parameter in self._sampled).nan_to_num(0.0, 0.0)
