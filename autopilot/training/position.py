"""Where the loop stands in its data, so that a resume can stand there again."""

from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import Any

import torch

from autopilot.training import generators
from autopilot.training.learned import follows_data
from autopilot.training.parts import Parts


def length_of(iterable: Iterable[Any]) -> int | None:
    try:
        return len(iterable) if isinstance(iterable, Sized) else None
    except (TypeError, NotImplementedError):  # a loader over a stream
        return None


class Position:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self.epoch = 0  # passes finished
        self.fetched = 0  # batches of the open pass
        self._length: int | None = None
        self._opening: dict[str, Any] | None = None  # the generators as the pass began
        self._resumed: dict[str, Any] | None = None

    def state(self) -> dict[str, Any]:
        if self._resumed is not None:  # it has not moved since
            return {key: value for key, value in self._resumed.items() if key != "generators"}
        return {
            "epoch": self.epoch,
            "fetched": self.fetched,
            "length": self._length,
            "opening": self._opening,
        }

    def resume(self, state: dict[str, Any]) -> None:
        self.epoch = state["epoch"]
        self._resumed = state if state.get("fetched") else None

    @property
    def mid_pass(self) -> bool:
        return self._resumed is not None

    def open(self, iterable: Iterable[Any]) -> Iterator[Any]:
        """Starts a pass, or finds the place in the one that the checkpoint interrupted."""
        device = self._parts.device
        resumed, self._resumed = self._resumed, None
        self._length, self.fetched = length_of(iterable), 0
        own = getattr(iterable, "generator", None)
        own = own if isinstance(own, torch.Generator) else None
        if resumed is None:
            self._opening = generators.capture(device) | {"own": own.get_state() if own else None}
            return iter(iterable)
        self._opening = resumed["opening"]
        same = self._length is not None and self._length == resumed["length"]
        if same and not self._keeps_its_place():
            # The same shuffle again, and past what has been trained on.
            generators.restore(resumed["opening"], device)
            if own and resumed["opening"]["own"] is not None:
                own.set_state(resumed["opening"]["own"])
            iterator = iter(iterable)
            self.fetched = sum(1 for _ in islice(iterator, resumed["fetched"]))
        else:
            iterator = iter(iterable)
            self.fetched = resumed["fetched"] if same else 0
        # Starting a loader draws a seed, which the interrupted run had drawn already.
        generators.restore(resumed["generators"], device)
        return iterator

    def close(self) -> None:
        self.epoch += 1
        self.fetched = 0

    def _keeps_its_place(self) -> bool:
        objects = self._parts.state.values()
        return any(follows_data(item) and isinstance(item, Iterable) for item in objects)
