"""The average of Lightning's `StochasticWeightAveraging`, whose count is outside its weights."""

from typing import Any

import torch
from torch import nn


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
