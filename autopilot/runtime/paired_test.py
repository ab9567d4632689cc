"""The paired test: the loss of an update's batches under today's weights and under a snapshot's."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from autopilot.diagnostics.sandbox import NeedsOtherRanks, copy_batch, loss_sandbox
from autopilot.torch_utils.subclasses import copy_data
from autopilot.torch_utils.tree import size_of, tensors_in
from autopilot.training.objects import TrainingObjects
from autopilot.training.snapshot_store import SnapshotStore

# A batch's loss as it is reported, with no backward pass. None where the batch is to be left out.
BatchLoss = Callable[[Any], Tensor | None]

_KEPT_BYTES = 64 << 20  # an accumulation's batches are kept until they reach this size


class PairedTest:
    """Keeps the batches of the update in hand when asked to, and evaluates a snapshot on them.

    A rank runs it alone, so it is off for a sharded model and for a loss with collectives: an error
    on one rank would leave the others waiting for ever.
    """

    def __init__(
        self, objects: TrainingObjects, store: SnapshotStore, warn: Callable[[str], None]
    ) -> None:
        self._objects, self._store, self._warn = objects, store, warn
        self._batches: list[tuple[BatchLoss, Any]] = []
        self.offered = False  # whether the update in hand came with a loss function
        self._works = not objects.sharded

    @property
    def possible(self) -> bool:
        """Whether the update in hand came with a loss function that can be evaluated."""
        return self.offered and self._works

    def offer(self, loss: BatchLoss, batch: Any, wanted: bool) -> None:
        """Called before each batch's real pass, which may change the batch in place."""
        self.offered = True
        if wanted and self._works:
            with self._giving_up_on_error():
                if sum(size_of(tensors_in(kept)) for _, kept in self._batches) < _KEPT_BYTES:
                    self._batches.append((loss, copy_batch(batch)))

    def forget_batches(self) -> None:
        self._batches, self.offered = [], False

    def gain(self, weights: Mapping[str, Tensor], snapshot: Mapping[str, Tensor]) -> float | None:
        """The batches' loss, less that with `snapshot` in the place of `weights`."""
        if not (self._batches and self._works):
            return None
        with self._giving_up_on_error():
            with snapshot_swapped_in(self._store, weights, snapshot):
                then = self._loss()
            now = self._loss()
            if now is None or then is None:
                return None
            if not math.isfinite(now):
                return math.inf if math.isfinite(then) else 0.0
            return now - then if math.isfinite(then) else -math.inf
        return None

    def _loss(self) -> float | None:
        """The mean over the batches. Each call starts from the same random state and buffers."""
        with loss_sandbox(self._objects), torch.no_grad():
            found = (loss(copy_batch(batch)) for loss, batch in self._batches)
            losses = [float(loss) for loss in found if loss is not None]
        return sum(losses) / len(losses) if losses else None

    @contextlib.contextmanager
    def _giving_up_on_error(self) -> Iterator[None]:
        try:
            yield
        except NeedsOtherRanks:
            self._works = False
        except Exception as error:
            self._works = False
            self._warn(
                f"the loss could not be evaluated on a snapshot ({type(error).__name__}: {error}), "
                "so from here on only the gradient test judges a rise"
            )


@contextlib.contextmanager
def snapshot_swapped_in(
    store: SnapshotStore, weights: Mapping[str, Tensor], snapshot: Mapping[str, Tensor]
) -> Iterator[None]:
    """Meanwhile today's weights wait in a copy, within the snapshots' budgets."""
    store.cancel_copy()
    # Through `.data`, so that no version counter moves.
    live = {name: weight.data for name, weight in weights.items() if name in snapshot}
    with store.temporary_copy(live) as own:
        try:
            _write(live, snapshot)
            yield
        finally:
            _write(live, own)


def _write(weights: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for name, weight in weights.items():
        copy_data(weight, values[name])
    torch.clear_autocast_cache()
