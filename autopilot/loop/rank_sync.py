"""Keeps the engines of several ranks in the same state."""

import time

from autopilot.distributed.ranks import Ranks
from autopilot.distributed.step_metrics import CheckpointRequest, StepMetrics
from autopilot.engine.baseline import moments
from autopilot.loop.checkpoint_schedule import CheckpointSchedule
from autopilot.loop.controller import Controller
from autopilot.loop.recorder import Recorder
from autopilot.loop.watchdog import Heartbeat
from autopilot.records import Observation


class RankSync:
    """Runs the one collective of each update, so that every engine gets the same observation."""

    def __init__(
        self,
        ranks: Ranks,
        controller: Controller,
        recorder: Recorder,
        schedule: CheckpointSchedule,
        heartbeat: Heartbeat,
    ) -> None:
        self._ranks, self._controller, self._recorder = ranks, controller, recorder
        self._schedule, self._heartbeat = schedule, heartbeat
        self._synced_events = 0

    def merge(self, mine: StepMetrics) -> StepMetrics:
        """All ranks' measurements of the coming update. What is not shared is only logged."""
        mine.checkpoint_request = self._schedule.own_request()
        if self._controller.local_events != self._synced_events:
            mine.facts["out_of_sync"] = True
        self._heartbeat.phase = "collective"
        merged = self._ranks.merge(mine)
        if merged.facts.pop("out_of_sync", False):
            self._copy_from_rank0()
        self._heartbeat.phase = "loop"
        self._schedule.agree_on(CheckpointRequest(int(merged.checkpoint_request or 0)))
        if merged.validation:  # rare, and `overfitting` reads the other metrics too
            merged.validation |= _means(self._ranks.gather(mine.validation))
            mine.validation = {}
        steps = self._controller.steps
        for step, unshared in ((steps + 1, mine.numbers), (steps, mine.validation)):
            if unshared:
                self._recorder.write(Observation("aside", step, time.time(), unshared))
        return merged

    def _copy_from_rank0(self) -> None:
        """Each rank meets a hang on its own, or not at all. Rank 0 has the journal, so it wins."""
        controller = self._controller
        with controller.lock:
            self._synced_events = controller.local_events
            mine = controller.engine_state(), list(self._recorder.decisions)
        state, decisions = self._ranks.run_on_rank0(lambda: mine)
        if self._ranks.rank:
            with controller.lock:
                controller.load_engine_state(state)
                self._recorder.decisions[:] = decisions


def _means(by_rank: list[dict[str, float]]) -> dict[str, float]:
    """Each metric's mean over the ranks that have reported it."""
    names = dict.fromkeys(name for metrics in by_rank for name in metrics)
    return {name: moments([one[name] for one in by_rank if name in one])[0] for name in names}
