"""What a run hears of the attempts before it: how they died, and what they have left."""

import time
from pathlib import Path
from typing import TYPE_CHECKING

from autopilot.attempts import Job
from autopilot.errors import AutopilotError
from autopilot.journal.run_facts import read_facts
from autopilot.records import Observation
from autopilot.state.checkpoint_folder import MODEL, CheckpointDirectory

if TYPE_CHECKING:
    from autopilot.loop.controller import Controller


def report_deaths(controller: "Controller") -> None:
    """Before the first update, on all ranks: has the restarts that led to it journalled."""
    if job := Job.current():
        for facts in controller.ranks.run_on_rank0(job.take_deaths):
            controller.decide(Observation("died", controller.steps + 1, time.time(), {}, facts))


def starting_over(earlier: Path) -> str | None:
    """The warning for a run that starts over, or None if the earlier one came to its end."""
    try:
        facts = read_facts(earlier)
    except (OSError, AutopilotError):
        return None
    if facts.status in ("finished", "stopped", "gave_up"):
        return None
    checkpoints = CheckpointDirectory(earlier, keep=1).listed()
    weights = facts.weights_file or (checkpoints and checkpoints[-1] / MODEL)
    left = f"Its last weights are in {weights}. " if weights else ""
    return (
        f"the script has not resumed the unfinished run in {earlier}, which is left as it is, so "
        f"this one starts from step 0. {left}To go on after a failure, have the script load a "
        "checkpoint of its own, or call autopilot.wrap with that run_dir and resume=True"
    )
