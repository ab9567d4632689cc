"""Measures a step, with one read from the device."""

import math
import time
from collections.abc import Callable

from torch import Tensor

from autopilot.training.distributed.ranks import StepMetrics
from autopilot.training.gradients import Gradients
from autopilot.training.hyperparams import HyperparamOverride
from autopilot.training.memory import MemoryGauge
from autopilot.training.metric_buffer import MetricBuffer
from autopilot.training.objects import TrainingObjects
from autopilot.training.train_state import TrainState, Tree

_MEMORY_EVERY = 20  # steps
_EARLY_STEPS = 1000
_MEMORY_SECONDS = 0.25  # at least, between samples after the early steps
_SAME_NORMS = 8
_VARIANCE_LEAP = 100.0


class StepMeter:
    def __init__(
        self,
        objects: TrainingObjects,
        learned: TrainState,
        hyperparams: HyperparamOverride,
        warn: Callable[[str], None],
    ) -> None:
        self.metric_buffer = MetricBuffer()
        self.validation = MetricBuffer()  # waits here for the other ranks
        self.gradients = Gradients(objects)
        self.rows = 0
        self.scale = 1.0  # still on the gradients
        self._learned = learned
        self._hyperparams = hyperparams
        self._warn = warn
        self._memory = MemoryGauge(objects.device)
        self._clock = time.perf_counter()
        self._memory_due = 0.0
        self._last_norm = 0.0
        self._same_norms = 0

    def restart_clock(self) -> None:
        self._clock = time.perf_counter()

    def read(
        self, step: int, scale: Tensor | None, scaled: bool, offer: Tree | None
    ) -> StepMetrics:
        """`offer` is a state that is to become a snapshot, if it is finite."""
        metric_buffer, rate = self.metric_buffer, self._hyperparams.scheduled_rate()
        if isinstance(rate, Tensor):
            metric_buffer.put("_lr", rate)
        if scale is not None:
            metric_buffer.put("_scale", scale.reshape(()))
        if offer is not None:
            metric_buffer.put("_probe", self._learned.probe(offer))
        if (growth := self._learned.buffers.variance_growth()) is not None:
            metric_buffer.put("_variance", growth)
        numbers = metric_buffer.take(self.gradients.measure())
        # What is measured here replaces anything that the user reported under the same name.
        numbers["lr"] = numbers.pop("_lr") if isinstance(rate, Tensor) else rate
        if scale is not None:
            numbers["loss_scale"] = numbers.pop("_scale")
        reading = StepMetrics(numbers)
        self.scale = numbers["loss_scale"] if scaled else 1.0
        if growth is not None and _VARIANCE_LEAP < (leap := numbers.pop("_variance")) < math.inf:
            reading.facts["variance_leap"] = leap
        sound = math.isfinite(numbers.pop("_probe", 0.0))
        if not math.isfinite(numbers["grad_norm"] + numbers.get("loss", 0.0)):
            self._look_closer(reading, overflowed=scale is not None)
        if not (sound or reading.facts) and (damage := self._learned.damage(healthy=True)):
            reading.facts["damaged"] = damage
        if self.scale != 1:
            numbers["grad_norm"] = numbers["grad_norm"] / self.scale if self.scale else math.nan
        if self.gradients.grew:
            numbers["_unfrozen"] = 1.0
        if self.rows:
            numbers["_rows"], self.rows = self.rows, 0
        now = time.perf_counter()
        numbers["step_time"], self._clock = now - self._clock, now
        if step % _MEMORY_EVERY == 1 and (step < _EARLY_STEPS or now > self._memory_due):
            numbers.update(self._memory.sample())
            self._memory_due = now + _MEMORY_SECONDS
        if self.validation:
            reading.validation = self.validation.take()
        if self._same_norms < _SAME_NORMS:
            self._notice_clipping(numbers["grad_norm"])
        return reading

    def _look_closer(self, reading: StepMetrics, overflowed: bool) -> None:
        numbers = reading.numbers
        if numbers["grad_norm"] == math.inf:
            numbers["grad_norm"] = self.gradients.exact_norm(math.inf)
        if math.isfinite(numbers["grad_norm"] + numbers.get("loss", 0.0)):
            return
        reading.facts["damaged"] = self._learned.damage() or False
        # With no loss to go by, this is all that tells a bad batch from a routine overflow.
        if overflowed and (buffer := self._learned.damaged_buffer()):
            reading.facts["buffer"] = buffer

    def _notice_clipping(self, norm: float) -> None:
        last, self._last_norm = self._last_norm, norm
        if not (0 < norm < math.inf and abs(norm - last) < 1e-4 * norm):
            return
        if abs(float(f"{norm:.2g}") - norm) < 1e-4 * norm:
            self._same_norms += 1
        if self._same_norms == _SAME_NORMS:
            self._warn(
                f"the gradient norm keeps being {norm:.2g}, so the loop seems to clip before "
                "optimizer.step(). That hides explosions and leaves scale_clip_norm nothing to do: "
                f"remove the clip from the loop and set `clip_norm: {norm:.2g}`"
            )
