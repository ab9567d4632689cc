"""Lets a script that resumes from its own checkpoints keep its run, with the cuts and the limits.

Whenever the script saves its weights, the run's state is stored under a fingerprint of them. A
later process whose first update starts from those weights goes on with that run.
"""

import contextlib
import hashlib
import json
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from autopilot._torch.tensors import plain_tensors
from autopilot.attempts import Job
from autopilot.errors import AutopilotError
from autopilot.journal.io import is_live
from autopilot.journal.run_facts import read_facts
from autopilot.pilot import Pilot
from autopilot.state.objects import TrainingObjects
from autopilot.state.serialization import replacing

_FOLDER = "saves"
_KEEP = 100  # a script may go back to its best checkpoint, and not its last
_SAMPLES = 16  # of each weight


def holds_weights(saved: object, model: nn.Module) -> bool:
    """Whether what a script saves may be a checkpoint, and is not just its outputs."""
    largest = max(_trained(model), key=Tensor.numel, default=None)

    def search(item: object) -> bool:
        if isinstance(item, Mapping | list | tuple):
            return any(map(search, item.values() if isinstance(item, Mapping) else item))
        if isinstance(item, Tensor):
            return largest is not None and item.shape == largest.shape
        return hasattr(item, "state_dict")

    return search(saved)


def note_save(pilot: Pilot) -> None:
    """Stores the run's state for the weights that the model has now."""
    folder = pilot.run_dir / _FOLDER
    folder.mkdir(exist_ok=True)
    with replacing(folder / _file_name(pilot.updates.objects.model)) as draft:
        draft.write_text(json.dumps(pilot.state_dict() | {"command": _command()}))
    for old in _by_age(folder.glob("*.json"))[:-_KEEP]:
        old.unlink()


def find_saved_run(
    objects: TrainingObjects, folders: Iterable[Path]
) -> tuple[Path, dict[str, Any]] | None:
    """The run among `folders` that saved the model's present weights, and its state then."""
    if not (with_saves := [folder for folder in folders if (folder / _FOLDER).is_dir()]):
        return None
    name = _file_name(objects.model)
    found = filter(Path.exists, (folder / _FOLDER / name for folder in with_saves))
    for path in reversed(_by_age(found)):
        with contextlib.suppress(OSError, ValueError, KeyError, AutopilotError):
            folder, state = path.parents[1], json.loads(path.read_text())
            command = state.pop("command", None)
            if not is_live(folder) and _goes_on(folder, state["step"], command, objects):
                return folder, state
    return None


def _goes_on(folder: Path, step: int, command: str | None, objects: TrainingObjects) -> bool:
    """Another experiment may start from the same weights, as a fine-tune or a second stage does."""
    facts = read_facts(folder)
    if facts.start is None or facts.start.setup["optimizer"] != objects.describe()["optimizer"]:
        return False
    # Adagrad has a state from the start, at step 0.
    states = objects.backend.optimizer_state.values()
    is_loaded = any(state and state.get("step", 1) != 0 for state in states)
    if facts.status in ("finished", "stopped"):  # a job may save and exit at its time limit
        return step == facts.steps and is_loaded
    job = Job.current()
    of_this_job = {Path(run["folder"]).resolve() for run in job.events("run")} if job else set()
    return is_loaded or folder in of_this_job or command == _command()


def _command() -> str:
    """A fingerprint of the command line, which itself may hold a secret."""
    return hashlib.sha256(repr(sys.orig_argv[1:]).encode()).hexdigest()[:16]


def _trained(model: nn.Module) -> list[Tensor]:
    weights = (p for p in model.parameters() if not nn.parameter.is_lazy(p))
    return [p for p in weights if p.requires_grad and not p.is_meta]


def _file_name(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for weight in _trained(model):
        for values in (plain.detach().reshape(-1) for plain in plain_tensors(weight)):
            sample = values[:: max(1, len(values) // _SAMPLES)].cpu()
            digest.update(repr(sample.tolist()).encode())
    return f"{digest.hexdigest()[:16]}.json"


def _by_age(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: path.stat().st_mtime_ns)
