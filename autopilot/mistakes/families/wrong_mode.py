"""Mistakes with `model.train()` and `model.eval()`."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import mode
from typing import Any, Literal

from autopilot._torch.user_code import user_line
from autopilot.engine.registry import register
from autopilot.mistakes.base import (
    MAX_NAMES,
    NEVER,
    SOON,
    LoopCheck,
    Measurement,
    Mistake,
    MistakeDetector,
    Values,
    named,
)
from autopilot.mistakes.lazy import (
    loop_hooks,
    model_calls,
    objects,
    private,
    probes,
    tensors,
    torch,
    wrappers,
)
from autopilot.mistakes.sampling import table_of

_CONFIRMING_UPDATES = 3
_BASELINE_UPDATES = 5
_MAX_FINGERPRINTS = 64  # passes
_MAX_REPEATED = 0.4  # of the rows; two passes over the same ones make it a half
_MIN_BURST = 4  # times the usual passes, where no validation was reported with them
_USE_EVAL = "Call model.eval() before validating, and model.train() afterwards."


@dataclass
class ModeChange(Measurement):
    """Modules that are trained in another mode than the one that they began in."""

    names: list[str]
    count: int
    after_validation: bool

    @property
    def since(self) -> str:
        return " since the last validation" if self.after_validation else ""


class LeftInEval(ModeChange):
    kind = "left_in_eval"

    def judge(self) -> Mistake:
        return Mistake(
            f"the model is being trained in evaluation mode{self.since}, which affects "
            f"{named(self.names, self.count)}",
            "Call model.train() after each validation.",
        )


class FrozenNormInTrain(ModeChange):
    kind = "frozen_norm_in_train"

    def judge(self) -> Mistake:
        return Mistake(
            f"{named(self.names, self.count)} began frozen in evaluation mode, but is back in "
            f"training mode{self.since}",
            "model.train() reaches every layer: call eval() on the frozen ones after it.",
        )


@dataclass
class ValidatedInTrain(Measurement):
    """Passes in training mode that were not trained on, beside an update's `usual` passes."""

    kind = "validated_in_train"
    seen_by: Literal["hooks", "statistics"]
    names: list[str]
    passes: int
    usual: int
    count: int | None = None
    after_validation: bool | None = None

    def judge(self) -> Mistake | None:
        names = named(self.names, self.count)
        passes = f"{self.passes} pass{'es' if self.passes > 1 else ''}"
        if self.seen_by == "hooks":
            if self.usual:  # such as a teacher's, in every update
                return None
            message = f"the validation ran in training mode: {names} was on in {passes}"
            return Mistake(message, _USE_EVAL)
        if not self.after_validation and self.passes < _MIN_BURST * self.usual:
            return None
        return Mistake(
            f"the {'validation' if self.after_validation else 'model'} ran in training mode: "
            f"{passes} with no backward moved the statistics of {names}",
            _USE_EVAL,
        )


