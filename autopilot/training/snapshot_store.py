"""Where snapshots of the training state are kept, and how often one is taken."""

import contextlib
import math
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from autopilot.torch_utils.tree import size_of, tensors_in
from autopilot.training.host_copy import host_copy
from autopilot.training.serialization import load_file, save_file
from autopilot.training.train_state import UNCHECKED, Tree

Key = int | str  # a step, "best" or "trial"

_FIRST_INTERVAL = 25
_LATER_INTERVAL = 200
_TIME_SHARE = 0.005
_SMALL_BYTES = 16 << 20  # a smaller state keeps the usual interval, so that runs repeat exactly


class SnapshotStore:
    """Copies of the state by key: in host memory up to `budget` bytes, and beyond it on disk."""

    def __init__(self, budget: float, folder: Path, warn: Callable[[str], None]) -> None:
        self.budget = budget
        self._folder = folder
        self._warn = warn
        self._held: dict[Key, Tree | Path] = {}
        self._sizes: dict[Key, int] = {}  # of those in memory
        self._spare: Tree | None = None  # the last one dropped, whose tensors the next reuses
        shutil.rmtree(folder, ignore_errors=True)  # left by a killed process

    def __contains__(self, key: Key) -> bool:
        return key in self._held

    @property
    def steps(self) -> list[int]:
        return sorted(key for key in self._held if isinstance(key, int))

    @property
    def bytes_in_memory(self) -> int:
        return sum(self._sizes.values())

    def put(self, key: Key, tree: Tree) -> int:
        """Stores a copy of `tree`, and returns its size in bytes. A failure is only a warning."""
        self.drop(key)
        size = 0
        spare, self._spare = self._spare, None
        try:
            if tree.get(UNCHECKED):
                raise ValueError("it could not be checked for NaN")
            size = size_of(tensors_in(tree))
            if self.bytes_in_memory + size <= self.budget:
                self._held[key], self._sizes[key] = host_copy(tree, spare), size
                return size
            del spare
            self._folder.mkdir(parents=True, exist_ok=True)
            path = self._folder / f"{key}.pt"
            save_file(tree, path, durable=False)
            self._held[key] = path
        except Exception as error:
            self._warn(f"a snapshot could not be kept ({error}); rollbacks will go further back")
        return size

    def get(self, key: Key) -> Tree:
        """The stored tree, with its tensors on the host. It must not be changed."""
        held = self._held[key]
        tree: Tree = load_file(held) if isinstance(held, Path) else held
        return tree

    def drop(self, key: Key) -> None:
        held = self._held.pop(key, None)
        self._sizes.pop(key, None)
        if isinstance(held, Path):
            with contextlib.suppress(OSError):
                held.unlink()
        elif held is not None:
            self._spare = held

    def retain(self, steps: Iterable[int]) -> None:
        """Drops the snapshots of all other steps."""
        for step in set(self.steps) - set(steps):
            self.drop(step)

    def extend(self, weights: dict[str, torch.Tensor]) -> None:
        """Adds newly unfrozen weights to every snapshot, since they have not changed so far."""
        for key in list(self._held):
            tree = self.get(key)
            self.drop(key)
            self._spare = None
            self.put(key, {**tree, "weights": {**weights, **tree["weights"]}})

    def small(self, limit: int) -> dict[Key, Tree]:
        """Every snapshot but "best", if all are in memory and fit in `limit` bytes; else none."""
        keys = [key for key in self._held if key != "best"]
        fits = sum(self._sizes.get(key, math.inf) for key in keys) <= limit
        return {key: self.get(key) for key in keys} if fits else {}

    def close(self) -> None:
        self._held, self._sizes, self._spare = {}, {}, None
        shutil.rmtree(self._folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            self._folder.parent.rmdir()


class SnapshotInterval:
    """Spaces snapshots so that they take a small share of the run's time."""

    def __init__(self, every_steps: int | None) -> None:
        self._fixed = every_steps
        self._costs = [0.0]
        self._began = 0.0
        self.due_at = (every_steps or _FIRST_INTERVAL) + 1

    def start(self) -> None:
        """Call it before a snapshot is copied, and `stop` with its size afterwards."""
        self._began = time.perf_counter()

    def stop(self, size: int) -> None:
        # Half as much again for the check that the state is finite, which reads it once more.
        cost = 1.5 * (time.perf_counter() - self._began) if size > _SMALL_BYTES else 0.0
        self._costs = [*self._costs[-2:], cost] if self._costs[-1] else [cost]

    def interval(self, step: int, step_seconds: float) -> int:
        """The number of steps until the next snapshot."""
        cost = min(self._costs)  # the least, since a busy machine only ever adds
        affordable = math.ceil(cost / (_TIME_SHARE * step_seconds)) if step_seconds > 0 else 0
        # A longer run can spare more steps to a rollback: one in twenty of those so far.
        usual = min(max(_FIRST_INTERVAL, step // 20), _LATER_INTERVAL)
        return self._fixed or max(usual, affordable)
