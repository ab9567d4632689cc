"""`Pilot`, the object that `autopilot.wrap` returns."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar, cast

from torch import Tensor

from autopilot.errors import TrainingStopped
from autopilot.loop.closed_session import ClosedSession
from autopilot.loop.session import Session
from autopilot.records import Decision
from autopilot.views.report import Summary

Batch = TypeVar("Batch")


class Pilot:
    """The user's handle on a guarded run. `autopilot.wrap` makes it."""

    def __init__(self, session: Session) -> None:
        self._own_session = session
        session.close_listeners.append(self._keep_results_only)

    def _keep_results_only(self, results: ClosedSession) -> None:
        self._own_session = cast(Session, results)

    @property
    def _session(self) -> Session:
        """Its own, until that has joined the session of another optimizer of the same model."""
        return self._own_session.successor or self._own_session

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
    def gave_up(self) -> bool:
        """True where the stop came because a fault could not be repaired."""
        return self._session.gave_up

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

        `loss_fn(batch)` returns the loss, which is returned detached. When memory runs out the
        batch is split, if its loss is measured to add up over rows. `weight(part)` gives each
        part's share of a mean: its number of tokens, say. The default is its number of rows.
        """
        return self._session.step(loss_fn, batch, weight)

    def batches(self, iterable: Iterable[Batch]) -> Iterator[Batch]:
        """Yields the batches, shows progress, writes checkpoints, and ends early after a stop."""
        return self._session.batches(iterable)

    def long_phase(self) -> AbstractContextManager[None]:
        """Declares a stretch, such as an export or an upload, that is not a hang however long."""
        return self._session.long_phase()

    def expect_change(self, reason: str = "") -> None:
        """Says that you are changing the weights, the data or the loss on purpose.

        Call it just before or just after the change. The baseline and the best validation start
        again, and no rollback goes back past this point. With several ranks, one call is enough.
        """
        self._session.expect_change(str(reason))

    def state_dict(self) -> dict[str, Any]:
        """The step count, cuts, clip, micro-batch, limits and baseline, for your own checkpoints.

        It holds no weights, and loads with `weights_only=True`.
        """
        return self._session.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a `state_dict()`. Call it on every rank, after loading the weights."""
        self._session.load_state_dict(state)

    def best_state_dict(self) -> dict[str, Any] | None:
        """A copy of the model's state dict at its best validation, also after `close`.

        It is None before the first validation.
        """
        return self._session.best_state_dict()

    def summary(self) -> Summary:
        """Best validation loss, final loss, mean step time, warnings and interventions."""
        return self._session.summary()

    def close(self) -> None:
        """Removes every hook, and flushes within `close_seconds`. It also runs at exit."""
        self._own_session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        self._own_session.close(error)
        return isinstance(error, TrainingStopped) and not error.gave_up and self.should_stop
