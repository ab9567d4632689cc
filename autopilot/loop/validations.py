"""Turns the validation metrics that the loop reports into observations for the engine."""

import math
import time
from collections.abc import Mapping
from typing import Any

from autopilot.distributed.ranks import Ranks
from autopilot.loop.controller import Controller
from autopilot.loop.ending import Ending
from autopilot.loop.meter import StepMeter
from autopilot.loop.recorder import Recorder
from autopilot.loop.update_types import Attempt, Update
from autopilot.loop.weight_changes import WeightChanges
from autopilot.mistakes.runner import CheckRunner
from autopilot.records import Decision, Facts, Observation
from autopilot.state.live_run import LiveRun


class Validations:
    """Has each validation decided on, as soon as all ranks can know of it."""

    def __init__(
        self,
        ranks: Ranks,
        recorder: Recorder,
        live: LiveRun,
        meter: StepMeter,
        controller: Controller,
        checks: CheckRunner,
        changes: WeightChanges,
        ending: Ending,
    ) -> None:
        self._ending = ending
        self._ranks, self._recorder, self._live, self._meter = ranks, recorder, live, meter
        self._controller, self._checks, self._changes = controller, checks, changes

    def add(self, metrics: Mapping[str, Any]) -> None:
        """A single process decides on a validation at once; several do with the next update."""
        self._meter.validation.add(metrics)
        self._checks.validated(self._controller.steps)
        self._meter.restart_clock()
        if self._ranks.size == 1:
            self._decide_now()

    def add_on_all_ranks(self, metrics: Mapping[str, Any]) -> None:
        """Decides on a validation at once. Every rank must call it, as under a trainer."""
        waiting = self._meter.validation
        waiting.add(metrics)
        self._checks.validated(self._controller.steps)
        for reported in self._ranks.gather(waiting.take()):
            waiting.add(reported)
        self._meter.restart_clock()
        if waiting.size:
            self._decide_now()

    def decide(self, metrics: dict[str, float], attempt: Attempt | None) -> Update:
        """Decides on metrics that all ranks have agreed on."""
        facts: Facts = {}
        if not math.isfinite(sum(metrics.values())):
            damage = self._ranks.gather(self._live.train_state.damage())
            facts["damaged"] = next(filter(None, damage), False)
            if not facts["damaged"]:
                self._recorder.warn("a validation metric is not finite, though the weights are")
        seen = Observation("eval", self._controller.steps, time.time(), metrics, facts)
        controller, decisions = self._controller, self._recorder.decisions
        best, known = controller.best, len(decisions)
        update = controller.decide(seen, attempt)
        if any(map(_leaves_overfitting, decisions[known:])):
            self._ending.keep_best()
        elif controller.best != best:
            self._ending.renew_best()
        return update

    def _decide_now(self) -> None:
        if change := next(filter(None, self._ranks.gather(self._changes.take_expected())), None):
            self._controller.report_change(change)
        # The buffers count as validated, unless a batch that is yet to be checked has changed them.
        if not self._meter.has_batch_in_hand():
            self._live.keep_buffers()
        self.decide(self._meter.validation.take(), None)


def _leaves_overfitting(decision: Decision) -> bool:
    """Whether the model is left with worse weights than it had."""
    return decision.detector == "overfitting" and not (
        decision.acted and "restore_best" in decision.actions
    )
