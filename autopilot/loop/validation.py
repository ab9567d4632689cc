"""Takes a validation's metrics from the loop to the engine."""

import math
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from autopilot.loop.controller import Controller, Update
from autopilot.loop.diagnosis import Attempt
from autopilot.records import Facts, Observation
from autopilot.signals import InterruptHold

if TYPE_CHECKING:
    from autopilot.loop.update import UpdatePath


def add_validation(
    updates: "UpdatePath", metrics: Mapping[str, Any], on_all_ranks: bool = False
) -> None:
    """Has a validation judged as soon as all ranks can know of it.

    That is at once in a single process, or where it is called `on_all_ranks`, as under a trainer.
    Otherwise it is with the next update.
    """
    controller, ranks, meter = updates.controller, updates.ranks, updates.meter
    waiting = meter.validation
    with InterruptHold():
        waiting.add(metrics)
        updates.checks.validated(controller.steps)
        if on_all_ranks:
            for reported in ranks.gather(waiting.take()):
                waiting.add(reported)
            for events in ranks.gather(updates.data.take_waiting()):
                updates.data.record(events, controller.steps + 1)
        meter.restart_clock()
        if not (waiting.size and (on_all_ranks or ranks.size == 1)):
            return
        if change := next(filter(None, ranks.gather(updates.changes.take_expected())), None):
            controller.report_change(change)
        # The buffers count as validated, unless a batch yet to be checked has changed them.
        if not meter.has_batch_in_hand():
            updates.buffers.keep()
        judge_validation(controller, waiting.take(), None)


def judge_validation(
    controller: Controller, metrics: dict[str, float], attempt: Attempt | None
) -> Update:
    """Gives the engine the metrics that all ranks share."""
    decisions = controller.recorder.decisions
    facts: Facts = {}
    if not math.isfinite(sum(metrics.values())):
        damage = controller.ranks.gather(controller.snapshots.train_state.damage())
        facts["damaged"] = next(filter(None, damage), False)
        if not facts["damaged"]:
            controller.recorder.warn("a validation metric is not finite, though the weights are")
    best, known = controller.engine.best, len(decisions)
    seen = Observation("eval", controller.steps, time.time(), metrics, facts)
    update = controller.decide(seen, attempt)
    controller.ending.after_validation(decisions[known:], controller.engine.best != best)
    return update
