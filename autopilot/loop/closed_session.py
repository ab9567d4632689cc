"""What is left of a run after `close`: its results, without its model or its optimizer."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from autopilot.errors import AutopilotError
from autopilot.records import Decision
from autopilot.views.report import Summary


@dataclass(frozen=True, kw_only=True)
class ClosedSession:
    """Takes a `Session`'s place behind a pilot, so that keeping the pilot keeps no device memory.

    It answers what can be read from a run, and raises `AutopilotError` for everything else.
    """

    run_dir: Path
    steps: int
    epoch: int
    should_stop: bool
    gave_up: bool
    summary: Callable[[], Summary]
    final_decisions: list[Decision]
    final_state: dict[str, Any] | None  # None where it could not be read
    best_weights: dict[str, Any] | None
    closed = True
    successor = None

    @property
    def decisions(self) -> list[Decision]:
        return list(self.final_decisions)

    def state_dict(self) -> dict[str, Any]:
        if self.final_state is None:
            raise AutopilotError("this run's state could not be read when it was closed")
        return copy.deepcopy(self.final_state)

    def best_state_dict(self) -> dict[str, Any] | None:
        return copy.deepcopy(self.best_weights)

    def long_phase(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def heartbeat(self) -> None:
        """Nothing watches a closed run."""

    def close(self, error: BaseException | None = None) -> None:
        """It is closed already."""

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("_"):
            raise AttributeError(name)
        return _refuse


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise AutopilotError("this pilot is closed; call autopilot.wrap again")
