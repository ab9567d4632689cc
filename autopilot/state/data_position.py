"""Tracks the loop's position in its data, so that a resumed run continues from the same batch."""

from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import islice
from typing import Any

import torch

from autopilot._torch import private, rng
from autopilot.state.objects import TrainingObjects
from autopilot.state.train_state import keeps_its_place

# From a loader, or a progress bar around one, to whatever shuffles for it.
_LINKS = ("iterable", "sampler", "batch_sampler", "dataset")
# A pass is left behind when its latest batch has had this many times the updates of any other.
_LEFT_BEHIND = 2
_LEAST_WAIT = 50  # updates, for which checkpoints wait for a pass's next batch in any case


def length_of(iterable: Iterable[Any]) -> int | None:
    try:
        return len(iterable) if isinstance(iterable, Sized) else None
    except (TypeError, NotImplementedError):  # a loader over a stream
        return None


class DataPosition:
    """The epoch and batch that the loop has reached, by one pass over its data.

    A resume finds the place by starting the pass with the same seeds and skipping the batches that
    were trained on.
    """

    def __init__(
        self, objects: TrainingObjects, warn: Callable[[str], None], number: int = 0
    ) -> None:
        self.epoch = 0  # passes finished
        self.number = number  # higher than that of the pass which led when this one began
        self.has_led = False
        self.feeds_until = 0  # the step from which the run stops waiting for its next batch
        self._most_updates = 0  # that have come between two batches
        # The lengths of the passes that the loop began and left before its first update.
        self._looks: list[int | None] = []
        self._looks_to_come: list[int | None] = []  # after a resume
        self._objects = objects
        self._warn = warn
        self._open = False
        self._length: int | None = None
        self._fetched = 0
        self._trained = (0, 0)  # the step at the latest fetch, and the batches used up by then
        self._sources = RandomSources([], objects.devices)
        self._opening: dict[str, Any] | None = None  # every generator, as the pass began
        self._warm = False  # the pass began on persistent workers that were running already
        self._resumed: dict[str, Any] | None = None

    @property
    def mid_pass(self) -> bool:
        return self._resumed is not None and self._resumed["open"]

    @property
    def can_go_back(self) -> bool:
        """Whether a resume can find an earlier place, unlike in a stream or a stateful loader."""
        return self._length is not None and not self._has_stateful_loader()

    def is_ahead(self, step: int) -> bool:
        """Whether a loader that keeps its own place has handed out a batch that no update used."""
        return self._has_stateful_loader() and self._fetched > self._used(step)

    def state(self, step: int) -> dict[str, Any]:
        """Batches that no update has used yet are not counted, so a resume gets them again."""
        if self._resumed is not None:  # it has not moved since
            return self._resumed
        return {
            "epoch": self.epoch,
            "open": self._open,
            "length": self._length,
            "fetched": self._used(step),
            "warm": self._warm,
            "opening": self._opening,
            "generators": self._sources.capture(),
            "most_updates": self._most_updates,
            "looks": self._looks,
        }

    def resume(self, state: dict[str, Any]) -> None:
        self.epoch, self._resumed = state["epoch"], state
        self._most_updates, self._looks = state.get("most_updates", 0), state.get("looks", [])
        self._looks_to_come = list(self._looks)

    # From one pass to the next.

    def for_next_pass(self) -> "DataPosition":
        return DataPosition(self._objects, self._warn, self.number + 1)

    def expects_look(self, iterable: Iterable[Any]) -> bool:
        """Whether a resumed script begins this pass only to look at it, as at its first start."""
        is_look = self._looks_to_come[:1] == [length_of(iterable)]
        self._looks_to_come = self._looks_to_come[1:] if is_look else []
        return is_look

    def is_left_behind(self, step: int) -> bool:
        """Whether the loop has stopped asking this pass for batches."""
        return not self.feeds_until or step - self._trained[0] > _LEFT_BEHIND * self._most_updates

    def follow(self, before: "DataPosition", step: int) -> None:
        """Takes the lead from a pass that has ended, or that the loop left at `step`."""
        self.has_led, self._most_updates = True, before._most_updates
        self.epoch, self._looks = before.epoch, before._looks
        self._resumed = None if self._open else before._resumed
        if before._open and before._used(step):  # the loop broke out of it
            self.epoch += 1
        elif before._open and not step:
            self._looks = [*before._looks, before._length]

    # The pass itself.

    def open(self, iterable: Iterable[Any], step: int, beat: Callable[[], None]) -> Iterator[Any]:
        """Starts a pass, or finds the place in the one that the checkpoint interrupted."""
        resumed, self._resumed = self._resumed, None
        self._open, self._length, self._fetched = True, length_of(iterable), 0
        data = [iterable, *self._objects.state.values()]
        self._sources = RandomSources(data, self._objects.devices)
        self._warm = _is_persistent(iterable) and private.has_started_workers(iterable)
        if resumed is not None and resumed["open"]:
            iterator = self._reopen(iterable, resumed, beat)
        else:
            if resumed is not None and resumed["opening"]:
                self._follow_on(iterable, resumed)
            self._opening = self._sources.capture()
            iterator = iter(iterable)
        self._trained, self.feeds_until = (step, self._fetched), step + _LEAST_WAIT
        return iterator

    def advance(self, step: int) -> None:
        """Counts a batch that was fetched after `step` updates."""
        if step - self._trained[0] > self._most_updates:
            self._most_updates = step - self._trained[0]
        self._trained = (step, self._used(step))
        self._fetched += 1
        self.feeds_until = step + _LEAST_WAIT + _LEFT_BEHIND * self._most_updates

    def leave(self) -> None:
        """The loop can ask for no more batches."""
        self.feeds_until = 0

    def close(self) -> None:
        """Counts a finished pass."""
        self.epoch += 1
        self._open = False

    def _has_stateful_loader(self) -> bool:
        return any(map(keeps_its_place, self._objects.state.values()))

    def _used(self, step: int) -> int:
        return self._trained[1] if step == self._trained[0] else self._fetched

    def _reopen(
        self, iterable: Iterable[Any], saved: dict[str, Any], beat: Callable[[], None]
    ) -> Iterator[Any]:
        count, same = saved["fetched"], self._length == saved["length"]
        self._opening, self._warm = saved["opening"], saved["warm"]
        if same and not saved.get("keeps_its_place") and not isinstance(iterable, Iterator):
            if self._warm:
                iter(iterable)
            self._sources.restore(self._opening)
            iterator = iter(iterable)
            for _ in islice(iterator, count):
                self._fetched += 1
                beat()
            if not count:  # a sampler may draw its seed only at the first fetch
                return iterator
        else:
            if count and same and not saved.get("keeps_its_place"):
                self._warn(
                    "pilot.batches was given an iterator, which is taken from where it stands: "
                    "start it at pilot.steps, or pass the loader itself"
                )
            self._fetched = count if same else 0
            iterator = iter(iterable)
        # Starting a loader draws a seed, which the interrupted run had drawn already.
        self._sources.restore(saved["generators"])
        return iterator

    def _follow_on(self, iterable: Any, saved: dict[str, Any]) -> None:
        """Leaves a new loader as the last pass left the old one."""
        now = self._sources.capture()
        if saved.get("keeps_its_place") and hasattr(iterable, "state_dict"):
            iterable.state_dict()  # torchdata's would draw once more to take in its loaded state
        elif _is_persistent(iterable):
            iter(iterable)
        self._warm = _is_persistent(iterable)
        for index, (seed, state) in enumerate(saved["generators"]["own"][: len(now["own"])]):
            if seed == now["own"][index][0]:  # else the loop has seeded it for this pass
                now["own"][index] = (seed, state)
        if not any(now["passes"]):  # else the loop has set them
            now["passes"] = saved["generators"].get("passes", [])
        self._sources.restore(now)


