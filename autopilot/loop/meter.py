"""Measures an update (loss, gradient norm, rate, time, memory) with one read from the device."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from numbers import Real
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from autopilot._torch import private
from autopilot._torch.wrappers import OptimizerGroup
from autopilot.backends.base import Gradients
from autopilot.distributed.layout import RankLayout
from autopilot.distributed.ranks import Ranks
from autopilot.distributed.step_metrics import StepMetrics
from autopilot.errors import AutopilotError
from autopilot.loop.backward import LossCapture
from autopilot.loop.hyperparams import HyperparamOverride
from autopilot.loop.loop_clip import ClipRecord, LoopClip
from autopilot.loop.memory import MemoryGauge
from autopilot.redact import redact
from autopilot.state.objects import TrainingObjects
from autopilot.state.train_state import TrainState, Tree, variance_growth

_MEMORY_EVERY = 20  # steps
_EARLY_STEPS = 1000
_MEMORY_SECONDS = 0.25  # at least, between samples after the early steps
_SAME_NORMS = 8
_SAME_SHARE = 1e-4  # norms that differ by less are the same
_VARIANCE_LEAP = 100.0
_MOST_WAITING = 10_000  # reported values, while the optimizer is not stepping
_OWN = ""  # a buffer's own tensors, among the lists that are read
_is_cpu = attrgetter("is_cpu")


class MetricBuffer:
    """A buffer of scalar metrics. Those on a device stay unread. Repeated names are averaged."""

    def __init__(self) -> None:
        self.size = 0  # values that are waiting
        self._names: list[str] = []
        self._tensors: list[Tensor] = []
        self._numbers: list[tuple[str, float]] = []

    def holds(self, name: str) -> bool:
        return name in self._names or name in dict(self._numbers)

    def add(self, metrics: Mapping[str, Any]) -> None:
        for name, value in metrics.items():
            # A name is stored and shown everywhere, so it loses any credentials here.
            self.put(redact(name) if "@" in name or "=" in name else name, _scalar(name, value))
        if self.size > _MOST_WAITING:  # the optimizer is not stepping
            for name, mean in self.take().items():
                self.put(name, mean)

    def put(self, name: str, value: Tensor | float) -> None:
        """For a number, or a detached tensor of no dimensions that will not change."""
        self.size += 1
        if isinstance(value, float):
            self._numbers.append((name, value))
        else:
            self._names.append(name)
            self._tensors.append(value)

    def take(self) -> dict[str, float]:
        """Empties the buffer, and returns the mean of each metric."""
        return self.take_with({})[0]

    def take_with(
        self, others: dict[str, list[Tensor]]
    ) -> tuple[dict[str, float], dict[str, list[float]]]:
        """As `take`, and reads the lists of scalar tensors in `others` in the same transfer."""
        if not self.size:
            return {}, _read(others)
        names, pairs = self._names, self._numbers
        self.size, self._numbers = 0, []
        if names:
            others = {_OWN: self._tensors, **others}
            self._names, self._tensors = [], []
        read = _read(others)
        if names:
            pairs += zip(names, read.pop(_OWN), strict=True)
        means = dict(pairs)
        if len(means) < len(pairs):
            grouped: dict[str, list[float]] = {name: [] for name in means}
            for name, value in pairs:
                grouped[name].append(value)
            means = {name: sum(values) / len(values) for name, values in grouped.items()}
        return means, read


def _read(lists: dict[str, list[Tensor]]) -> dict[str, list[float]]:
    read, on_device = {}, []
    for name, tensors in lists.items():
        if all(map(_is_cpu, tensors)):  # these need no transfer
            read[name] = list(map(Tensor.item, tensors))
        else:
            on_device.append(name)
    if on_device:
        values = iter(_transfer([tensor for name in on_device for tensor in lists[name]]))
        read |= {name: list(islice(values, len(lists[name]))) for name in on_device}
    return read


def _transfer(tensors: list[Tensor]) -> list[float]:
    try:
        return torch.stack(tensors).tolist()
    except RuntimeError:  # they are on several devices
        away = [t for t in tensors if not t.is_cpu]  # the host's stay, since MPS has no float64
        values = iter(torch.stack([t.to(away[0].device) for t in away]).tolist())
        return [t.item() if t.is_cpu else next(values) for t in tensors]


def _scalar(name: str, value: Any) -> Tensor | float:
    if isinstance(value, Tensor):
        # Read or copied now, since the loop may go on to change it, as in `loss /= steps`.
        if type(value) is Tensor and value.dtype is torch.float32 and not value.ndim:
            return value.item() if value.is_cpu else value.data.clone()
        if value.numel() != 1 or value.is_complex():
            raise AutopilotError(
                f"{name} has shape {tuple(value.shape)}; a metric is one real number, so take "
                "its mean"
            )
        dtype = torch.float64 if value.dtype is torch.float64 else torch.float32
        return private.local(value).detach().to(dtype, copy=True).reshape(())
    if isinstance(value, Real) or (getattr(value, "size", None) == 1):
        return float(value.item() if hasattr(value, "item") else value)
    raise AutopilotError(f"{name} is a {type(value).__name__}; a metric is a number or a tensor")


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
        self.gradients = objects.backend.gradients(layout)
        self.loss_capture = LossCapture(objects, warn)
        self.loop_clip = LoopClip(objects, layout, hyperparams, warn)
        # What the gradients of the update in hand have been multiplied by:
        self.loss_scale = 1.0  # the GradScaler's scale, unless the loop has unscaled them
        self.clip_factor = 1.0  # the loop's own clip
        self.may_maximize = True  # False once no parameter group has `maximize` set
        self._clip: ClipRecord | None = None
        self._objects, self._layout = objects, layout
        self._by_member: dict[int, Gradients] = {}
        self._rows = 0
        self._train_state = train_state
        self._warn = warn
        self.follow_devices()
        self._clock = time.perf_counter()
        self._memory_due = 0.0
        self._last_norm = 0.0
        self._same_norms = 0

    @property
    def grad_scale(self) -> float:
        """The gradients in hand are the true ones times this.

        Where the loop has clipped parts of them separately, it is the ratio of the two norms.
        """
        return self.loss_scale * self.clip_factor

    def has_batch_in_hand(self) -> bool:
        """Whether a training batch has gone through the model since the last update."""
        return self.loss_capture.passes > 0 or self.training.holds("loss")

    def norms_before_clip(self) -> dict[int, float]:
        """Each true gradient's norm by the gradient's id, where the loop's clip has hidden it."""
        clip = self._clip
        if clip is None or len(clip.norms) != len(clip.gradient_ids):
            return {}
        norms = torch.stack(clip.norms).tolist()
        return {key: n / self.loss_scale for key, n in zip(clip.gradient_ids, norms, strict=True)}

    def clip(self, limit: float, true_norm: float, whole: bool) -> None:
        """Clips each optimizer's gradients to `limit`, on top of any clip of the loop's own."""
        norm, optimizer = true_norm * self.clip_factor, self._objects.optimizer
        if not isinstance(optimizer, OptimizerGroup) or not whole:
            self.gradients.clip(limit, norm, self.loss_scale, whole)
            return
        for gradients in map(self.gradients_of, optimizer.members):
            gradients.collect()
            gradients.clip(limit, norm, self.loss_scale, whole)  # by the norm that it measures
            gradients.release()

    def settle_layout(self, mine: StepMetrics, merged: StepMetrics, ranks: Ranks) -> None:
        """Now and then, has the ranks compare their gradients, and measures the norm by that."""
        layout = self._layout
        if not (layout.has_teams and math.isfinite(merged.numbers["grad_norm"])):
            return
        if layout.comparison_is_due(bool(merged.unfrozen)):
            is_stage = self.loss_capture.active and mine.captured_loss is None
            layout.compare_gradients(mine.captured_loss, is_stage)
            self.gradients.collect()
            norms = self.gradients.norms()
            norm = _total(torch.stack(norms).tolist() if norms else ())
            if layout.splits_model:
                own = _divided(norm, self.grad_scale)
                merged.numbers["grad_norm"] = layout.combine_norms(ranks.gather(own))

    def gradients_of(self, member: Optimizer) -> Gradients:
        """The gradients of one optimizer in a group."""
        if id(member) not in self._by_member:
            self._by_member[id(member)] = self._objects.backend.gradients(self._layout, member)
        return self._by_member[id(member)]

    def forget_backward(self) -> None:
        """Leaves the backward passes and clips so far out of the next update."""
        self.loss_capture.reset()
        self.loop_clip.take([])

    def end_update(self) -> None:
        """Lets go of the gradients, and forgets backward passes that diagnosis has run."""
        self.gradients.release()
        if self.loss_capture.passes:
            self.loss_capture.reset()
        self._clip = None

    def start(self, on_backward: Callable[[], None]) -> None:
        """Begins to watch the loop's own backward passes and clips."""
        self.loss_capture.start(on_backward)
        self.loop_clip.start()

    def close(self) -> None:
        self.loss_capture.stop()
        self.loop_clip.stop()

    def count_rows(self, rows: int | None) -> None:
        """Adds samples to the next update, for its throughput."""
        self._rows += rows or 0

    def follow_devices(self) -> None:
        """Measures the memory of the devices that the model is on now."""
        self._memory = MemoryGauge(self._objects.devices)

    def restart_clock(self) -> None:
        """Leaves the time so far out of the next update's `step_time`."""
        self._clock = time.perf_counter()

    def read(
        self,
        step: int,
        scale: Tensor | None,
        scaled: bool,
        candidate: Tree | None,
        moves: list[Tensor],
    ) -> StepMetrics:
        """Measures the update whose gradients are in place.

        Args:
            scale: the GradScaler's loss scale, if there is one.
            scaled: whether the gradients are still multiplied by it.
            candidate: a state that is to become a snapshot, and so is checked for being finite.
            moves: from `ScriptWrites.measure`, which is read with the rest.
        """
        rate = self._read_groups()
        loss = self.loss_capture.take() if self.loss_capture.active else None
        gradients = self.gradients.collect()
        clip = self._clip = self.loop_clip.record and self.loop_clip.take(gradients)
        buffers = self._train_state.buffers
        wanted: dict[str, list[Tensor]] = {"moves": moves} if moves else {}
        if clip is None or not clip.explains(gradients):
            wanted["norms"] = self.gradients.partial_norms()
        if clip is not None:
            wanted["unclipped"] = clip.norms
            if clip.total_norm is not None and "norms" not in wanted:
                wanted["clip_total"] = [clip.total_norm]
        if not isinstance(rate, float):
            wanted["lr"] = [rate]
        if loss is not None and not isinstance(loss, float):
            wanted["loss"] = [loss]
        if scale is not None:
            wanted["loss_scale"] = [scale.reshape(())]
        if candidate is not None:
            wanted["state_norm"] = [self._train_state.probe(candidate)]
        if buffers.has_variances:
            wanted["variances"] = buffers.variance_norms()
        numbers, read = self.training.take_with(wanted)

        # These replace whatever the user has reported under the same names.
        numbers["lr"] = rate if isinstance(rate, float) else read["lr"][0]
        self.loss_scale = self.clip_factor = scaler_scale = 1.0
        if scale is not None:
            scaler_scale = numbers["loss_scale"] = read["loss_scale"][0]
        reading = StepMetrics(numbers, {}, {}, weight_moves=read.get("moves", []))
        reading.captured_loss = loss if loss is None or isinstance(loss, float) else read["loss"][0]
        norm = _total(read.get("norms", ()))
        if norm == math.inf:
            norm = self.gradients.exact_norm(norm)
        if scaled:
            self.loss_scale, norm = scaler_scale, _divided(norm, scaler_scale)
        if clip is not None:
            clip_scale = scaler_scale if scaled or clip.loss_scaled else 1.0
            norm = self._undo_clip(clip, read, clip_scale, norm)
            reading.loop_clip_norm = clip.limit
        elif abs(norm - self._last_norm) < _SAME_SHARE * norm:
            self._notice_unseen_clip(norm)
        numbers["grad_norm"] = self._last_norm = norm

        if variances := read.get("variances"):
            growth = variance_growth(variances)
            if _VARIANCE_LEAP < growth < math.inf:
                reading.facts["variance_leap"] = growth
        if not math.isfinite(norm + numbers.get("loss", reading.captured_loss or 0.0)):
            self._find_damage(reading, in_doubt=scale is not None or math.isfinite(norm))
        in_doubt = candidate is not None and not math.isfinite(read["state_norm"][0])
        if in_doubt and not reading.facts and (damage := self._train_state.damage(healthy=True)):
            reading.facts["damaged"] = damage
        if self.gradients.grew:
            reading.unfrozen = 1.0
        if self._rows:
            reading.rows, self._rows = self._rows, 0
        now = time.perf_counter()
        numbers["step_time"], self._clock = now - self._clock, now
        if step % _MEMORY_EVERY == 1 and (step < _EARLY_STEPS or now > self._memory_due):
            self._memory.sample(reading)
            self._memory_due = now + _MEMORY_SECONDS
        if self.validation.size:
            reading.validation = self.validation.take()
        return reading

    def _read_groups(self) -> float | Tensor:
        """The loop's own rate: the largest, or the first group's where rates are tensors."""
        largest, first_tensor, self.may_maximize = math.nan, None, False
        for group in self._objects.optimizer.param_groups:
            if group.get("maximize"):
                self.may_maximize = True
            if isinstance(rate := group.get("lr"), Tensor):
                first_tensor = rate if first_tensor is None else first_tensor
            elif rate is not None and not rate <= largest:
                largest = float(rate)
        return largest if first_tensor is None else first_tensor.detach().reshape(())

    def _undo_clip(
        self, clip: ClipRecord, read: dict[str, list[float]], scale: float, now: float
    ) -> float:
        """Sets `clip_factor`, and returns the norm to judge by.

        With a `clip_total`, only the clip has touched the gradients, and `now` was not measured.
        """
        before = _divided(_total(read["unclipped"]), scale)
        if "clip_total" in read:
            self.clip_factor = clip.factor(read["clip_total"][0]) or 1.0
            return before
        if not 0 < now < before < math.inf:  # the loop has changed them in some other way too
            return now
        self.clip_factor = now / before
        return before

    def _find_damage(self, reading: StepMetrics, in_doubt: bool) -> None:
        """After a loss or norm that is not finite, finds out whether the state is too.

        With `in_doubt`, the gradients alone are no reason to skip, so the buffers may be one.
        """
        reading.facts["damaged"] = self._train_state.damage() or False
        if in_doubt and (buffer := self._train_state.damaged_buffer()):
            reading.facts["buffer"] = buffer

    def _notice_unseen_clip(self, norm: float) -> None:
        """A clip that is written by hand, or compiled, shows only as a norm that never changes."""
        if not abs(float(f"{norm:.2g}") - norm) < _SAME_SHARE * norm:
            return
        self._same_norms += 1
        if self._same_norms == _SAME_NORMS:
            self._warn(
                f"the gradient norm keeps being {norm:.2g}, so the loop seems to clip in a way "
                "that autopilot cannot see, which hides explosions: use clip_grad_norm_ outside "
                f"compiled code, or remove the clip and set `clip_norm: {norm:.2g}`"
            )


def _total(norms: Sequence[float]) -> float:
    # `hypot` alone would let an infinity hide a NaN.
    return math.nan if math.isnan(sum(norms)) else math.hypot(*norms)


def _divided(norm: float, scale: float) -> float:
    return norm / scale if scale else math.nan
