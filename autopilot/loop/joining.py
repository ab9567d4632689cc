"""Moves the optimizer of one session into another session of the same model."""

from autopilot.config.model import Config
from autopilot.loop.assembly import Components
from autopilot.state.objects import TrainingObjects, group_obstacle

_SHARED_SETTINGS = {"policies", "detectors", "clip_norm", "dry_run"}


def obstacle_to_joining(
    first: TrainingObjects, other: TrainingObjects, config: Config, other_config: Config
) -> str | None:
    """Why the two cannot be one run, or None if they can."""
    if any(getattr(config, name) != getattr(other_config, name) for name in _SHARED_SETTINGS):
        return "their policies differ"
    if first.scaler is not other.scaler:
        return "their scalers differ"
    if first.sharded:
        return "the model is sharded"
    return group_obstacle([first.optimizer, other.optimizer])


def take_over(parts: Components, other: Components) -> None:
    """Adds the other session's optimizer, scheduler and `state`, to the snapshots too."""
    parts.objects.add_optimizer(other.objects)
    parts.diagnoses.follow(parts.objects)
    if parts.checkpoint_files.awaits_optimizers:  # the checkpoint that was resumed has its state
        parts.live.train_state.refresh()
        parts.checkpoint_files.load_newest()
    else:
        parts.live.absorb(other.live)
