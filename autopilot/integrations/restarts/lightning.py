"""Has the Lightning Trainer of a restarted job go on from its newest whole checkpoint."""

import contextlib
import os
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from autopilot._torch.patching import Patch, around
from autopilot.integrations import lightning_private as private
from autopilot.integrations.lightning import Callback  # type: ignore[attr-defined]
from autopilot.integrations.restarts.checkpoints import FitCheckpoints
from autopilot.state.data_position import RandomSources
from autopilot.state.serialization import pack, unpack

_KEY = "autopilot_generators"  # in a checkpoint
_LOSES = "a restarted fit may start from the beginning, or repeat batches"


@contextlib.contextmanager
def resuming(
    trainer: Any, checkpoints: FitCheckpoints, arguments: dict[str, Any]
) -> Iterator[None]:
    """Surrounds `trainer.fit`, whose `arguments` it may change."""
    if newest := checkpoints.newest(_is_whole):
        # This job wrote the file, and its hyperparameters may be any objects.
        arguments.update(ckpt_path=str(newest), weights_only=False)
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")
    if run_id := os.environ.get("MLFLOW_RUN_ID") if newest else None:
        private.continue_mlflow_run(trainer, run_id)
    with private.added_callback(RestartCallback(checkpoints), trainer):
        yield


class RestartCallback(Callback):
    """Notes a fit's checkpoints, adds some if it writes few, and keeps its place in the data.

    Lightning stores no random generator, and starts an interrupted epoch at its first batch.
    """

    def __init__(self, checkpoints: FitCheckpoints) -> None:
        self._checkpoints = checkpoints
        self._patches: contextlib.ExitStack | None = None  # made late, since a spawn pickles this
        self._opening: dict[str, Any] = {}  # the generators, as the epoch began
        self._resumed: dict[str, Any] | None = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._checkpoints.begin(trainer.global_step)
        self._patches, loop = contextlib.ExitStack(), trainer.fit_loop.epoch_loop
        saving = Patch(trainer, "save_checkpoint", around(self._save, trainer), _LOSES)
        opening = Patch(loop, "on_run_start", around(self._open, trainer), _LOSES)
        self._patches.enter_context(saving)
        self._patches.enter_context(opening)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # A resume would leave out the validation or the update that is still to come.
        periods = (trainer.val_check_batch, trainer.num_training_batches)
        ends = trainer.is_last_batch or any((batch_idx + 1) % n == 0 for n in periods if n)
        if not ends and (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
            self._add_checkpoint_if_due(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._add_checkpoint_if_due(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._patches is not None:
            self._patches.close()
            self._patches = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._patches is not None and self._opening:
            mine = pack({"opening": self._opening, "now": _sources(trainer).capture()})
            checkpoint[_KEY] = by_rank = [mine] * trainer.world_size
            if trainer.world_size > 1:
                dist.all_gather_object(by_rank, mine)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if len(by_rank := checkpoint.get(_KEY, ())) == trainer.world_size:
            self._resumed = unpack(by_rank[trainer.global_rank])

    def _add_checkpoint_if_due(self, trainer: Any) -> None:
        if self._checkpoints.is_due(trainer.global_step) and trainer.optimizers:
            place = (trainer.optimizers[0], trainer.default_root_dir, trainer.is_global_zero)
            with self._checkpoints.adding(*place) as folder:
                trainer.save_checkpoint(folder / f"step-{trainer.global_step}.ckpt", False)

    def _save(
        self,
        trainer: Any,
        save: Callable[..., None],
        filepath: Any,
        weights_only: bool | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if weights_only or "://" in str(filepath):
            save(filepath, weights_only, *args, **kwargs)
            return
        path, agree = Path(filepath), trainer.strategy.broadcast
        with self._checkpoints.saving(trainer.global_step, path, path, agree):
            try:
                save(filepath, weights_only, *args, **kwargs)
            except OSError:
                trainer.strategy.barrier()  # at which the ranks that write nothing wait
                raise

    def _open(self, trainer: Any, start: Callable[[Any], None], fetcher: Any) -> None:
        """Starts an epoch. After a resume, it draws what the first attempt drew."""
        resumed, self._resumed = self._resumed, None
        done = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        repeats = resumed is not None and private.can_repeat_epoch(trainer, fetcher)
        if resumed:
            _sources(trainer).restore(resumed["opening" if repeats and done else "now"])
        self._opening = _sources(trainer).capture()
        if repeats and trainer.current_epoch:  # the first one's iterator is made before it begins
            iter(fetcher)
        if resumed and repeats and done:
            with contextlib.suppress(StopIteration):
                for _ in range(done):
                    next(fetcher)
            fetcher.fetched -= done  # `start` adds them
            _sources(trainer).restore(resumed["now"])
        start(fetcher)


def _sources(trainer: Any) -> RandomSources:
    return RandomSources(private.training_loaders(trainer), trainer.strategy.root_device)


def _is_whole(path: Path) -> bool:
    """`torch.save` writes the zip's index last, and a sharded checkpoint its `meta.pt`."""
    return zipfile.is_zipfile(path / "meta.pt" if path.is_dir() else path)
