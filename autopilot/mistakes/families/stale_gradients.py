"""Gradients that are not cleared between updates."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from autopilot._torch.user_code import user_line
from autopilot.engine.registry import register
from autopilot.mistakes.base import (
    MAX_NAMES,
    LoopCheck,
    Measurement,
    Mistake,
    MistakeDetector,
    Values,
)
from autopilot.mistakes.lazy import private, torch
from autopilot.mistakes.sampling import is_dense, norms, optimized_parameters, spread

_UPDATES = 5
_MIN_STALE_UPDATES = 3


@dataclass
class NotCleared(Measurement):
    """`backward` added to the old gradients of `names`, in so many of the sampled updates."""

    kind = "not_cleared"
    causes_damage = True
    names: list[str]
    updates: int
    sampled: int

    def judge(self) -> Mistake | None:
        if self.updates < _MIN_STALE_UPDATES:
            return None
        return Mistake(
            "the gradients are not cleared between updates, so each update also applies all the "
            f"earlier ones: backward keeps adding to the old gradient of {self.names[0]}",
            "Call optimizer.zero_grad() once for each update, before its first backward().",
        )


class StaleGradientsCheck(LoopCheck):
    """Finds the gradients that were not empty at the start of any backward pass of an update.

    Every pass counts, since a GAN clears a gradient only after a pass whose result it discards.
    The values are read too, since `grad.data.zero_()` leaves no other mark.
    """

    def start(self) -> None:
        self._parameters = optimized_parameters(self.objects)
        self._stale: Counter[str] = Counter()  # in how many updates, for each parameter
        self._begin_update()

    def _begin_update(self) -> None:
        self._kept: dict[str, torch.Tensor] | None = None  # the gradients that the first pass found
        self._smallest: torch.Tensor | None = None  # each one's least norm at the start of a pass
        self._versions: list[int] = []
        self._added_to: set[str] = set()

    def before_backward(self, loss: torch.Tensor) -> None:
        if self._kept is None:
            gradients = [(name, self.gradient(p)) for name, p in self._parameters.items()]
            found = [(name, grad) for name, grad in gradients if grad is not None]
            self._kept = {name: grad for name, grad in spread(found) if is_dense(grad)}
        if not self._kept or not self._still_in_place():
            self._kept, self._smallest = {}, None
            return
        sizes = norms(self._kept.values())
        self._smallest = sizes if self._smallest is None else self._smallest.minimum(sizes)
        self._versions = [private.version(grad) for grad in self._kept.values()]
        self.where = user_line()

    def after_backward(self) -> None:
        for (name, grad), version in zip((self._kept or {}).items(), self._versions, strict=False):
            if private.version(grad) != version:
                self._added_to.add(name)

    def before_update(self) -> dict[str, torch.Tensor]:
        if self._smallest is None or not self._still_in_place():
            return {}
        return {"smallest": self._smallest}

    def after_read(self, values: Values) -> None:
        sizes = zip(self._kept or (), values.get("smallest", ()), strict=False)
        self._stale.update(name for name, size in sizes if size > 0 and name in self._added_to)
        self._begin_update()
        if self.updates < (_UPDATES if self._stale else 2):
            return
        if self._stale:
            names, updates = list(self._stale)[:MAX_NAMES], max(self._stale.values())
            self.report(NotCleared(names, updates, sampled=self.updates))
        self.sleep()

    def _still_in_place(self) -> bool:
        kept = (self._kept or {}).items()
        return all(self.gradient(self._parameters[name]) is grad for name, grad in kept)


@register
class StaleGradients(MistakeDetector):
    """In three sampled updates, `backward` added to a gradient left from the update before.

    It misses gradients that are kept apart from the model's, as with master weights.
    """

    name = "stale_gradients"
    checks = (StaleGradientsCheck,)
    kinds = (NotCleared,)
