"""Has the Hugging Face Trainer of a restarted job go on from its newest whole checkpoint."""

import contextlib
import json
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list  # type: ignore[import-untyped]
from safetensors import SafetensorError, safe_open
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, SaveStrategy

from autopilot._torch.patching import Patch, around
from autopilot.integrations import transformers_private as private
from autopilot.integrations.restarts.checkpoints import FitCheckpoints

_LOSES = "a restarted Trainer may start from the beginning"


@contextlib.contextmanager
def resuming(
    trainer: Any, checkpoints: FitCheckpoints, arguments: dict[str, Any]
) -> Iterator[None]:
    """Surrounds `trainer.train`, whose `arguments` it may change."""
    if arguments.get("trial") is not None:  # another attempt would draw other hyperparameters
        yield
        return
    if newest := checkpoints.newest(partial(_is_whole, trainer.args.world_size)):
        arguments["resume_from_checkpoint"] = str(newest)
    saver = _Saver(trainer, checkpoints)
    with (
        Patch(trainer, private.SAVE_CHECKPOINT, around(saver.save), _LOSES),
        Patch(trainer, "get_batch_samples", around(saver.fetch), _LOSES),
    ):
        yield


class _Saver:
    """Notes the Trainer's checkpoints, and adds some where it writes too few."""

    def __init__(self, trainer: Any, checkpoints: FitCheckpoints) -> None:
        self._trainer, self._checkpoints = trainer, checkpoints
        self._has_begun = False

    def save(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        trainer, step = self._trainer, self._trainer.state.global_step
        if trainer.args.save_only_model:
            save(*args, **kwargs)
            return
        path = Path(trainer.args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{step}")
        with self._checkpoints.saving(step, path, path / TRAINER_STATE_NAME, _from_rank0):
            save(*args, **kwargs)

    def fetch(self, get: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Before each update, when the last one's evaluation and logging are over."""
        state = self._trainer.state
        if state.global_step >= state.max_steps:  # resumed at its end, it would make one more
            return [], None
        if not self._has_begun:
            self._has_begun = True
            self._checkpoints.begin(state.global_step)
        elif self._checkpoints.is_due(state.global_step):
            self._add_checkpoint()
        return get(*args, **kwargs)

    def _add_checkpoint(self) -> None:
        trainer, args = self._trainer, self._trainer.args
        adding = self._checkpoints.adding(trainer.optimizer, args.output_dir, args.should_save)
        with adding as folder:
            ours = {
                "output_dir": str(folder),
                "save_strategy": SaveStrategy.NO,  # so that it is never taken for the best
                "save_total_limit": None,
                "save_only_model": False,
                "push_to_hub": False,
            }
            theirs = {name: getattr(args, name) for name in ours}
            vars(args).update(ours)
            try:
                getattr(trainer, private.SAVE_CHECKPOINT)(trainer.model_wrapped, None)
            finally:
                vars(args).update(theirs)


def _from_rank0(value: Any) -> Any:
    return broadcast_object_list([value])[0]


def _is_whole(ranks: int, folder: Path) -> bool:
    """Rank 0 writes the state last, but each rank writes its own generators."""
    try:
        json.loads((folder / TRAINER_STATE_NAME).read_text())
        for weights in folder.glob("*.safetensors"):
            with safe_open(weights, "pt"):
                pass
    except (OSError, ValueError, SafetensorError):
        return False
    archives = [path for path in folder.iterdir() if path.suffix in (".pt", ".pth", ".bin")]
    return len(list(folder.glob("rng_state*"))) >= ranks and all(map(zipfile.is_zipfile, archives))
