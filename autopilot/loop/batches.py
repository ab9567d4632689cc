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
    if torch.is_grad_enabled():
        yield from _Pass(updates, iterable)
        return
    for batch in iterable:  # a validation: nothing to count or save
        updates.heartbeat.beats += 1
        yield batch


class _Pass:
    """A pass that may train. Of those that are open one leads, and checkpoints hold its place.

    That is the oldest which the loop is still reading. So a nested validation or the second loader
    of a `zip` only follows, and a pass that was left half-read loses the lead to a later one.
    """

    def __init__(self, updates: UpdatePath, iterable: Iterable[Any]) -> None:
        self._updates, self._iterable = updates, iterable
        self._controller, self._checkpointer = updates.controller, updates.checkpointer
        self._position = self._checkpointer.position.for_next_pass()
        self._opened_at = updates.controller.steps

    def __iter__(self) -> Iterator[Any]:
        updates, controller, checkpointer = self._updates, self._controller, self._checkpointer
        heartbeat, position, model = updates.heartbeat, self._position, updates.objects.model
        steps = controller.steps
        if not (updates.in_batches or checkpointer.position.expects_look(self._iterable)):
            if controller.stop_reason is not None:
                return
            self._take_lead()
        trained = position.mid_pass
        try:
            heartbeat.phase = "data"
            heartbeat.beats += 1
            iterator = position.open(self._iterable, steps, heartbeat.beat)
            if checkpointer.position is position:
                checkpointer.mark_clean_point()
            while True:
                updated, steps = controller.steps != steps, controller.steps
                leads = checkpointer.position is position or self._claims_lead(updated)
                if leads and controller.stop_reason is not None:
                    return
                if leads and updated:  # so no accumulation is under way
                    trained = True
                    updates.between_updates()
                    if checkpointer.marks_updates:
                        checkpointer.mark_clean_point()
                heartbeat.phase = "data"
                try:
                    batch = next(iterator)
                except StopIteration:
                    if leads and (trained or model.training):
                        checkpointer.mark_clean_point(ends_pass=True)
                        position.close()
                    return
                except Exception:
                    checkpointer.after_loader_error()
                    raise
                finally:
                    heartbeat.phase = "between_epochs" if leads else "loop"
                heartbeat.phase = "loop"
                heartbeat.beats += 1
                position.advance(controller.steps)
                if leads and model.training:
                    updates.meter.count_rows(count_rows(batch))
                    updates.idle.count()
                yield batch
                del batch
        finally:
            position.leave()
            if checkpointer.position is position:
                updates.recorder.end_progress()

    def _claims_lead(self, updated: bool) -> bool:
        leader = self._checkpointer.position
        # For the passes inside it, which it has now outlived.
        was_waiting = self._position.has_led and self._position.number < leader.number
        if was_waiting or (updated and leader.is_left_behind(self._controller.steps)):
            self._take_lead()
        return self._checkpointer.position is self._position

    def _take_lead(self) -> None:
        if not self._position.has_led:
            self._position.follow(self._checkpointer.position, self._opened_at)
        self._checkpointer.position = self._position
        self._updates.checks.begin_epoch(self._iterable)
        self._updates.recorder.begin_progress(length_of(self._iterable))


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
