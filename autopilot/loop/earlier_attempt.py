"""Says what an attempt that died has left, to a run that starts over in its place."""

from pathlib import Path

from autopilot.errors import AutopilotError
from autopilot.journal.run_facts import read_facts
from autopilot.state.checkpoint_folder import MODEL, CheckpointDirectory


def starting_over(earlier: Path) -> str | None:
    """The warning, or None if the run in that folder came to its end."""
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
