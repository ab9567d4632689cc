"""Holds the run to the controls: rate and weight decay around each update, and dropout."""

from typing import Any

from torch import Tensor

from autopilot.core.overrides import Overrides
from autopilot.training.objects import TrainingObjects, dropouts

_MOST_DROPOUT = 0.9


class HyperparamOverride:
    def __init__(self, objects: TrainingObjects) -> None:
        self._objects = objects
        self._lent: list[tuple[dict[str, Any], str, Any]] = []
        self._own_dropout: list[tuple[Any, str, float]] = []
        self._dropout = (1.0, 0.0)

    def scheduled_rate(self) -> float | Tensor:
        """The loop's own rate: the largest, or the first group's where rates are tensors."""
        rates = []
        for group in self._objects.optimizer.param_groups:
            rate = group.get("lr")
            if isinstance(rate, Tensor):
                return rate.detach().reshape(())
            if rate is not None:
                rates.append(float(rate))
        return max(rates, default=float("nan"))

    def multiply(self, lr: float, weight_decay: float) -> None:
        """For one update. Schedulers and the loop never see these values, so cannot undo them."""
        for key, factor in (("lr", lr), ("weight_decay", weight_decay)):
            for group in self._objects.optimizer.param_groups if factor != 1 else ():
                if group.get(key) is not None:
                    self._lent.append((group, key, group[key]))
                    group[key] = group[key] * factor

    def give_back(self) -> None:
        while self._lent:
            group, key, value = self._lent.pop()
            group[key] = value

    def set_dropout(self, overrides: Overrides | None) -> None:
        """None returns to the model's own probabilities."""
        wanted = (overrides.dropout_scale, overrides.dropout_floor) if overrides else (1.0, 0.0)
        if wanted == self._dropout:
            return
        if not self._own_dropout:
            self._own_dropout = [(m, n, getattr(m, n)) for m, n in dropouts(self._objects.model)]
        scale, floor = self._dropout = wanted
        for module, name, own in self._own_dropout:
            setattr(module, name, min(max(own * scale, floor), max(own, _MOST_DROPOUT)))
