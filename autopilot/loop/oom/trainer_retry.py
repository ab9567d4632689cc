"""A trainer's forward and backward pass, tried again in smaller parts when memory runs out.

Unlike `pilot.step`, it cannot start the update afresh: earlier batches have added their gradients
and are gone. A backward pass that is cut short has given some parameters the batch's whole gradient
and the others none of it, so the retry holds the first kind back.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from autopilot._torch import private
from autopilot._torch.batch_rows import Weight, count_rows
from autopilot._torch.out_of_memory import is_out_of_memory
from autopilot.loop.oom.additivity import SharedLoss
from autopilot.loop.oom.errors import NO_POLICY, OomInfo, free_memory, without_tensors
from autopilot.loop.oom.microbatch import SplitPlanner
from autopilot.loop.oom.recovery import Rewind
from autopilot.loop.update import UpdatePath

# Each parameter, with its gradient and that tensor's version before a pass.
_Marks = list[tuple[Tensor, Tensor | None, int]]
# How often a failed pass has added to each gradient. Under reentrant checkpointing, a weight that
# several blocks share is added to once for each.
_Served = dict[Tensor, int]


class TrainerMicroBatcher:
    """Runs a trainer's batch whole or in parts.

    `advice` names the trainer's settings to change where no policy halves the batch.
    """

    def __init__(self, updates: UpdatePath, advice: str) -> None:
        self._updates, self._advice = updates, advice
        self._planner = SplitPlanner(updates.controller, updates.memory)
        self._rewind = Rewind(updates.objects.model)
        self._begun_at = -1  # the step count when a gradient was last added
        self.has_advised = False  # the latest batch's error says what to do

    def run(
        self,
        batch: Any,
        attempt: SharedLoss,
        forward: SharedLoss,
        weight: Weight,
        splits: bool = True,
    ) -> Tensor | None:
        """Adds the batch's gradients and returns its loss.

        `attempt` runs forward and backward on a part. `forward` logs nothing and has no backward
        pass, and its loss is not divided for accumulation. Where the step cannot be run again, as
        on several ranks, the model's call is served as in any loop.
        """
        controller, objects = self._updates.controller, self._updates.objects
        total, self.has_advised = None, False
        if not splits or self._updates.ranks.size > 1:
            return attempt(batch, 1.0)
        waiting: list[tuple[Any, float, _Served]] = [(batch, 1.0, {})]
        while waiting:
            part, share, served = waiting.pop()
            pieces = self._planner.pieces(part, forward, weight, self._planner.limit.of(part))
            if pieces[0].part is not part:
                waiting += [(piece, share * own, served) for piece, _, own in reversed(pieces)]
                continue
            is_first = self._begun_at != controller.steps
            marks = None if is_first else self._marks()
            self._rewind.mark(with_buffers=not is_first)
            try:
                with _held_back(served), self._updates.memory.in_retry_loop():
                    loss = attempt(part, share)
            except Exception as error:
                if not is_out_of_memory(error):
                    if part is not batch:
                        error.add_note(f"autopilot split this batch to fit it. {self._advice}")
                    raise
                failure = without_tensors(error)
            else:
                self._begun_at = controller.steps
                if is_first and waiting:
                    objects.backend.own_gradients(objects.optimized())
                if loss is not None:
                    total = loss if total is None else total + loss
                continue
            waiting.append((part, share, self._settle(marks, served)))
            self._rewind.rewind()
            free_memory()
            if not self._planner.limit.falls_back():
                self._find_remedy(failure, part, forward, weight)
        return total

    def offer(self, batch: Any, forward: SharedLoss, weight: Weight, splits: bool = True) -> None:
        """Before `run`: tells the paired test how the batch's loss can be computed again."""
        splits = splits and self._updates.ranks.size == 1

        def loss_of(whole: Any) -> Tensor | None:
            most = self._planner.limit.of(whole) if splits else None
            pieces = self._planner.pieces(whole, forward, weight, most)
            found = (forward(part, share) for part, _, share in pieces)
            losses = [loss for loss in found if loss is not None]
            return torch.stack(losses).sum() if losses else None

        self._updates.offer_batch(loss_of, batch)

    def _find_remedy(self, error: Exception, part: Any, loss: SharedLoss, weight: Weight) -> None:
        """Returns where the next attempt will take less memory, and raises the error otherwise."""
        oom = OomInfo(type(error), str(error), count_rows(part))
        oom = self._planner.next_remedy(oom, part, loss, weight)
        if oom.thriftier:  # the call reports the remedy that it finds
            return
        if not self._updates.memory.report(oom.facts()).halved:
            why = oom.obstacle or f"{NO_POLICY} {self._advice}"
            error.args = (f"{error}\nautopilot: out of memory. {why}",)
            self.has_advised = True
            raise error

    def _marks(self) -> _Marks:
        trained = (p for p in self._updates.objects.optimized() if p.requires_grad)
        pairs = ((p, self._updates.objects.backend.gradient(p)) for p in trained)
        return [(p, grad, 0 if grad is None else private.version(grad)) for p, grad in pairs]

    def _settle(self, marks: _Marks | None, served: _Served) -> _Served:
        """After a failure: the parameters that have some of the failed part's gradient already."""
        if marks is None:  # nothing came before it, so there is nothing to keep
            self._updates.discard_batch()
            return {}
        now = dict(served)
        for parameter, before, version in marks:
            if (grad := self._updates.objects.backend.gradient(parameter)) is not None:
                additions = private.version(grad) + (-version if grad is before else 1)
                now[parameter] = max(now.get(parameter, 0), additions)
        return now


@contextlib.contextmanager
def _held_back(served: _Served) -> Iterator[None]:
    hooks = [p.register_hook(_zeroing_first(times)) for p, times in served.items() if times]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def _zeroing_first(times: int) -> Callable[[Tensor], Tensor]:
    calls = itertools.count()
    return lambda gradient: torch.zeros_like(gradient) if next(calls) < times else gradient
