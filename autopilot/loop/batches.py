"""A pass over the data: `pilot.batches`, and a rank that runs out of batches before the others."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch

from autopilot._torch.batch_rows import count_rows
from autopilot._torch.wrappers import members_of
from autopilot.distributed import ddp
from autopilot.loop.update import UpdatePath
from autopilot.state.data_position import length_of

Batch = TypeVar("Batch")


def iterate_batches(updates: UpdatePath, iterable: Iterable[Batch]) -> Iterator[Batch]:
    """Yields the user's batches. A training pass keeps its place, and checkpoints on the way."""
    if updates.in_batches or not torch.is_grad_enabled():  # validation: nothing to count or save
        for batch in iterable:
            updates.heartbeat.beats += 1
            yield batch
        return
    if updates.controller.stop_reason is not None:
        return
    updates.in_batches = True
    updates.checks.begin_epoch(iterable)
    updates.recorder.begin_progress(length_of(iterable))
    try:
        yield from _training_pass(updates, iterable)
    finally:
        updates.in_batches = False
        updates.recorder.end_progress()


def _training_pass(updates: UpdatePath, iterable: Iterable[Batch]) -> Iterator[Batch]:
    controller, heartbeat, model = updates.controller, updates.heartbeat, updates.objects.model
    checkpointer, position = updates.checkpointer, updates.checkpointer.position
    trained, steps = position.mid_pass, controller.steps
    heartbeat.phase = "data"
    heartbeat.beats += 1
    iterator = position.open(iterable, steps, heartbeat.beat)
    checkpointer.mark_clean_point()
    while controller.stop_reason is None:
        if controller.steps != steps:  # an update has come, so no accumulation is under way
            trained, steps = True, controller.steps
            updates.between_updates()
            if checkpointer.marks_updates:
                checkpointer.mark_clean_point()
        heartbeat.phase = "data"
        try:
            batch = next(iterator)
        except StopIteration:
            if trained or model.training:
                checkpointer.mark_clean_point(ends_pass=True)
                position.close()
            break
        except Exception:
            checkpointer.after_loader_error()
            raise
        finally:
            heartbeat.phase = "between_epochs"
        heartbeat.phase = "loop"
        heartbeat.beats += 1
        position.advance(controller.steps)
        if model.training:
            updates.meter.count_rows(count_rows(batch))
            updates.count_idle_batch()
        yield batch
        del batch


class JoinFollower:
    """Under DDP's `join()`, gives a rank that has run out of batches the others' updates.

    Its engine so stays in step with theirs, and it carries out their decisions.
    """

    def __init__(self, updates: UpdatePath) -> None:
        self._updates = updates
        if updates.ranks.size > 1:
            ddp.followers.add(self)

    def close(self) -> None:
        ddp.followers.remove(self)

    def begin_following(self, joinables: list[Any]) -> bool:
        self._updates.following = True
        return any(one in joinables for one in members_of(self._updates.objects.optimizer))

    def end_following(self) -> None:
        self._updates.changes.writes.forget()  # the join's own copy is not the script's write

    def follow_other_ranks(self) -> None:
        updates = self._updates
        if updates.controller.steps:
            updates.between_updates()  # the others may be writing a checkpoint
        try:
            # The gradients in place are of an earlier update.
            with updates.objects.backend.without_gradients(updates.objects.optimized()):
                while updates.ranks_joined < updates.ranks.size:
                    updates.check_update(None, False)
        finally:
            updates.following, updates.ranks_joined = False, 0
