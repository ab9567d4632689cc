"""Finding the weight averages in a trainer's callbacks, so that a rollback restores them too."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from autopilot.training.objects import TrainingObjects


def add_averaged_models(objects: TrainingObjects, callbacks: Iterable[Any]) -> None:
    """Adds each `AveragedModel` that a callback holds, as Lightning's `WeightAveraging` does.

    Such an average is validated and left in the model's place, so `restore_best` covers it too.
    """
    for index, callback in enumerate(callbacks):
        for attribute, value in getattr(callback, "__dict__", {}).items():
            if isinstance(value, AveragedModel):
                given = next((name for name, item in objects.state.items() if item is value), None)
                name = given or f"{type(callback).__name__}.{attribute.lstrip('_')}"
                if not given and name in objects.state:
                    name = f"{name} of callback {index}"
                objects.state[name] = value
                objects.averages += (name,)


class SwaState:
    """The average and the count of Lightning's `StochasticWeightAveraging`, as one state object."""

    def __init__(self, callback: Any, average: nn.Module, model: nn.Module) -> None:
        self._callback, self._average, self._model = callback, average, model

    def state_dict(self) -> dict[str, Any]:
        return {"average": self._average.state_dict(), "count": self._callback.n_averaged}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call it after the model's weights have been restored."""
        count = self._callback.n_averaged
        if count is None or state["count"] is not None:
            self._average.load_state_dict(state["average"])
            if count is not None:
                count.copy_(state["count"])
            return
        # Averaging began after the snapshot, and may be over. It would leave the initial weights.
        self._average.load_state_dict(self._model.state_dict())
        count.fill_(1)
