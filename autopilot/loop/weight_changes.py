"""Finds out when the user has changed the weights on purpose, and samples updates when needed."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autopilot._torch import private
from autopilot.records import Facts
from autopilot.state.compare import is_plain
from autopilot.state.objects import TrainingObjects
from autopilot.state.script_writes import ScriptWrites
from autopilot.state.weight_path import WeightPath

_FIRST_GAINS = 3
_GAIN_EVERY = 20  # steps; the wait doubles after each report
_TENSORS = 12
_ELEMENTS = 128  # of each
_MOMENTUM_SUM = 10  # gradients that a momentum buffer holds, at the usual 0.9
_MARGIN = 2.5  # Nesterov's form doubles a first update, and a momentum of 0.95 the later ones


class WeightChanges:
    """Watches the weights: what the script writes or announces, and how long an update is.

    An error in the sampling turns it off, with a warning.
    """

    def __init__(self, objects: TrainingObjects, warn: Callable[[str], None]) -> None:
        self.writes = ScriptWrites(objects, warn)
        self.path = WeightPath(objects)
        self._sampler, self._warn = _UpdateSampler(objects), warn
        self.has_facts = False  # for `add_facts`
        self.is_sampling = False  # the update in hand, so it needs `after_update`
        self._can_sample = True
        self._expected: str | None = None
        self.first_gains = _FIRST_GAINS  # clipped updates that are yet to be measured in any case
        self._report_gain = False
        self._gain_due, self._gain_wait = 0, _GAIN_EVERY

    def forget(self) -> None:
        """autopilot has loaded other weights, which is neither a write nor an update."""
        self.writes.forget()
        self.path.interrupt()
        self._sampler.clear()

    def expect(self, reason: str) -> None:
        """The engine hears of it with the next update or validation, when the change is made."""
        self._expected, self.has_facts = reason, True

    def take_expected(self) -> Facts | None:
        """The change that `expect_change` has announced, if there is one."""
        reason, self._expected = self._expected, None
        return None if reason is None else {"reason": reason}

    def add_facts(self, facts: dict[str, Any]) -> None:
        """Adds an announced change, and a measured update, to the facts of the update in hand."""
        self.has_facts = False
        if expected := self.take_expected():
            facts["expected"] = expected
        if self._report_gain:
            gain, self._report_gain = self._sampler.update_gain(), False
            if math.isfinite(gain):
                facts["update_gain"] = gain

    def note_clip(self, step: int, rate: float, loss_scale: float, suspected: bool) -> None:
        """Has the first clipped updates measured, and now and then one if the clip is `suspected`.

        Only the latter are reported, which costs one more read from the device.
        """
        if not self._can_sample:
            return
        self._report_gain = suspected and step >= self._gain_due
        if self._report_gain:
            self.has_facts = True
            self._gain_due, self._gain_wait = step + self._gain_wait, 2 * self._gain_wait
        elif not self.first_gains:
            return
        self.first_gains = max(self.first_gains - 1, 0)
        self.is_sampling = True
        try:
            self._sampler.before_update(step, rate, loss_scale)
        except Exception as error:
            self._stop_sampling(error)

    def after_update(self) -> None:
        self.is_sampling = False
        try:
            self._sampler.after_update()
        except Exception as error:
            self._stop_sampling(error)

    def _stop_sampling(self, error: Exception) -> None:
        self._can_sample = self._report_gain = False
        self._sampler.clear()
        self._warn(
            f"the updates cannot be sampled ({type(error).__name__}: {error}), so a clip that "
            "is too tight may go unnamed"
        )


class _UpdateSampler:
    """Compares the length of an update with the most that SGD could have made it.

    Nothing is read from the device until `update_gain` is asked for.
    """

    def __init__(self, objects: TrainingObjects) -> None:
        self._objects = objects
        self._parameters: list[Tensor] = []
        self._before: Tensor | None = None  # the sampled weights, while an update is awaited
        self._gradient_sum: Tensor | None = None  # of their lengths, while none has been missed
        self._summed_until = 0  # the step
        self._sgd_step = torch.zeros(())  # the longest that SGD could make the coming update
        self._gain: Tensor | None = None

    def clear(self) -> None:
        self._before = self._gradient_sum = None

    def before_update(self, step: int, rate: float, loss_scale: float) -> None:
        """Samples the weights, and the gradients as the optimizer is about to get them."""
        gradient = self._objects.backend.gradient
        if step != self._summed_until + 1 or self._gradient_sum is None:
            self._gradient_sum = None
            self._parameters = self._choose_parameters()
        gradients = list(map(gradient, self._parameters))
        usable = [g for g in gradients if g is not None and is_plain(private.local(g))]
        if not usable or len(usable) != len(gradients):
            return
        length = _sample(usable).norm() / loss_scale
        if step == 1 or not self._objects.backend.optimizer_state:  # there is no momentum yet
            self._gradient_sum = length
        elif self._gradient_sum is not None:
            self._gradient_sum = self._gradient_sum + length
        summed = _MOMENTUM_SUM * length if self._gradient_sum is None else self._gradient_sum
        self._sgd_step, self._summed_until = _MARGIN * rate * summed, step
        self._before = _sample(self._parameters)

    def after_update(self) -> None:
        before, self._before = self._before, None
        if before is None:
            return
        update = _sample(self._parameters) - before
        update -= before * (update @ before / (before @ before)).nan_to_num()  # weight decay
        rounding = torch.finfo(before.dtype).eps * before.norm()
        gain = (update.norm() / (self._sgd_step + rounding)).nan_to_num(nan=0.0, posinf=0.0)
        self._gain = gain if self._gain is None else torch.maximum(gain, self._gain)

    def update_gain(self) -> float:
        """The highest ratio of a measured update's length to the most that SGD could make it.

        Over 1, the optimizer sets the length by itself, as Adam does. That shows most plainly in
        the first updates, when no momentum has built up that could explain it.
        """
        return math.nan if self._gain is None else float(self._gain)

    def _choose_parameters(self) -> list[Tensor]:
        """A few that have gradients, evenly spread. The last, often a head, is among them."""
        device, gradient = self._objects.device, self._objects.backend.gradient
        usable = [
            p
            for p in self._objects.optimized()
            if gradient(p) is not None and p.device == device and is_plain(private.local(p))
        ]
        return usable[:-1][:: math.ceil(len(usable) / _TENSORS) or 1] + usable[-1:]


def _sample(tensors: list[Tensor]) -> Tensor:
    """The first elements in memory of each, which needs no copy of a tensor of any layout."""
    parts = (private.local(tensor).detach() for tensor in tensors)
    firsts = [part.as_strided((min(part.numel(), _ELEMENTS),), (1,)) for part in parts]
    # The infinities of a mask never move, but their differences would be NaN.
    return torch.cat(firsts).float().nan_to_num_(math.nan, 0.0, 0.0)
