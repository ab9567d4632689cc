"""Runs the checks on their sampled updates, and collects what they measure."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import Any

from torch import Tensor, nn

from autopilot._torch import loop_hooks
from autopilot._torch.graph import graph_nodes, operation
from autopilot._torch.wrappers import is_compiled, wrapper_chain
from autopilot.distributed.step_metrics import StepMetrics
from autopilot.engine.registry import DETECTORS
from autopilot.mistakes.base import NEVER, LoopCheck, LoopState, Measurement, MistakeDetector
from autopilot.mistakes.model_calls import FinishedCall, ModelCalls
from autopilot.records import Facts

_FACT = "checks of rank "  # in `StepMetrics.facts`, which is how the ranks share them
_VALUE = "\0check "  # in `StepMetrics.numbers`, where no metric of the user's has such a name
_MAX_REPORTS = 20  # of one kind, so that a lasting mistake does not fill the journal
_MAX_EVENTS = 4096  # in one update; a loop that never updates must not keep the hooks busy
# DeepSpeed clears, scales, reduces and applies the gradients itself, and loads its own checkpoints.
_NOT_UNDER_DEEPSPEED = (
    "lost_updates",
    "replica_drift",
    "scaler_misuse",
    "stale_gradients",
    "untrained_parameters",
    "weights_not_loaded",
)


class CheckRunner(loop_hooks.LoopListener):
    """Passes the loop's events to the checks that are awake. No error of theirs gets past it.

    From step `due` on an update calls `before_read`, and if that returns true, `after_read` and
    `end_update`.
    """

    def __init__(
        self, loop: LoopState, enabled: Callable[[str], bool], warn: Callable[[str], None]
    ) -> None:
        self.loop, self._warn = loop, warn
        self._detector_of = {
            check: name
            for name, detector in DETECTORS.items()
            if issubclass(detector, MistakeDetector) and enabled(name)
            if loop.objects.deepspeed is None or name not in _NOT_UNDER_DEEPSPEED
            for check in detector.checks
        }
        self.due = 0  # the next update in which `before_read` has anything to do
        self._hearing: list[LoopCheck] = []  # those that wait for a call without gradients
        self._awake: list[LoopCheck] = []
        self._armed: list[LoopCheck] = []  # asleep, and with a trigger to test
        self._next_wake = self._trigger_every = NEVER
        self._calls = ModelCalls(loop.objects.outer, self._before_forward, self._after_forward)
        self._sizes: dict[LoopCheck, dict[str, int]] = {}  # of the tensors that are being read
        self._reports: Counter[type[Measurement]] = Counter()
        self._events = 0
        self._listening = False
        self.restart(loop.first_step)

    def restart(self, first_step: int) -> None:
        """Begins with new checks, for a run whose next update is `first_step`."""
        self.close()
        loop = self.loop
        loop.first_step, loop.step, loop.validated_at = first_step, first_step - 1, -1
        loop.compiled = is_compiled(loop.objects.outer)
        self._all = {kind: kind(loop) for kind in self._detector_of}
        self._checks = list(self._all.values())  # those that have not failed
        for check in self._checks:
            self._guarded(check, lambda check: check.setup())
        self.end_update(applied=False)

    # The loop's events.

    def before_backward(self, tensors: Sequence[Any]) -> None:
        if self._awake and isinstance(loss := next(iter(tensors), None), Tensor):
            self._calls.paused = True
            self._each(lambda check: check.before_backward(loss))
            if self.loop.step <= self.loop.first_step and self._events < _MAX_EVENTS:
                self.loop.compiled = self.loop.compiled or _has_compiled_part(loss)

    def after_backward(self, tensors: Sequence[Any], gradients: Sequence[Any]) -> None:
        if self._awake:
            self._calls.paused = False
            self._each(lambda check: check.after_backward())

    def before_clip(self, call: loop_hooks.ClipCall) -> None:
        if self._awake and (limit := call.max_norm) is not None:
            self._each(lambda check: check.before_clip(call.parameters, limit))

    def validated(self, steps: int) -> None:
        """The loop has reported a validation, after `steps` updates."""
        loop = self.loop
        if loop.validated_at != steps + 1:
            loop.validated_at, loop.validations = steps + 1, loop.validations + 1
            self._plan()

    def gradients_differ(self, step: int) -> None:
        """The ranks' gradients differ in this update."""
        for check in self._checks:
            self._guarded(check, lambda check: check.gradients_differ(step))
        self._plan()

    def begin_epoch(self, loader: Iterable[Any]) -> None:
        self.loop.epochs += 1
        self.loop.loader = loader if self._awake else None

    def before_inference(self, module: nn.Module, inputs: Any) -> None:
        """The model, or a part of it, is being called without gradients."""
        if self._hearing:
            *_, plain = wrapper_chain(module)
            for check in self._hearing:
                self._guarded(check, lambda check: check.before_inference(plain, inputs))
            self._plan()

    def _before_forward(self, module: nn.Module, inputs: Any) -> None:
        self._each(lambda c: c.before_forward(module, inputs) if c.watches_forward else None)

    def _after_forward(self, call: FinishedCall) -> None:
        self._each(lambda c: c.after_forward(call) if c.watches_forward else None, always=True)

    # One update.

    def before_read(
        self, step: int, through_scaler: bool, put: Callable[[str, Tensor], None]
    ) -> bool:
        """`put` adds a check's tensor to the step's transfer. False where no check is awake."""
        for check in self._armed:
            if self._guarded(check, lambda check: check.triggered()):
                self.loop.step = step
                self._wake(check)
        if not self._awake and step + 1 < self._next_wake:
            self.due = min(step + self._trigger_every, self._next_wake - 1)
            return False
        self.loop.step, self.loop.through_scaler = step, through_scaler
        self._sizes = {}
        self._each(lambda check: self._queue(check, put), always=True)
        return True

    def _queue(self, check: LoopCheck, put: Callable[[str, Tensor], None]) -> None:
        check.updates += 1
        tensors = {k: t.detach().float().flatten() for k, t in check.before_update().items()}
        self._sizes[check] = {key: len(tensor) for key, tensor in tensors.items()}
        for key, tensor in tensors.items():
            for index, element in enumerate(tensor.unbind()):
                put(f"{_VALUE}{id(check)} {key} {index}", element)

    def after_read(self, reading: StepMetrics, rank: int) -> None:
        """Takes the checks' numbers out of `reading`, and puts their measurements in its facts."""
        loop, numbers = self.loop, reading.numbers
        read = {name: numbers.pop(name) for name in [*numbers] if name.startswith(_VALUE)}
        loop.rate, loop.grad_norm = numbers["lr"], numbers["grad_norm"]

        def deliver(check: LoopCheck) -> None:
            sizes, prefix = self._sizes[check].items(), f"{_VALUE}{id(check)}"
            check.after_read({k: [read[f"{prefix} {k} {i}"] for i in range(n)] for k, n in sizes})

        self._each(deliver, always=True)
        for check in self._checks:
            for measurement in check.measurements:
                self._reports[type(measurement)] += 1
                if self._reports[type(measurement)] <= _MAX_REPORTS:
                    mine = reading.facts.setdefault(f"{_FACT}{rank}", [])
                    mine.append((type(check), measurement))
            check.measurements.clear()

    def take_measurements(self, facts: dict[str, Any]) -> list[Facts]:
        """Removes every rank's measurements from `facts`. All ranks get the same list."""
        grouped: dict[tuple[type[LoopCheck], type], dict[int, Measurement]] = {}
        for key in sorted(key for key in facts if key.startswith(_FACT)):
            for kind, measurement in facts.pop(key):
                by_rank = grouped.setdefault((kind, type(measurement)), {})
                by_rank[int(key.removeprefix(_FACT))] = measurement
        found: list[Facts] = []
        for (kind, _), by_rank in grouped.items():
            if (check := self._all.get(kind)) and (combined := check.combine(by_rank)):
                measured = {"kind": combined.kind, **asdict(combined)}
                found.append({"check": self._detector_of[kind], "measured": measured})
                if len(by_rank) < self.loop.world_size:
                    found[-1]["rank"] = min(by_rank)
        return found

    def end_update(self, applied: bool) -> None:
        """Ends the samples that are complete, and begins those that are due."""
        loop = self.loop
        loop.applied, self._events = applied, 0
        if loop.step == loop.first_step:
            loop.began_in_train_mode = loop.objects.model.training
        self._awake = [check for check in self._awake if check.wake_at <= loop.step]
        for check in self._checks:
            if check.wake_at <= loop.step + 1 and check not in self._awake:
                self._wake(check)
        self._plan()
        if not self._awake:
            loop.loader = None
        self._listen(bool(self._awake))
        # Never in the first update: that is when `torch.compile` traces, hooks included.
        wanted = loop.step >= loop.first_step and any(c.watches_forward for c in self._awake)
        self._calls.between_updates(wanted, loop.compiled)

    def close(self) -> None:
        self._listen(False)
        self._each(lambda check: check.close(), always=True)
        self._calls.close()
        self._sizes = {}
        self._all, self._checks, self._awake, self.loop.loader = {}, [], [], None
        self._plan()

    def _plan(self) -> None:
        """Works out when the checks that are asleep next need attention."""
        asleep = [check for check in self._checks if check not in self._awake]
        self._armed = [check for check in asleep if check.armed]
        self._trigger_every = min((check.trigger_every for check in self._armed), default=NEVER)
        self._next_wake = min((check.wake_at for check in asleep), default=NEVER)
        has_trained = self.loop.step >= self.loop.first_step
        self._hearing = [check for check in self._checks if check.hears_inference and has_trained]
        self.due = 0  # so the next update tests the triggers: modes change around a validation

    def _listen(self, wanted: bool) -> None:
        if wanted != self._listening:
            self._listening = wanted
            (loop_hooks.subscribe if wanted else loop_hooks.unsubscribe)(self)

    def _wake(self, check: LoopCheck) -> None:
        check.wake_at = check.updates = 0
        if check not in self._awake:
            self._awake = [*self._awake, check]
        self._guarded(check, lambda check: check.start())

    def _each(self, call: Callable[[LoopCheck], object], always: bool = False) -> None:
        self._events += 1
        if always or self._events < _MAX_EVENTS:
            for check in self._awake:
                self._guarded(check, call)

    def _guarded(self, check: LoopCheck, call: Callable[[LoopCheck], object]) -> object:
        try:
            return call(check)
        except Exception as error:  # an exotic model must not end training
            self._awake, self._armed, self._checks = (
                [other for other in checks if other is not check]
                for checks in (self._awake, self._armed, self._checks)
            )
            with contextlib.suppress(Exception):  # it may be only half set up
                check.close()
            problem = f"{type(error).__name__}: {error}"[:200]
            self._warn(
                f"a check for {self._detector_of[type(check)]} failed ({problem}) and is now off"
            )
            return None


def _has_compiled_part(loss: Tensor) -> bool:
    """Whether a compiled function, which need not be the model's own, computed part of `loss`."""
    return any(operation(node) == "CompiledFunction" for node in graph_nodes(loss))
