"""`pilot.step`: a whole update, tried again in smaller parts when memory runs out."""

from typing import NoReturn

import torch
from torch import Tensor

from autopilot.pilot.flight import Flight
from autopilot.training.passes import (
    LossFn,
    Passes,
    Shortage,
    Weight,
    free_memory,
    is_out_of_memory,
)

_IN_UPDATE = (
    "The optimizer's own state does not fit, which a smaller batch cannot cure: use an optimizer "
    "with less state, shard it, or train fewer parameters."
)


class Stepper:
    def __init__(self, flight: Flight) -> None:
        self._flight = flight
        self._driver = flight.driver
        self._passes = Passes(flight.driver.parts, flight.ranks.size, flight.recorder.warn)

    def step(self, loss_fn: LossFn, batch: object, weight: Weight) -> Tensor:
        driver = self._driver
        parts, controls = driver.parts, driver.engine.controls
        while True:
            most = None if driver.config.dry_run else controls.micro_batch
            parts.optimizer.zero_grad(set_to_none=True)
            rerun = None if most else loss_fn  # a batch that had to be split would not fit whole
            driver.causes.attempt = (rerun, batch, torch.default_generator.get_state())
            try:
                result = self._passes.run(loss_fn, batch, most, weight)
                if isinstance(result, Shortage):
                    parts.optimizer.zero_grad(set_to_none=True)
                    driver.live.learned.buffers.restore()
                    driver.report_shortage(result.facts(), alone=result.stranded)
                else:
                    driver.gauge.inbox.add({"loss": result})
                    scale = parts.scaler._scale if parts.scaler else None
                    apply = driver.judge(scale, scale is not None)
            finally:
                driver.causes.attempt = None
            if driver.shortage is None and isinstance(result, Tensor):
                self._update(apply)
                return result
            if driver.engine.standing.stop_reason is None and not driver.config.dry_run:
                if controls.micro_batch != most:
                    continue
                if driver.skipped_shortage:
                    return torch.full((), torch.nan, device=parts.device)
            elif driver.shortage is None:  # stopped by a validation that came with this step
                return torch.full((), torch.nan, device=parts.device)
            self._give_up(result.kind if isinstance(result, Shortage) else torch.OutOfMemoryError)

    def _update(self, apply: bool) -> None:
        driver, hooks = self._driver, self._flight.hooks
        try:
            hooks.update(apply)
            return
        except Exception as error:
            if not is_out_of_memory(error):
                driver.left_update()
                raise
            shortage = Shortage(
                Shortage.kind_of(error), str(error), None, "update", _IN_UPDATE, True
            )
        driver.parts.optimizer.zero_grad(set_to_none=True)
        hooks.abandon()
        free_memory()
        driver.report_shortage(shortage.facts(), alone=True)
        if held := driver.live.store.steps:  # some parameters were updated and some were not
            with driver.recorder.guarded("restoring the last snapshot"):
                driver.live.restore(held[-1], rewind_schedule=False)
                driver.recorder.warn(f"the update was cut short, so step {held[-1]} is restored")
        raise shortage.kind(f"{shortage.text}\nautopilot: {_IN_UPDATE}")

    def _give_up(self, kind: type[Exception]) -> NoReturn:
        driver = self._driver
        facts = driver.shortage or {}
        onward = self._flight.continuity.write_before_failing(driver, "stranded" not in facts)
        where = f" on rank {facts['rank']}" if "rank" in facts else ""
        why = facts.get("obstacle", "No policy halves the batch.")
        raise kind(f"{facts.get('error')}\nautopilot: out of memory{where}. {why}{onward}")
