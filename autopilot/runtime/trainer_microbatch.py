"""A trainer's forward and backward pass, tried again in smaller parts when memory runs out.

Unlike `pilot.step`, it cannot start the update afresh: earlier batches have added their gradients
and are gone. A backward pass that is cut short has given some parameters the batch's whole gradient
and the others none of it, so the retry holds the first kind back.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from autopilot.runtime.session import Session
from autopilot.torch_utils import compat
from autopilot.training.microbatch.oom import (
    OomInfo,
    free_memory,
    is_out_of_memory,
    obstacle_to_halving,
)
from autopilot.training.microbatch.runner import MicroBatchRunner, Weight
from autopilot.training.microbatch.splitting import count_rows, obstacle_to_splitting
from autopilot.training.objects import TrainingObjects

# Runs forward and backward on a part with its loss times a share, and returns that product.
PiecePass = Callable[[Any, float], Tensor | None]
_Marks = list[tuple[Tensor, Tensor | None, int]]

_ON_RANKS = (
    "On several ranks a trainer's step cannot be retried, since the others wait in collectives "
    "that it has begun."
)


class TrainerMicroBatcher:
    """Runs a trainer's batch whole or in parts.

    `advice` names the trainer's settings to change where splitting does not help.
    """

    def __init__(self, session: Session, objects: TrainingObjects, advice: str) -> None:
        self._session, self._objects, self._advice = session, objects, advice
        self._runner = MicroBatchRunner(objects, session.world_size, session.warn)
        self._begun_at = -1  # the step count when a gradient was last added

    def run(
        self, batch: Any, attempt: PiecePass, weight: Weight, obstacle: str | None = None
    ) -> Tensor | None:
        """Adds the batch's gradients and returns its loss. `obstacle` forbids splitting."""
        session = self._session
        obstacle = _ON_RANKS if session.world_size > 1 else obstacle
        total = None
        waiting: list[tuple[Any, float, list[Tensor]]] = [(batch, 1.0, [])]
        while waiting:
            part, share, served = waiting.pop()
            most = None if obstacle else session.micro_batch
            if pieces := self._split(part, most, weight):
                waiting += [(piece, share * size, served) for piece, size in reversed(pieces)]
                continue
            marks = self._marks() if self._begun_at == session.steps and not obstacle else None
            try:
                with _held_back(served):
                    loss = attempt(part, share)
            except Exception as error:
                if is_out_of_memory(error):
                    self._report(error, part, most, obstacle)
                else:
                    if part is not batch:
                        error.add_note(f"autopilot split this batch to fit it. {self._advice}")
                    raise
            else:
                self._begun_at = session.steps
                if loss is not None:
                    total = loss if total is None else total + loss
                continue
            waiting.append((part, share, self._settle(marks, served)))
            free_memory()
        return total

    def offer(self, batch: Any, forward: PiecePass, weight: Weight, obstacle: str | None) -> None:
        """Before `run`, for the paired test. `forward` is an attempt with no backward pass, whose
        loss is not divided for accumulation."""

        def loss_of(whole: Any) -> Tensor | None:
            splits = not obstacle and self._session.world_size == 1
            most = self._session.micro_batch if splits else None
            pieces = self._split(whole, most, weight) or [(whole, 1.0)]
            losses = [loss for piece in pieces if (loss := forward(*piece)) is not None]
            return torch.stack(losses).sum() if losses else None

        self._session.offer_batch(loss_of, batch)

    def _split(self, part: Any, most: int | None, weight: Weight) -> list[tuple[Any, float]]:
        rows = count_rows(part) if most else None
        if not (rows and most and rows > most):
            return []
        pieces = self._runner.pieces(part, rows, most, weight)
        return [(piece, share) for piece, size, share in pieces if size != rows]

    def _report(self, error: Exception, part: Any, most: int | None, obstacle: str | None) -> None:
        """Returns where a policy has halved the micro-batch, and raises the error otherwise."""
        session, rows = self._session, count_rows(part)
        rows = min(rows, most) if rows and most else rows
        why = obstacle or obstacle_to_halving(rows) or obstacle_to_splitting(part)
        words = why and (why if rows == 1 else f"{why} {self._advice}")
        before = session.micro_batch
        facts = OomInfo(type(error), str(error), rows, obstacle=words).facts()
        session.report_oom(facts)
        if session.should_stop or why or session.micro_batch == before:
            words = words or f"No policy halves the batch. {self._advice}"
            error.args = (f"{error}\nautopilot: out of memory. {words}",)
            raise error

    def _marks(self) -> _Marks:
        trained = (p for p in self._objects.optimized() if p.requires_grad)
        return [(p, p.grad, 0 if p.grad is None else compat.version(p.grad)) for p in trained]

    def _settle(self, marks: _Marks | None, served: list[Tensor]) -> list[Tensor]:
        """After a failure: the parameters that have the failed part's gradient already."""
        if marks is None:  # nothing came before it, so there is nothing to keep
            self._session.discard_batch()
            return []
        return served + [
            p
            for p, grad, version in marks
            if p.grad is not None and (p.grad is not grad or compat.version(p.grad) != version)
        ]


@contextlib.contextmanager
def _held_back(parameters: list[Tensor]) -> Iterator[None]:
    hooks = [p.register_hook(torch.zeros_like) for p in parameters]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
