"""Every private API of the Hugging Face Trainer that autopilot uses, each behind a name.

`tests/integrations/test_transformers_private.py` holds a contract test for each.
"""

from typing import Any

from autopilot.errors import AutopilotError

# The Trainer's methods that the callback wraps for the length of a training.
RUN_EPOCH = "_run_epoch"  # spans every training step of an epoch
EVALUATE = "_evaluate"  # spans each evaluation during training
SAVE_CHECKPOINT = "_save_checkpoint"  # writes trainer_state.json, among the rest
FINALIZE_TRAINING = "_finalize_training"  # calls `on_train_end`
CLIP_GRAD_NORM = "_clip_grad_norm"  # the Trainer's only clip; returns the norm for its log

PREPARE_INPUTS = "_prepare_inputs"  # `training_step` calls it; online trainers generate in it

_WRAPPED = (RUN_EPOCH, EVALUATE, SAVE_CHECKPOINT, FINALIZE_TRAINING, CLIP_GRAD_NORM)


def require_known_trainer(trainer: Any) -> None:
    """Raises where a release of Transformers lacks one of those methods."""
    if missing := [name for name in _WRAPPED if not hasattr(trainer, name)]:
        raise AutopilotError(
            f"this release of Transformers has no Trainer.{missing[0]}, which AutopilotCallback "
            "needs; upgrade torch-autopilot, or install a release of Transformers that it supports"
        )


def has_started_run(tracker_callback: Any) -> bool:
    """Whether `MLflowCallback` or `WandbCallback` has run its `setup`."""
    return bool(tracker_callback._initialized)