def _mode_dependent(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """The modules that compute something else in evaluation mode."""
    dropping = {id(module) for module, name in objects.dropouts(model) if getattr(module, name)}
    return {
        name: module
        for name, module in wrappers.named_modules(model).items()
        if id(module) in dropping or isinstance(module, private.BatchNorm)
    }


def _is_frozen(module: torch.nn.Module) -> bool:
    """Whether the module has parameters, and none of them is trained."""
    return {parameter.requires_grad for parameter in module.parameters()} == {False}


class TrainingModeCheck(LoopCheck):
    """Notices that the modes in which the model is trained have changed since the first update."""

    def setup(self) -> None:
        self._expected: list[tuple[torch.nn.Module, bool]] = []  # one module in each mode

    def triggered(self) -> bool:
        for module, training in self._expected:  # noqa: SIM110 (a generator costs more)
            if module.training != training:
                return True
        return False

    def start(self) -> None:
        self._changed_in_pass = False
        self._confirmed = 0
        self._after_validation = self.loop.validated_at == self.loop.step

    def before_backward(self, loss: torch.Tensor) -> None:
        self._changed_in_pass = self.triggered()
        self.where = user_line()

    def after_read(self, values: Values) -> None:
        self._confirmed += self._changed_in_pass and self.triggered()
        self._changed_in_pass = False
        if self._confirmed == _CONFIRMING_UPDATES:
            self._report()
        elif self._confirmed == self.updates - 1 and self.triggered():
            return  # the update that woke the check had no backward pass left to see
        self._take_baseline()
        self.sleep(NEVER)

    def _take_baseline(self) -> None:
        modules = _mode_dependent(self.objects.model)
        self._training = {name: module for name, module in modules.items() if module.training}
        self._frozen = {n: m for n, m in modules.items() if not m.training and _is_frozen(m)}
        chosen = [*list(self._training.values())[-1:], *list(self._frozen.values())[:1]]
        self._expected = [(module, module.training) for module in chosen]
        self.armed = bool(chosen)

    def _report(self) -> None:
        validated = self._after_validation
        thawed = [name for name, m in self._frozen.items() if m.training and _is_frozen(m)]
        if thawed:
            self.report(FrozenNormInTrain(thawed[:MAX_NAMES], len(thawed), validated))
        elif self._training and not any(module.training for module in self._training.values()):
            names = list(self._training)
            parent = wrappers.named_modules(self.objects.model)[names[-1].rpartition(".")[0]]
            # `eval()` on the norm layers alone, or on a frozen part, is how a model is frozen.
            if not self.objects.model.training or not (parent.training or _is_frozen(parent)):
                self.report(LeftInEval(names[:MAX_NAMES], len(names), validated))


class BatchNormPassesCheck(LoopCheck):
    """Counts the passes that moved a BatchNorm's statistics and were not trained on.

    It needs no hook: each such pass raises the version counter of `num_batches_tracked`. A copy
    into the buffers, as by DDP or a rollback, raises that of `running_mean` too, and so cancels.
    """

    trigger_every = 1  # over several updates, a validation looks like a teacher's passes

    def setup(self) -> None:
        self._counter: torch.Tensor | None = None
        self._mean: torch.Tensor
        self._passes = self._calls = self._offset = 0
        self._usual: list[tuple[int, int]] = []  # passes and backward calls, in the first updates
        self._ratio = 0.0
        self._usual_extra = 0.0  # the extra passes in an update that no validation came before

    def triggered(self) -> bool:
        passes, calls = self._count()
        return passes > self._ratio * calls + self._usual_extra

    def _count(self) -> tuple[int, int]:
        assert self._counter is not None
        passes, calls = self._passes, self._calls
        self._passes = private.version(self._counter) - private.version(self._mean)
        self._calls = loop_hooks.backward_calls
        self._latest = self._passes - passes, self._calls - calls
        return self._latest

    def before_update(self) -> dict[str, torch.Tensor]:
        if self.loop.step == self.loop.first_step:
            self._choose_layer()
        if self._counter is None:
            return {}
        if len(self._usual) <= _BASELINE_UPDATES:
            self._usual.append(self._count())
        return {"tracked": self._counter}

    def _choose_layer(self) -> None:
        for name, module in _mode_dependent(self.objects.model).items():
            if isinstance(module, private.BatchNorm) and module.training:
                self._name, mean = name, module.running_mean
                if mean is not None:
                    self._counter, self._mean = module.num_batches_tracked, mean
                    return

    def after_read(self, values: Values) -> None:
        if self._counter is None:
            return self.sleep(NEVER)
        # The count itself differs from its versions once the statistics were reset or put back.
        offset, self._offset = self._offset, int(values["tracked"][0]) - self._passes
        if not self._ratio:
            return self._learn_ratio()
        passes, calls = self._latest
        extra, validated = passes - self._ratio * calls, self.loop.validated_at == self.loop.step
        if offset == self._offset and calls:
            self._usual_extra = self._usual_extra if validated else extra
            measurement = ValidatedInTrain(
                seen_by="statistics",
                names=[self._name],
                passes=int(extra),
                usual=int(self._ratio * calls),
                after_validation=validated,
            )
            self.report(measurement)
        return self.sleep(NEVER)

    def _learn_ratio(self) -> None:
        if len(self._usual) <= _BASELINE_UPDATES:
            return
        usual = self._usual[1:]  # the first count has nothing to be compared with
        passes, calls = mode(usual)
        if passes > 0 and calls and usual.count((passes, calls)) >= len(usual) - 1:
            self._ratio, self.armed = passes / calls, True
        self.sleep(NEVER)


class ValidationModeCheck(LoopCheck):
    """Counts the first passes without gradients that have dropout or BatchNorm in training mode.

    Dropout leaves no trace, so the calls must be heard. The updates after them show what is usual.
    """

    def setup(self) -> None:
        self._affected: list[str] = []
        self._inputs: list[torch.Tensor] = []  # a fingerprint of each pass's
        self._passes = self._rows = 0
        self.wake_at, self.hears_inference = NEVER, bool(_mode_dependent(self.objects.model))

    def before_inference(self, module: torch.nn.Module, inputs: Any) -> None:
        if not self.wake_at:  # they come in every update, as a teacher's do
            return self._end()
        if not (affected := self._in_training_mode(module)):  # the loop knows of `eval`
            return self._end()
        self._affected, self.wake_at = affected, SOON
        self.where = self.where or user_line()
        self._passes += 1
        if data := _first_batch(inputs):
            self._rows += len(data[0])
            if len(self._inputs) < _MAX_FINGERPRINTS:
                table = table_of(data[0])
                places = torch.arange(1, table.shape[1] + 1, device=table.device)
                self._inputs.append((table * places.sin()).sum(1))
        return None

    def _in_training_mode(self, module: torch.nn.Module) -> list[str]:
        """`update_bn` takes the momentum away while it measures the statistics anew."""
        inside = set(module.modules())
        return [
            name
            for name, layer in _mode_dependent(self.objects.model).items()
            if layer in inside and layer.training and module.training
            if getattr(layer, "momentum", 0) is not None
        ]

    def start(self) -> None:
        self.watches_forward = self.hears_inference
        self._keeper = probes.CallKeeper(self.objects.model)
        self._trained_rows = 0
        self._age = self.loop.age
        self._reported = self.loop.validated_at == self.loop.step

    def after_forward(self, call: model_calls.FinishedCall) -> None:
        if torch.is_grad_enabled() and not self.updates:
            self._keeper.add_call(call)
            self._trained_rows += sum(map(len, _first_batch(call.inputs)))

    def before_backward(self, loss: torch.Tensor) -> None:
        self._keeper.add_loss(loss)

    def before_update(self) -> dict[str, torch.Tensor]:
        if self.updates < _CONFIRMING_UPDATES or not self._inputs:
            return {}
        sums = torch.cat(self._inputs).sort().values
        return {"repeated": (sums[1:] == sums[:-1]).float().mean()}

    def after_read(self, values: Values) -> None:
        if self.hears_inference and self.updates < _CONFIRMING_UPDATES:
            return
        if self.hears_inference and values and self._was_validation(values["repeated"][0]):
            measurement = ValidatedInTrain(
                seen_by="hooks",
                names=self._affected[:MAX_NAMES],
                count=len(self._affected),
                passes=self._passes,
                usual=0,
                after_validation=self._reported,
            )
            self.report(measurement)
        self._end()

    def _was_validation(self, repeated: float) -> bool:
        """One that nobody reports must be of a supervised model, and on more than a batch."""
        if repeated > _MAX_REPEATED:  # Monte Carlo dropout passes each input several times
            return False
        supervised = any(
            term.classes or len(kept.shapes) == 1
            for kept in self._keeper.kept
            for term in kept.terms
        )
        is_apart = self._age >= _CONFIRMING_UPDATES and self._rows > self._trained_rows
        return self._reported or (supervised and is_apart)

    def _end(self) -> None:
        self.hears_inference, self._inputs = False, []
        self._keeper = probes.CallKeeper(self.objects.model)
        self.sleep(NEVER)


def _first_batch(inputs: Any) -> list[torch.Tensor]:
    """The first tensor that has rows, if there is one."""
    plain = [t for t in tensors.tensors_in(inputs) if type(t) is torch.Tensor and not t.is_nested]
    return [t for t in plain if t.layout == torch.strided and t.ndim and t.numel()][:1]


@register
class WrongMode(MistakeDetector):
    """Dropout or BatchNorm is in the wrong mode.

    A model that began in training mode is trained in evaluation mode (`left_in_eval`), a frozen
    BatchNorm is back in training mode (`frozen_norm_in_train`), or a validation ran in training
    mode (`validated_in_train`).

    It reports a change, so it misses a model that is in evaluation mode from the first update. A
    deliberate `model.eval()` for the rest of a run is reported.
    """

    name = "wrong_mode"
    checks = (TrainingModeCheck, BatchNormPassesCheck, ValidationModeCheck)
    kinds = (LeftInEval, FrozenNormInTrain, ValidatedInTrain)
