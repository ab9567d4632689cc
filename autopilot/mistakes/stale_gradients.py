"""Measures whether the gradients are cleared between updates."""

from collections import Counter

from torch import Tensor

from autopilot._torch import private
from autopilot.mistakes.base import MAX_NAMES, LoopCheck, Values
from autopilot.mistakes.lookup import user_line
from autopilot.mistakes.sampling import is_dense, norms, optimized_parameters, spread

_UPDATES = 5


class StaleGradientsCheck(LoopCheck):
    """Finds the gradients that were not empty at the start of any backward pass of an update.

    Every pass counts, since a GAN clears a gradient only after a pass whose result it discards.
    The values are read too, since `grad.data.zero_()` leaves no other mark.
    """

    detector = "stale_gradients"

    def start(self) -> None:
        self._parameters = optimized_parameters(self.objects)
        self._stale: Counter[str] = Counter()  # in how many updates, for each parameter
        self._where: str | None = None
        self._begin_update()

    def _begin_update(self) -> None:
        self._kept: dict[str, Tensor] | None = None  # the gradients that the first pass found
        self._smallest: Tensor | None = None  # each one's least norm at the start of a pass
        self._versions: list[int] = []
        self._added_to: set[str] = set()

    def before_backward(self, loss: Tensor) -> None:
        if self._kept is None:
            found = [(n, g) for n, p in self._parameters.items() if (g := p.grad) is not None]
            self._kept = {name: grad for name, grad in spread(found) if is_dense(grad)}
        if not self._kept or not self._still_in_place():
            self._kept, self._smallest = {}, None
            return
        sizes = norms(self._kept.values())
        self._smallest = sizes if self._smallest is None else self._smallest.minimum(sizes)
        self._versions = [private.version(grad) for grad in self._kept.values()]
        self._where = user_line()

    def after_backward(self) -> None:
        for (name, grad), version in zip((self._kept or {}).items(), self._versions, strict=False):
            if private.version(grad) != version:
                self._added_to.add(name)

    def before_update(self) -> dict[str, Tensor]:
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
            self.report(
                "not_cleared",
                names=list(self._stale)[:MAX_NAMES],
                updates=max(self._stale.values()),
                sampled=self.updates,
                where=self._where,
            )
        self.sleep()

    def _still_in_place(self) -> bool:
        return all(self._parameters[name].grad is grad for name, grad in (self._kept or {}).items())
