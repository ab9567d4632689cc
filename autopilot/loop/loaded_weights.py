"""Tells whether a script has loaded a checkpoint of its own, which `resume=True` then replaces."""

import math

import torch
from torch import nn

from autopilot._torch import private
from autopilot.state.live_run import LiveRun
from autopilot.state.objects import TrainingObjects

SETUP_KEY = "weight_writes"


class WeightsAtWrap:
    """What the model and the optimizer held when the script handed them over."""

    def __init__(self, objects: TrainingObjects, live: LiveRun, resuming: bool) -> None:
        self._live = live
        # The same script builds its model with the same number of writes each time it is started.
        parameters = (p for p in objects.model.parameters() if not nn.parameter.is_lazy(p))
        self.writes = sum(private.version(p) for p in parameters if not p.is_inference())
        # An optimizer without a step count has state only once it has stepped.
        states = [state for state in objects.optimizer.state.values() if isinstance(state, dict)]
        self._step = int(states[0].get("step", 0)) if resuming and states else 0
        self._has_trained = bool(self._step or (states and states[0] and "step" not in states[0]))
        self._norm = self._weight_norm() if resuming else math.nan

    def replacement_warning(self, writes_at_first: int | None, checkpoint: str) -> str | None:
        """Call it once `checkpoint` is loaded. `writes_at_first` is from the run's first start."""
        loaded = self._has_trained or writes_at_first not in (None, self.writes)
        if not loaded or self._weight_norm() == self._norm:
            return None
        own = f" (its optimizer was at step {self._step})" if self._step else ""
        return (
            f"resume=True has replaced the weights that the script had loaded{own} with those of "
            f"{checkpoint}. To go on from your own checkpoint, load it after wrap, together with "
            "pilot.load_state_dict"
        )

    def _weight_norm(self) -> float:
        train_state = self._live.train_state
        with torch.no_grad():
            return float(train_state.probe({"weights": train_state.weights()["weights"]}))
