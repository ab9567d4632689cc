"""Counts batches between updates, for the `no_updates` detector."""

import math
from collections.abc import Callable

import torch

from autopilot.config.model import Config


class IdleCounter:
    """Calls `report` once when too many batches have gone by without an update."""

    def __init__(self, config: Config, report: Callable[[int], object]) -> None:
        guarded = config.guards("no_updates")
        self._limit = config.settings_for("no_updates").batches if guarded else math.inf
        self._report = report
        self._batches = 0

    def count(self) -> None:
        if torch.is_grad_enabled():
            self._batches += 1
            if self._batches == self._limit:
                self._report(self._batches)

    def updated(self) -> None:
        if 10 * self._batches > self._limit > self._batches:  # accumulation, not a fault
            self._limit = 10 * self._batches
        self._batches = 0
