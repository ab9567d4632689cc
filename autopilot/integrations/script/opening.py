"""Opens a run for an optimizer that a script is about to step."""

import contextlib
from itertools import chain, count
from pathlib import Path

from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from autopilot import journal
from autopilot.config.loading import load_config
from autopilot.config.model import Config
from autopilot.integrations.script.discovery import find_model_and_scheduler
from autopilot.integrations.script.first_update import reset_broken_statistics
from autopilot.integrations.script.notices import rank
from autopilot.loop.resume import RunOptions
from autopilot.pilot import Pilot
from autopilot.state import run_folder
from autopilot.state.objects import TrainingObjects

_OOM_ADVICE = "autopilot run cannot split a batch of the script's own loop: lower the batch size."


def open_pilot(
    optimizer: Optimizer, scaler: GradScaler | None, config: Config, run_dir: str | None
) -> Pilot:
    """As `wrap`, with the gradients of the first update in hand. Raises `AutopilotError`."""
    model, scheduler = find_model_and_scheduler(optimizer)
    objects = TrainingObjects.of(model, optimizer, scheduler, scaler)
    config = load_config(config, objects.lacks())
    reset = [] if config.dry_run else reset_broken_statistics(objects.model)
    folder = _reserve_folder(Path(run_dir)) if run_dir and rank() == 0 else None
    pilot = Pilot(objects, config, RunOptions(folder, oom_advice=_OOM_ADVICE))
    if reset:
        pilot.updates.recorder.warn(
            f"the running statistics of {len(reset)} BatchNorm layers, first '{reset[0]}', were "
            "not finite before the first update, so they start afresh"
        )
    return pilot


def _reserve_folder(requested: Path) -> Path:
    """The requested folder, or `run-2` and so on inside it: a script may train several models."""
    for folder in chain([requested], (requested / f"run-{number}" for number in count(2))):
        if (folder / journal.FILE_NAME).exists():
            continue
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):  # another process of the script has it
                (folder / run_folder.LOCK_NAME).touch(exist_ok=False)
                break
        except OSError:  # the pilot names the cause, on every rank
            break
    return folder
