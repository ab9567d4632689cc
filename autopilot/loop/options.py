"""The arguments of a session, besides the training objects and the config."""

import os
from dataclasses import dataclass, field
from typing import Any

_OWN_LOOP = "Only pilot.step can split a batch and retry it: use that, or lower the batch size."


@dataclass(slots=True)
class SessionOptions:
    """Where a run is kept and what it continues from. The last three are for trainers."""

    run_dir: str | os.PathLike[str] | None = None
    resume: bool = False
    total_steps: int | None = None
    saved: dict[str, Any] | None = None  # `Session.state_dict()`, from the trainer's checkpoint
    tracker_runs: dict[str, Any] = field(default_factory=dict)  # mlflow_run, wandb_run
    oom_advice: str = _OWN_LOOP
