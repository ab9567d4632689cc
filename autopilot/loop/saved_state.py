"""The state that a session hands to a script's or a trainer's checkpoint, and takes back."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from autopilot.config.model import Config
from autopilot.errors import AutopilotError
from autopilot.loop.assembly import Components
from autopilot.loop.signals import InterruptHold


def save_state(parts: Components, config: Config) -> dict[str, Any]:
    """Plain data with no weights. The best weights go to the run folder, which it names."""
    controller, recorder = parts.controller, parts.recorder
    recorder.flush()
    if config.keeps_best:
        with recorder.guarded("saving the best weights"):
            parts.best_weights.save(recorder.run_dir, controller.best, controller.steps)
    return {
        "step": controller.steps,
        "epoch": parts.position.epoch,
        "engine": controller.engine_state(),
        "habitual_writes": parts.live.writes.habitual(controller.steps),
        "run_id": parts.start.run_id,
        "run_dir": str(recorder.run_dir),
    }


def load_state(parts: Components, state: Mapping[str, Any]) -> None:
    """Makes an open run go on from `state`. One that is refused changes nothing."""
    parts.resumer.check(state, parts.start)
    step, reached = state["step"], parts.cycle.highest_step
    if reached is not None and step > reached:  # the journal would have a gap
        raise AutopilotError(
            f"this state is from step {step}, and the run has only come to step {reached}; load it "
            "before the first update"
        )
    with InterruptHold():
        parts.cycle.restart(step, partial(parts.resumer.restart, saved=state, start=parts.start))
        parts.checkpoint_schedule.restart(step)
        parts.position.epoch = state.get("epoch", 0)
