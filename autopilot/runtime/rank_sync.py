"""Keeps the engines of several ranks in the same state."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from autopilot.core.engine import Engine
from autopilot.core.records import Observation
from autopilot.runtime.recorder import Recorder
from autopilot.training.distributed.ranks import Ranks, StepMetrics
from autopilot.training.watchdog import Heartbeat


class RankSync:
    def __init__(
        self,
        ranks: Ranks,
        engine: Engine,
        recorder: Recorder,
        heartbeat: Heartbeat,
        lock: AbstractContextManager[Any],
    ) -> None:
        self.wishes: Callable[[], dict[str, float]] = dict  # asked of all ranks, with each step
        self.agreed: dict[str, float] = {}
        self.apart = False  # this rank's engine has seen something that the others' may not have
        self._ranks, self._engine, self._recorder = ranks, engine, recorder
        self._heartbeat, self._lock = heartbeat, lock

    def merge(self, mine: StepMetrics, steps: int) -> StepMetrics:
        """All ranks' reading of the update after `steps`. What is not shared is only logged."""
        mine.numbers.update(self.wishes())
        if self.apart:
            mine.facts["apart"] = True
        self._heartbeat.phase = "collective"
        merged = self._ranks.merge(mine)
        if merged.facts.pop("apart", False):
            self._follow_first_rank()
        self._heartbeat.phase = "loop"
        for wish in ("_checkpoint", "_terminate"):
            if wish in merged.numbers:
                self.agreed[wish] = merged.numbers.pop(wish)
        for step, unshared in ((steps + 1, mine.numbers), (steps, mine.validation)):
            if unshared:
                self._recorder.write(Observation("aside", step, time.time(), unshared))
        return merged

    def _follow_first_rank(self) -> None:
        """Each rank meets a hang on its own, or not at all. The journal's account then holds."""
        with self._lock:
            self.apart = False
            mine = self._engine.state_dict(), list(self._recorder.decisions)
        state, decisions = self._ranks.run_on_rank0(lambda: mine)
        if self._ranks.rank:
            with self._lock:
                self._engine.load_state_dict(state)
                self._recorder.decisions[:] = decisions
