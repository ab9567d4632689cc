"""Runs the diagnostics that look inside the model, rarely enough that they cost little."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from autopilot._torch import rng
from autopilot.config.model import Config
from autopilot.diagnostics.causes.diagnoser import Diagnoser
from autopilot.diagnostics.layers import DeadUnitSampler
from autopilot.distributed.ranks import Ranks
from autopilot.loop import run_kinds
from autopilot.loop.meter import StepMeter
from autopilot.loop.recorder import Recorder
from autopilot.records import Decision
from autopilot.state.objects import TrainingObjects

_EXPLAINED = {
    "nan",
    "gradient_explosion",
    "gradient_vanishing",
    "loss_spike",
    "divergence",
    "dead_neurons",
    "stall",
}
# No update is in hand to look at.
_WITHOUT_GRADIENTS = ("hang", "no_updates", "oom", "data_error", "job_died")
_FREE_LOOKS = 3  # for each detector; after these, one in `_LOOK_EVERY` steps
_LOOK_EVERY = 100
_SAMPLED_STEPS = 8


class Attempt(NamedTuple):
    """How the gradients in hand were computed, where that is known, so that it can be rerun."""

    loss_fn: Callable[[Any], Tensor] | None  # None where the batch does not fit whole
    batch: Any
    rng_state: Tensor  # of torch's CPU generator, before the forward pass
    device_rng_states: dict[Any, Tensor]  # the same for each accelerator, by device


class DiagnosisRunner:
    """Explains decisions layer by layer, and samples the share of dead units now and then."""

    def __init__(
        self, objects: TrainingObjects, ranks: Ranks, config: Config, recorder: Recorder
    ) -> None:
        self._objects, self._ranks = objects, ranks
        self._recorder = recorder
        self._diagnoser = Diagnoser(objects, recorder.run_dir)
        self._sampler = DeadUnitSampler(objects.outer)
        sampled = config.guards("dead_neurons")
        self._sample_every = config.settings_for("dead_neurons").every_steps if sampled else 0
        self.sample_due = 0 if sampled else math.inf  # a step
        self._looks: dict[str, tuple[int, int]] = {}
        self.tracing = False  # whether a diagnosis has left hooks on, which `end_step` removes

    def restart(self) -> None:
        """The step count has been set anew."""
        self.sample_due = 0 if self._sample_every else math.inf

    def explain(self, decision: Decision, meter: StepMeter, attempt: Attempt | None) -> None:
        """Adds a diagnosis to the evidence. Every rank calls it; the one at fault does the work."""
        if decision.detector in _WITHOUT_GRADIENTS:
            return
        if "diagnose" not in decision.actions and not self._worth_a_look(decision):
            return
        if run_kinds.is_private(self._objects):  # its batches are neither run again nor saved
            attempt = None
        diagnosis: dict[str, Any] = {}
        if self._ranks.rank == decision.evidence.get("rank", 0):
            loss_fn, batch, generator, on_devices = attempt or (None, None, None, {})
            with self._recorder.guarded("the diagnosis"), rng.rewound(on_devices):
                diagnosis = self._diagnoser.explain(
                    decision.detector,
                    decision.step,
                    loss_fn=loss_fn,
                    batch=batch,
                    grad_scale=meter.grad_scale,
                    norms_before_clip=meter.norms_before_clip(),
                    rng_state=generator,
                    loss=decision.evidence.get("loss"),
                )
            self.tracing = self._diagnoser.armed
        diagnosis = next(filter(None, self._ranks.gather(diagnosis)), {})
        unasked = decision.detector == "stall" and "diagnose" not in decision.actions
        if diagnosis and ("source" in diagnosis or not unasked):  # most stalls have no such cause
            decision.evidence["diagnosis"] = diagnosis

    def sample(self, step: int) -> tuple[float, str] | None:
        """Called from `sample_due` on. It may return a share of dead units, and their layer."""
        found = None
        left = -step % self._sample_every
        self.sample_due = step + left - _SAMPLED_STEPS
        if left <= _SAMPLED_STEPS:
            with self._recorder.guarded("the search for dead units"):
                if not left:
                    found = self._sampler.collect()
                if (left or self._sample_every) == min(_SAMPLED_STEPS, self._sample_every):
                    self._sampler.arm()
        return found

    def end_step(self, step: int) -> None:
        if self._diagnoser.armed:
            self._diagnoser.expire(step)
        self.tracing = self._diagnoser.armed

    def close(self) -> None:
        self._diagnoser.close()
        self._sampler.close()

    def _worth_a_look(self, decision: Decision) -> bool:
        if decision.detector not in _EXPLAINED:
            return False
        looks, last = self._looks.get(decision.detector, (0, 0))
        serious = decision.restored_step is not None and decision.step - last > 1
        if looks >= _FREE_LOOKS and decision.step - last < _LOOK_EVERY and not serious:
            return False
        self._looks[decision.detector] = (looks + 1, decision.step)
        return True
