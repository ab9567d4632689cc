"""Writes checkpoints off the training thread."""

import shutil
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch.distributed as dist

from autopilot.training.checkpoints.contents import MODEL, TRAINING, Contents
from autopilot.training.checkpoints.shelf import BEST, Shelf, link
from autopilot.training.learned import Learned
from autopilot.training.parts import Parts, size_of
from autopilot.training.ranks import Ranks
from autopilot.training.snapshots import Store
from autopilot.training.storing import save_file
from autopilot.training.trees import host_copy, tensors_in


class CheckpointWriter:
    """One write at a time. A write that fails is reported, and costs nothing but itself."""

    def __init__(
        self,
        parts: Parts,
        ranks: Ranks,
        learned: Learned,
        store: Store,
        shelf: Shelf,
        warn: Callable[[str], None],
        saved: Callable[[int, Path], None],
    ) -> None:
        self.contents = Contents(parts, ranks, learned, warn)
        self._parts = parts
        self._ranks = ranks
        self._learned = learned
        self._store = store
        self._shelf = shelf
        self._warn = warn
        self._saved = saved
        self._thread: threading.Thread | None = None
        self._best: tuple[int | None, Path | None] = (None, None)  # the step, and its file
        self._group = dist.new_group(backend="gloo") if parts.sharded and ranks.size > 1 else None

    def write(
        self, manifest: dict[str, Any], position: dict[str, Any], best_step: int | None
    ) -> None:
        """Every rank calls it at the same clean point."""
        self.wait()
        contents, step = self.contents, manifest["step"]
        if any(self._ranks.gather(self._learned.damage())):
            self._warn("a checkpoint was left out because the state is not finite")
            return
        manifest = {**manifest, "layout": contents.layout(), "sharded": self._parts.sharded}
        weights = contents.state_dict({"buffers": self._learned.buffers.settled()})
        files = {TRAINING: contents.training(self._store, position)}
        unchanged = self._ranks.on_first(lambda: self._best[0] == best_step)
        if all(self._ranks.gather("best" in self._store)) and not unchanged:
            files[BEST] = contents.best(self._store)
        shards = None
        try:
            if self._parts.sharded:
                from autopilot.training.checkpoints.sharded import start_saving

                draft = self._ranks.on_first(lambda: self._shelf.draft(step))
                shards = start_saving(self._parts, weights, draft, self._group)
            else:
                files[MODEL] = weights
            if self._ranks.rank != 0:
                files = {}
            # Too large to copy within the budget, it is written from where it is.
            background = size_of(tensors_in(files)) <= max(self._store.budget, 1 << 28)
            files = host_copy(files) if background else files
        except Exception as error:
            self._failed(error)
            return
        job = (files, manifest, shards, best_step)
        self._thread = threading.Thread(target=self._finish, args=job, name="autopilot-checkpoint")
        self._thread.start()
        if not background:
            self.wait()

    def wait(self, seconds: float | None = None) -> None:
        if self._thread is not None:
            self._thread.join(seconds)

    def _finish(
        self,
        files: dict[str, Any],
        manifest: dict[str, Any],
        shards: Future[Any] | None,
        best_step: int | None,
    ) -> None:
        draft = None
        try:
            if shards is not None:
                shards.result()
            if self._ranks.rank != 0:
                return
            draft = self._shelf.draft(manifest["step"])
            for name, tree in files.items():
                save_file(tree, draft / name)
            if BEST not in files and self._best[1] is not None:
                link(self._best[1], draft / BEST)
            path = self._shelf.commit(draft, manifest)
            if (path / BEST).exists():
                self._best = (best_step, path / BEST)
            self._saved(manifest["step"], path)
        except BaseException as error:  # DCP's own error is not an Exception
            self._best = (None, None)
            if draft is not None:
                shutil.rmtree(draft, ignore_errors=True)
            self._failed(error)

    def _failed(self, error: BaseException) -> None:
        cause = getattr(error, "strerror", None) or str(error).strip().rpartition("\n")[2]
        self._warn(f"a checkpoint could not be written ({cause}); training goes on without it")
