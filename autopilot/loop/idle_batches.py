"""Counts the batches since the last update, to notice a loop that never steps its optimizer."""

import math

import torch

from autopilot.loop.controller import Controller

_ACCUMULATION_MARGIN = 10  # `no_updates` waits this many times the longest accumulation so far


class IdleBatches:
    """The training batches that no update has used yet."""

    def __init__(self, controller: Controller) -> None:
        self._controller, config = controller, controller.engine.config
        self._batches, self._limit = 0, math.inf
        if config.guards("no_updates"):
            self._limit = config.settings_for("no_updates").batches

    def count(self) -> None:
        """Tells the engine once when there are too many."""
        if torch.is_grad_enabled():
            self._batches += 1
            if self._batches == self._limit:
                self._controller.report("no_updates", {"batches": self._batches})

    def end_count(self) -> None:
        """An update has used the batches so far."""
        if self._batches < self._limit:
            self._limit = max(self._limit, _ACCUMULATION_MARGIN * self._batches)
        self._batches = 0