class RandomSources:
    """All that a pass's order and draws follow from: the global generators, and the data's own."""

    def __init__(self, data: list[Any], devices: rng.Devices) -> None:
        parts, self._devices = _parts_of(data), devices
        self._own = [part for part in parts if isinstance(part, torch.Generator)]
        self._counting = list(filter(_counts_passes, parts))

    def capture(self) -> dict[str, Any]:
        own = [(generator.initial_seed(), generator.get_state()) for generator in self._own]
        passes = [loader.iteration for loader in self._counting]
        return rng.capture(self._devices) | {"own": own, "passes": passes}

    def restore(self, state: dict[str, Any] | None) -> None:
        if state is not None:
            rng.restore(state, self._devices)
            for generator, (_, own) in zip(self._own, state["own"], strict=False):
                generator.set_state(own.clone())
            for loader, passes in zip(self._counting, state.get("passes", []), strict=False):
                loader.iteration = passes


def _is_persistent(loader: Any) -> bool:
    return getattr(loader, "persistent_workers", False) is True


def _parts_of(items: list[Any], depth: int = 3) -> list[Any]:
    """The items, and the samplers, datasets and generators behind them, each once."""
    found = []
    for item in items:
        found.append(item)
        if depth >= 0 and (members := getattr(item, "__dict__", None)):
            found += _parts_of([members.get(n) for n in ("generator", *_LINKS)], depth - 1)
    return list({id(part): part for part in found}.values())


def _counts_passes(loader: Any) -> bool:
    """Accelerate's loaders seed each pass's order with a count of their own."""
    return hasattr(type(loader), "set_epoch") and isinstance(
        getattr(loader, "iteration", None), int
    )
