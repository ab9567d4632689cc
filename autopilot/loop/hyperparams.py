"""Applies the engine's overrides of learning rate, weight decay and dropout to the live run."""

import math
from typing import Any

from torch import Tensor

from autopilot.engine.overrides import Overrides
from autopilot.state.objects import TrainingObjects, dropouts

_MAX_DROPOUT = 0.9


class HyperparamOverride:
    """Changes hyperparameters in place, and remembers the user's own values to put them back."""

    def __init__(self, objects: TrainingObjects) -> None:
        self.clip_scale = 1.0  # the factor on the limit of the loop's own clip
        self._objects = objects
        self._replaced: list[tuple[dict[str, Any], str, Any, Any]] = []
        self._own_dropout: list[tuple[Any, str, float]] = []
        self._dropout = (1.0, 0.0)

    def scheduled_rate(self) -> float | Tensor:
        """The loop's own rate: the largest, or the first group's where rates are tensors."""
        largest = math.nan
        for group in self._objects.optimizer.param_groups:
            rate = group.get("lr")
            if isinstance(rate, Tensor):
                return rate.detach().reshape(())
            if rate is not None and not rate <= largest:
                largest = float(rate)
        return largest

    def multiply(self, lr: float, weight_decay: float) -> None:
        """Scales both for one update. Schedulers never see these values, so cannot undo them."""
        for key, factor in (("lr", lr), ("weight_decay", weight_decay)):
            for group in self._objects.optimizer.param_groups if factor != 1 else ():
                if group.get(key) is not None:
                    scaled = group[key] * factor
                    self._replaced.append((group, key, group[key], scaled))
                    group[key] = scaled

    def undo_multiply(self) -> None:
        while self._replaced:
            group, key, own, scaled = self._replaced.pop()
            if group[key] is scaled:  # after an update that raised, the user may have set another
                group[key] = own

    def set_overrides(self, overrides: Overrides | None) -> None:
        """Sets the overrides that hold between updates too. None returns to the user's values."""
        self.clip_scale = overrides.clip_scale if overrides else 1.0
        wanted = (overrides.dropout_scale, overrides.dropout_floor) if overrides else (1.0, 0.0)
        if wanted == self._dropout:
            return
        if not self._own_dropout:
            self._own_dropout = [(m, n, getattr(m, n)) for m, n in dropouts(self._objects.model)]
        scale, floor = self._dropout = wanted
        for module, name, own in self._own_dropout:
            setattr(module, name, min(max(own * scale, floor), max(own, _MAX_DROPOUT)))
