"""Measures an update (loss, gradient norm, rate, time, memory) with one read from the device."""

import math
import time
from collections.abc import Callable

from torch import Tensor

from autopilot.training.distributed.layout import RankLayout
from autopilot.training.gradients import Gradients
from autopilot.training.hyperparams import HyperparamOverride
from autopilot.training.memory import MemoryGauge
from autopilot.training.metric_buffer import MetricBuffer
from autopilot.training.objects import TrainingObjects
from autopilot.training.step_metrics import StepMetrics
from autopilot.training.train_state import TrainState, Tree

_MEMORY_EVERY = 20  # steps
_EARLY_STEPS = 1000
_MEMORY_SECONDS = 0.25  # at least, between samples after the early steps
_SAME_NORMS = 8
_VARIANCE_LEAP = 100.0


class StepMeter:
    """Collects what the loop reports between two updates, and adds its own measurements."""

    def __init__(
        self,
        objects: TrainingObjects,
        layout: RankLayout,
        train_state: TrainState,
        hyperparams: HyperparamOverride,
        warn: Callable[[str], None],
    ) -> None:
        self.training = MetricBuffer()  # metrics that go with the next update
        self.validation = MetricBuffer()  # on several ranks, these wait for the next update too
        self.gradients = Gradients(objects, layout)
        self.grad_scale = 1.0  # the gradients in hand are the true ones times this
        self._rows = 0
        self._train_state = train_state
        self._hyperparams = hyperparams
        self._warn = warn
        self._memory = MemoryGauge(objects.devices)
        self._clock = time.perf_counter()
        self._memory_due = 0.0
        self._last_norm = 0.0
        self._same_norms = 0

    def count_rows(self, rows: int | None) -> None:
        """Adds samples to the next update, for its throughput."""
        self._rows += rows or 0

    def restart_clock(self) -> None:
        """Leaves the time so far out of the next update's `step_time`."""
        self._clock = time.perf_counter()

    def read(
        self, step: int, scale: Tensor | None, scaled: bool, candidate: Tree | None
    ) -> StepMetrics:
        """Measures the update whose gradients are in place.

        Args:
            scale: the GradScaler's loss scale, if there is one.
            scaled: whether the gradients are still multiplied by it.
            candidate: a state that is to become a snapshot, and so is checked for being finite.
        """
        train_state, rate = self._train_state, self._hyperparams.scheduled_rate()
        wanted: dict[str, Tensor] = {}
        if isinstance(rate, Tensor):
            wanted["lr"] = rate
        if scale is not None:
            wanted["loss_scale"] = scale.reshape(())
        if candidate is not None:
            wanted["state_norm"] = train_state.probe(candidate)
        if (growth := train_state.buffers.variance_growth()) is not None:
            wanted["variance_growth"] = growth
        numbers, values = self.training.take_with([*wanted.values(), *self.gradients.measure()])
        own = dict(zip(wanted, values, strict=False))
        norms = values[len(wanted) :]
        # These replace whatever the user has reported under the same names.
        # `hypot` alone would let an infinity hide a NaN.
        numbers["grad_norm"] = math.nan if math.isnan(sum(norms)) else math.hypot(*norms)
        numbers["lr"] = own["lr"] if isinstance(rate, Tensor) else rate
        if scale is not None:
            numbers["loss_scale"] = own["loss_scale"]
        reading = StepMetrics(numbers)
        if growth is not None and _VARIANCE_LEAP < own["variance_growth"] < math.inf:
            reading.facts["variance_leap"] = own["variance_growth"]
        if not math.isfinite(numbers["grad_norm"] + numbers.get("loss", 0.0)):
            self._find_damage(reading, under_scaler=scale is not None)
        in_doubt = candidate is not None and not math.isfinite(own["state_norm"])
        if in_doubt and not reading.facts and (damage := train_state.damage(healthy=True)):
            reading.facts["damaged"] = damage
        factor = self.grad_scale = numbers["loss_scale"] if scaled else 1.0
        if factor != 1:
            numbers["grad_norm"] = numbers["grad_norm"] / factor if factor else math.nan
        if self.gradients.grew:
            reading.unfrozen = 1.0
        if self._rows:
            reading.rows, self._rows = self._rows, 0
        now = time.perf_counter()
        numbers["step_time"], self._clock = now - self._clock, now
        if step % _MEMORY_EVERY == 1 and (step < _EARLY_STEPS or now > self._memory_due):
            self._memory.sample(reading)
            self._memory_due = now + _MEMORY_SECONDS
        if self.validation:
            reading.validation = self.validation.take()
        if self._same_norms < _SAME_NORMS:
            self._notice_clipping(numbers["grad_norm"])
        return reading

    def _find_damage(self, reading: StepMetrics, under_scaler: bool) -> None:
        """After a loss or norm that is not finite, finds out whether the state is too."""
        numbers = reading.numbers
        if numbers["grad_norm"] == math.inf:
            numbers["grad_norm"] = self.gradients.exact_norm(math.inf)
        if math.isfinite(numbers["grad_norm"] + numbers.get("loss", 0.0)):
            return
        reading.facts["damaged"] = self._train_state.damage() or False
        # With no loss to go by, this is all that tells a bad batch from a routine overflow.
        if under_scaler and (buffer := self._train_state.damaged_buffer()):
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
