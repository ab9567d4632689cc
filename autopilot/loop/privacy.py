"""Recognises differentially private training, which autopilot only watches."""

import sys

from autopilot.errors import AutopilotError
from autopilot.state.objects import TrainingObjects


def may_become_private() -> bool:
    """Whether `make_private` can follow `wrap`."""
    return "opacus" in sys.modules


def is_private(objects: TrainingObjects) -> bool:
    """Each of Opacus's optimizers gives its parameters a `summed_grad` when it is built."""
    return may_become_private() and any(hasattr(p, "summed_grad") for p in objects.optimized())


def refuse_step_if_private(objects: TrainingObjects) -> None:
    if is_private(objects):
        raise AutopilotError(
            "pilot.step would leave out Opacus's clipping and noise; call backward() and the "
            "private optimizer's step() in your own loop"
        )
