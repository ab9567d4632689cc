"""`Pilot`, the object that `autopilot.wrap` returns."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

from torch import Tensor

from autopilot.core.errors import TrainingStopped
from autopilot.core.records import Decision
from autopilot.reports.summary import Summary
from autopilot.runtime.session import Session

Batch = TypeVar("Batch")


class Pilot:
    """The user's handle on a guarded run. `autopilot.wrap` makes it."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    def steps(self) -> int:
        """Updates attempted so far. A rollback never rewinds it."""
        return self._session.steps

    @property
    def epoch(self) -> int:
        """Training passes through `batches` that have finished. A resume restores it."""
        return self._session.epoch

    @property
    def should_stop(self) -> bool:
        """True once a policy has stopped the run, or autopilot has given up on it."""
        return self._session.should_stop

    @property
    def decisions(self) -> list[Decision]:
        return self._session.decisions

    @property
    def run_dir(self) -> Path:
        return self._session.run_dir

    def observe(self, **metrics: Any) -> None:
        """Reports numbers or scalar tensors.

        They go with the next update, averaged if reported several times. A call with a validation
        metric (`val_*`, `eval_*`, or one that a policy reads, without `loss`) is judged at once.
        """
        self._session.observe(metrics)

    def step(
        self,
        loss_fn: Callable[[Batch], Tensor],
        batch: Batch,
        *,
        weight: Callable[[Batch], Any] | None = None,
    ) -> Tensor:
        """Zeroes the gradients, runs forward and backward, clips and updates.

        `loss_fn(batch)` returns a mean loss, which is returned detached. When memory runs out the
        batch is split, and `weight(part)` gives each part's share of the mean: its number of
        tokens, say. The default is its number of rows.
        """
        return self._session.step(loss_fn, batch, weight)

    def batches(self, iterable: Iterable[Batch]) -> Iterator[Batch]:
        """Yields the batches, shows progress, writes checkpoints, and ends early after a stop."""
        return self._session.batches(iterable)

    def long_phase(self) -> AbstractContextManager[None]:
        """Declares a stretch, such as an export or an upload, that is not a hang however long."""
        return self._session.long_phase()

    def summary(self) -> Summary:
        """Best validation loss, final loss, mean step time, warnings and interventions."""
        return self._session.summary()

    def close(self) -> None:
        """Removes every hook, and flushes within `close_seconds`. It also runs at exit."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        self._session.close(error)
        return isinstance(error, TrainingStopped) and not error.gave_up and self.should_stop
