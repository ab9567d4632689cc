"""`pilot.step`: a whole update, tried again in smaller parts when memory runs out."""

import sys
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from autopilot._torch import rng
from autopilot._torch.batch_rows import Piece, Weight, count_rows
from autopilot._torch.out_of_memory import is_out_of_memory
from autopilot.distributed.step_metrics import StepMetrics
from autopilot.errors import AutopilotError
from autopilot.loop.controller import Update
from autopilot.loop.diagnosis import Attempt
from autopilot.loop.oom.errors import NO_POLICY, OomInfo, free_memory
from autopilot.loop.oom.microbatch import LossFn, MicroBatchRunner, SplitPlanner
from autopilot.loop.oom.reports import OomReport
from autopilot.loop.run_kinds import OPACUS, refuse_step_if_private
from autopilot.loop.update import UpdatePath
from autopilot.signals import InterruptHold

_IN_UPDATE = (
    "The optimizer's own state does not fit, which a smaller batch cannot cure: use an optimizer "
    "with less state, shard it, or train fewer parameters."
)


class ManagedStep:
    """Runs zero_grad, forward, backward and the optimizer for the user."""

    def __init__(self, updates: UpdatePath) -> None:
        self._updates, self._controller = updates, updates.controller
        self._objects = updates.objects
        self._runner = MicroBatchRunner(updates.objects, updates.ranks.size, updates.memory)
        self._planner = SplitPlanner(updates.controller, updates.memory)

    def run(self, loss_fn: LossFn, batch: object, weight: Weight) -> Tensor:
        """Returns the batch's loss, or NaN where the batch was dropped for lack of memory."""
        if self._objects.deepspeed is not None:
            raise AutopilotError("under DeepSpeed, call engine.backward(loss) and engine.step()")
        if OPACUS in sys.modules:
            refuse_step_if_private(self._objects)
        controller, updates = self._controller, self._updates
        if not updates.in_batches:
            if updates.checkpointer.may_be_due(controller.steps):
                updates.between_updates()
            updates.meter.count_rows(count_rows(batch))
        updates.idle.end_count()
        if controller.paired.offered:
            controller.paired.forget_batches()  # of a step that ran out of memory
        self._updates.offer_batch(partial(self._loss_alone, loss_fn, weight), batch)
        while True:
            self._objects.backend.drop_gradients()
            pieces = self._pieces(loss_fn, batch, weight)
            whole = pieces[0].part is batch
            rerun = loss_fn if whole and not updates.memory.is_short else None  # it would not fit
            states = (
                torch.default_generator.get_state(),
                rng.accelerator_states(self._updates.snapshots.devices),
            )
            attempt = Attempt(rerun, batch, *states)
            result = self._runner.run(loss_fn, pieces, whole)
            if isinstance(result, OomInfo):
                updates.discard_batch()
                rng.rewind(*states)
                if (found := self._next_remedy(result, loss_fn, batch, weight)) is None:
                    continue
                result = found
            with InterruptHold():
                if isinstance(result, OomInfo):
                    answer = self._report_oom(result)
                    if isinstance(answer, Update):  # a validation with this step stopped the run
                        return self._no_loss()
                elif isinstance(answer := self._check(result, attempt), Update):
                    self._update(answer)
                    return result
            if answer.halved:
                rng.rewind(*states)  # on a rank that had memory to spare
                continue
            if answer.update is Update.SKIP and not (controller.stop_reason or controller.dry_run):
                return self._no_loss()
            kind = result.kind if isinstance(result, OomInfo) else torch.OutOfMemoryError
            self._raise_oom(kind, answer.facts)

    def _pieces(self, loss_fn: LossFn, batch: object, weight: Weight) -> list[Piece]:
        most = None if self._runner.pass_has_collectives else self._planner.limit.of(batch)
        return self._planner.pieces(batch, partial(_shared_loss, loss_fn), weight, most)

    def _next_remedy(
        self, oom: OomInfo, loss_fn: LossFn, batch: object, weight: Weight
    ) -> OomInfo | None:
        """What the engine and the other ranks are to be told. None to try again without that."""
        if oom.obstacle:
            return oom
        if self._planner.limit.falls_back():
            return None
        oom = self._planner.next_remedy(oom, batch, partial(_shared_loss, loss_fn), weight)
        # The model's call reports the remedy that it finds.
        return None if oom.thriftier and self._updates.ranks.size == 1 else oom

    def _loss_alone(self, loss_fn: LossFn, weight: Weight, batch: object) -> Tensor:
        pieces = self._pieces(loss_fn, batch, weight)
        return torch.stack([loss_fn(piece).sum() * share for piece, _, share in pieces]).sum()

    def _check(self, loss: Tensor, attempt: Attempt) -> Update | OomReport:
        self._updates.meter.training.add({"loss": loss})
        scale = self._objects.backend.loss_scale()
        return self._updates.check_update(scale, scale is not None, attempt)

    def _report_oom(self, oom: OomInfo) -> Update | OomReport:
        """Takes the place of `check_update`, in which the other ranks wait unless stranded."""
        updates = self._updates
        if oom.stranded or updates.ranks.size == 1:
            return updates.memory.report(oom.facts())
        mine = StepMetrics({}, {"oom": oom.facts()}, updates.meter.validation.take())
        agreed = updates.agree(mine, None)
        return Update.SKIP if isinstance(agreed, StepMetrics) else agreed

    def _update(self, update: Update) -> None:
        try:
            self._updates.hooks.update(update is Update.APPLY)
            return
        except Exception as error:
            self._controller.torn_step = self._controller.steps
            if not is_out_of_memory(error):
                self._updates.hooks.abandon()
                raise
            oom = OomInfo(OomInfo.kind_of(error), str(error), None, "update", _IN_UPDATE, True)
        self._objects.backend.drop_gradients()
        self._updates.hooks.abandon()
        free_memory()
        self._updates.memory.report(oom.facts())
        # Some parameters were updated and some were not.
        if held := self._updates.snapshots.store.steps:
            with self._updates.recorder.guarded("restoring the last snapshot"):
                self._updates.snapshots.restore(held[-1])
                self._updates.recorder.warn(
                    f"the update was cut short, so step {held[-1]} is restored"
                )
        raise oom.kind(f"{oom.text}\nautopilot: {_IN_UPDATE}")

    def _no_loss(self) -> Tensor:
        return torch.full((), torch.nan, device=self._objects.device)

    def _raise_oom(self, kind: type[Exception], facts: dict[str, Any]) -> NoReturn:
        onward = self._updates.checkpointer.write_before_failing(together="stranded" not in facts)
        where = f" on rank {facts['rank']}" if "rank" in facts else ""
        why = facts.get("obstacle", NO_POLICY)
        raise kind(f"{facts.get('error')}\nautopilot: out of memory{where}. {why}{onward}")


def _shared_loss(loss_fn: LossFn, part: object, share: float) -> Tensor:
    return loss_fn(part) * share
