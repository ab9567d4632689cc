"""The updates in which a rank takes part after it has run out of batches, under DDP's `join()`."""

from collections.abc import Callable
from typing import Any

from autopilot._torch.wrappers import members_of
from autopilot.distributed import ddp
from autopilot.loop.assembly import Components


class JoinFollower:
    """Feeds this rank's engine with the other ranks' updates, and carries out its decisions."""

    def __init__(self, parts: Components, between_updates: Callable[[], None]) -> None:
        self._objects, self._ranks, self._cycle = parts.objects, parts.ranks, parts.cycle
        self._controller, self._between_updates = parts.controller, between_updates
        self._writes = parts.live.writes
        if self._ranks.size > 1:
            ddp.register(self)

    def close(self) -> None:
        ddp.unregister(self)

    def begin_following(self, joinables: list[Any]) -> bool:
        self._cycle.following = True
        return any(one in joinables for one in members_of(self._objects.optimizer))

    def end_following(self) -> None:
        self._writes.forget()  # the join's own copy is not a change that the user has made

    def follow_other_ranks(self) -> None:
        cycle = self._cycle
        if self._controller.steps:
            self._between_updates()  # the others may be writing a checkpoint
        gradients = [(p, p.grad) for p in self._objects.optimized()]
        try:
            for parameter, _ in gradients:  # they are of an earlier update
                parameter.grad = None
            while cycle.ranks_joined < self._ranks.size:
                cycle.check_update(None, False)
        finally:
            cycle.following, cycle.ranks_joined = False, 0
            for parameter, gradient in gradients:
                parameter.grad = gradient
