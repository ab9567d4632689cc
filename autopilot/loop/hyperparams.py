"""Applies the engine's overrides to the live run's parameter groups, clip and dropout."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from autopilot.engine.overrides import GroupOverride, GroupValue, Overrides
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

    def override_groups(self, lr_factor: float, overrides: Mapping[str, GroupOverride]) -> None:
        """Changes the groups for one update. Schedulers never see that, so they cannot undo it."""
        for key, override in {**overrides, "lr": GroupOverride(scale=lr_factor)}.items():
            for group in self._objects.optimizer.param_groups:
                if key in group:
                    own = group[key]
                    group[key] = _changed(own, override.value, override.scale)
                    self._replaced.append((group, key, own, group[key]))

    def restore_groups(self) -> None:
        while self._replaced:
            group, key, own, changed = self._replaced.pop()
            if group[key] is changed:  # after an update that raised, the user may have set another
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


def _changed(own: Any, value: GroupValue, scale: float) -> Any:
    """A group's own value under an override. A tuple stays a tuple, and a tensor a tensor."""
    if isinstance(own, tuple | list):
        values = value if isinstance(value, tuple) else (value,) * len(own)
        return tuple(_changed(*pair, scale) for pair in zip(own, values, strict=True))
    if isinstance(own, Tensor) and isinstance(value, int | float):
        own = torch.full_like(own, value)
    elif value is not None:
        own = value
    return own if scale == 1 or own is None else own * scale
