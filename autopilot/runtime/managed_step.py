"""`pilot.step`: a whole update, tried again in smaller parts when memory runs out."""

from typing import NoReturn

import torch
from torch import Tensor

from autopilot.runtime.session import Session
from autopilot.training.microbatch.runner import (
    LossFn,
    MicroBatchRunner,
    OomInfo,
    Weight,
    free_memory,
    is_out_of_memory,
)

_IN_UPDATE = (
    "The optimizer's own state does not fit, which a smaller batch cannot cure: use an optimizer "
    "with less state, shard it, or train fewer parameters."
)


class ManagedStep:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._controller = session.controller
        self._passes = MicroBatchRunner(
            session.controller.objects, session.ranks.size, session.recorder.warn
        )

    def step(self, loss_fn: LossFn, batch: object, weight: Weight) -> Tensor:
        controller = self._controller
        objects, overrides = controller.objects, controller.engine.overrides
        while True:
            most = None if controller.config.dry_run else overrides.micro_batch
            objects.optimizer.zero_grad(set_to_none=True)
            rerun = None if most else loss_fn  # a batch that had to be split would not fit whole
            controller.diagnoses.attempt = (rerun, batch, torch.default_generator.get_state())
            try:
                result = self._passes.run(loss_fn, batch, most, weight)
                if isinstance(result, OomInfo):
                    objects.optimizer.zero_grad(set_to_none=True)
                    controller.live.learned.buffers.restore()
                    controller.report_oom(result.facts(), alone=result.stranded)
                else:
                    controller.meter.metric_buffer.add({"loss": result})
                    scale = objects.scaler._scale if objects.scaler else None
                    apply = controller.judge(scale, scale is not None)
            finally:
                controller.diagnoses.attempt = None
            if controller.oom is None and isinstance(result, Tensor):
                self._update(apply)
                return result
            if controller.engine.standing.stop_reason is None and not controller.config.dry_run:
                if overrides.micro_batch != most:
                    continue
                if controller.skipped_oom:
                    return torch.full((), torch.nan, device=objects.device)
            elif controller.oom is None:  # stopped by a validation that came with this step
                return torch.full((), torch.nan, device=objects.device)
            self._give_up(result.kind if isinstance(result, OomInfo) else torch.OutOfMemoryError)

    def _update(self, apply: bool) -> None:
        controller, hooks = self._controller, self._session.hooks
        try:
            hooks.update(apply)
            return
        except Exception as error:
            if not is_out_of_memory(error):
                controller.left_update()
                raise
            oom = OomInfo(OomInfo.kind_of(error), str(error), None, "update", _IN_UPDATE, True)
        controller.objects.optimizer.zero_grad(set_to_none=True)
        hooks.abandon()
        free_memory()
        controller.report_oom(oom.facts(), alone=True)
        if held := controller.live.store.steps:  # some parameters were updated and some were not
            with controller.recorder.guarded("restoring the last snapshot"):
                controller.live.restore(held[-1], rewind_schedule=False)
                controller.recorder.warn(
                    f"the update was cut short, so step {held[-1]} is restored"
                )
        raise oom.kind(f"{oom.text}\nautopilot: {_IN_UPDATE}")

    def _give_up(self, kind: type[Exception]) -> NoReturn:
        controller = self._controller
        facts = controller.oom or {}
        onward = self._session.checkpointer.write_before_failing(
            controller, "stranded" not in facts
        )
        where = f" on rank {facts['rank']}" if "rank" in facts else ""
        why = facts.get("obstacle", "No policy halves the batch.")
        raise kind(f"{facts.get('error')}\nautopilot: out of memory{where}. {why}{onward}")
