"""A trainer's forward and backward pass, tried again in smaller parts when memory runs out.

Unlike `pilot.step`, it cannot start the update afresh: earlier batches have added their gradients
and are gone. A backward pass that is cut short has given some parameters the batch's whole gradient
and the others none of it, so the retry holds the first kind back.
"""

import contextlib
import itertools
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from autopilot._torch import private
from autopilot._torch.batch_rows import Weight, count_rows
from autopilot.loop.oom.additivity import SharedLoss
from autopilot.loop.oom.errors import OomInfo, free_memory, is_out_of_memory, obstacle_to_halving
from autopilot.loop.oom.microbatch import SplitPlanner
from autopilot.loop.update import UpdatePath

# Runs forward and backward on a part with its loss times a share, and returns that product.
PiecePass = Callable[[Any, float], Tensor | None]
_Marks = list[tuple[Tensor, Tensor | None, int]]
# How often a failed pass has added to each gradient. Under reentrant checkpointing, a weight that
# several blocks share is added to once for each.
_Served = dict[Tensor, int]

_ON_RANKS = (
    "On several ranks a trainer's step cannot be retried, since the others wait in collectives "
    "that it has begun."
)


class TrainerMicroBatcher:
    """Runs a trainer's batch whole or in parts.

    `advice` names the trainer's settings to change where splitting does not help.
    """

    def __init__(self, updates: UpdatePath, advice: str) -> None:
        self._updates, self._controller, self._advice = updates, updates.controller, advice
        self._planner = SplitPlanner(updates.objects, updates.recorder.warn)
        self._begun_at = -1  # the step count when a gradient was last added
        self.has_advised = (
            False  # the latest batch ran out of memory, and its error says what to do
        )

    def run(
        self,
        batch: Any,
        attempt: PiecePass,
        forward: SharedLoss,
        weight: Weight,
        obstacle: str | None = None,
    ) -> Tensor | None:
        """Adds the batch's gradients and returns its loss. `obstacle` forbids splitting.

        `forward` is an attempt that logs nothing and has no backward pass. Its loss is not divided
        for accumulation.
        """
        controller = self._controller
        obstacle = _ON_RANKS if self._updates.ranks.size > 1 else obstacle
        total, self.has_advised = None, False
        waiting: list[tuple[Any, float, _Served]] = [(batch, 1.0, {})]
        while waiting:
            part, share, served = waiting.pop()
            most = None if obstacle else controller.micro_batch
            pieces = self._planner.pieces(part, forward, weight, most)
            if pieces[0].part is not part:
                waiting += [(piece, share * own, served) for piece, _, own in reversed(pieces)]
                continue
            marks = self._marks() if self._begun_at == controller.steps and not obstacle else None
            try:
                with _held_back(served):
                    loss = attempt(part, share)
            except Exception as error:
                if not is_out_of_memory(error):
                    if part is not batch:
                        error.add_note(f"autopilot split this batch to fit it. {self._advice}")
                    raise
                if obstacle:
                    self._report(error, count_rows(part), f"{obstacle} {self._advice}")
                failure = _without_tensors(error)
            else:
                self._begun_at = controller.steps
                if loss is not None:
                    total = loss if total is None else total + loss
                continue
            waiting.append((part, share, self._settle(marks, served)))
            free_memory()
            self._halve(failure, part, forward, weight)
        return total

    def offer(self, batch: Any, forward: SharedLoss, weight: Weight, obstacle: str | None) -> None:
        """Before `run`, for the paired test."""

        def loss_of(whole: Any) -> Tensor | None:
            splits = not obstacle and self._updates.ranks.size == 1
            most = self._controller.micro_batch if splits else None
            pieces = self._planner.pieces(whole, forward, weight, most)
            found = (forward(part, share) for part, _, share in pieces)
            losses = [loss for loss in found if loss is not None]
            return torch.stack(losses).sum() if losses else None

        self._updates.offer_batch(loss_of, batch)

    def _halve(self, error: Exception, part: Any, forward: SharedLoss, weight: Weight) -> None:
        rows = count_rows(part)
        rows = rows and min(rows, self._controller.micro_batch or rows)
        why = obstacle_to_halving(rows)
        if rows is None:
            why = f"{why} {self._advice}"
        elif not why:
            why = self._planner.obstacle(part, forward, weight, (rows + 1) // 2)
        self._report(error, rows, why)

    def _report(self, error: Exception, rows: int | None, why: str | None) -> None:
        """Returns where a policy has halved the micro-batch, and raises the error otherwise."""
        controller = self._controller
        before = controller.micro_batch
        self._updates.report_oom(OomInfo(type(error), str(error), rows, obstacle=why).facts())
        if controller.stop_reason is not None or why or controller.micro_batch == before:
            why = why or f"No policy halves the batch. {self._advice}"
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


def _without_tensors(error: Exception) -> Exception:
    """Frees the failed pass's activations, which the frames of its traceback hold."""
    error.add_note("It was raised at:\n" + "".join(traceback.format_tb(error.__traceback__)))
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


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
