"""The three parts of a family of mistakes: its checks, their measurements, and its detector.

A `LoopCheck` watches the live loop and reports a `Measurement`, which goes to the journal. The
`MistakeDetector` reads it from there inside the engine, so a replay judges it again.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar

from autopilot.engine.detectors.base import Detector
from autopilot.mistakes.lazy import model_calls, probes, torch
from autopilot.records import Finding, Observation

if TYPE_CHECKING:
    from autopilot.state.objects import TrainingObjects

Values = dict[str, list[float]]  # the tensors of `before_update`, once they have been read

NEVER = 2**62  # a step that no run reaches
SOON = 1  # one that has passed
RANK_UPDATES = 6  # after which ranks compare notes; the same for all checks, so one gather serves
MAX_NAMES = 6  # of the parameters or modules in one measurement
_SECOND_SAMPLE = 200  # updates into the run; the gaps then grow fourfold
_PROBE_AFTER = 3  # updates, by which a layer that starts at zero passes its input on


@dataclass(frozen=True, slots=True)
class Mistake:
    """What is wrong with the script, and how to put it right."""

    message: str
    fix: str


@dataclass
class Measurement:
    """What a check saw of one kind of mistake. A subclass adds fields of JSON's types.

    The fields go to the journal, and become the evidence of the finding. By convention `names`
    lists parameters or modules, and `count` says how many there were before the list was cut.
    """

    kind: ClassVar[str]
    causes_damage: ClassVar[bool] = False  # the mistake blows a run up at any learning rate
    where: str | None = field(default=None, kw_only=True)  # the user's file and line

    def judge(self) -> Mistake | None:
        """The mistake that the fields show, if any. It reads nothing else, since replay runs it."""
        raise NotImplementedError

    def mistake(self) -> Mistake | None:
        """What `judge` finds, with the user's line."""
        found = self.judge()
        if found and self.where:
            return Mistake(f"{found.message} ({self.where})", found.fix)
        return found


def named(names: list[str], count: int | None = None) -> str:
    """Parameters or modules for a sentence, as in `a, b, c and 4 more`."""
    shown = [f"layer {name}" if name.isdigit() else name or "the model" for name in names[:3]]
    if more := (count or len(names)) - len(shown):
        shown.append(f"{more} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


@dataclass(slots=True)
class LoopState:
    """What every check may read about the run. The runner keeps it up to date."""

    objects: TrainingObjects
    first_step: int  # the first update of this process, which is above 1 after a resume
    total_steps: int | None = None
    world_size: int = 1
    step: int = 0  # the update that is under way
    rate: float = 0.0  # the loop's own learning rate, once `step` has been read
    grad_norm: float = 0.0  # likewise
    applied: bool = False  # the update before `step` was carried out
    through_scaler: bool = False  # this update was asked for with `scaler.step`
    validated_at: int = -1  # the update that followed the latest validation
    validations: int = 0
    epochs: int = 0  # passes that `pilot.batches` has begun
    loader: Iterable[Any] | None = None  # that of the latest pass, during the first updates
    began_in_train_mode: bool = False
    compiled: bool = False  # some of the model runs under `torch.compile`

    @property
    def age(self) -> int:
        """The updates that this process has made before the one that is under way."""
        return self.step - self.first_step


class LoopCheck:
    """Measures one invariant of the loop, on a few sampled updates.

    A sample begins with the update `wake_at` and lasts until the check calls `sleep`. Only then
    are its methods called, so that it costs nothing in between. A check changes nothing, and never
    reads from the device: `before_update` hands its tensors to the step's one transfer.
    """

    trigger_every: ClassVar[int] = 8  # the most updates between two calls of `triggered`

    def __init__(self, loop: LoopState) -> None:
        self.loop = loop
        self.objects = loop.objects
        self.gradient = loop.objects.backend.gradient  # a parameter's, wherever it is kept
        self.wake_at = loop.first_step  # 0 during a sample
        self.updates = 0  # in this sample so far, including the one that is being read
        self.watches_forward = False  # hooks on the model call the two `*_forward` methods
        self.hears_inference = False  # whether `before_inference` is called
        self.armed = False  # whether `triggered` has anything to test
        self.measurements: list[Measurement] = []  # reported, and not yet taken by the runner
        self.where: str | None = None  # the user's line, which goes with what is reported

    def setup(self) -> None:
        """Sets the state that lasts from one sample to the next."""

    def triggered(self) -> bool:
        """Whether to begin a sample at once. It is asked between samples, so it must be cheap."""
        return False

    def start(self) -> None:
        """Begins a sample."""

    def gradients_differ(self, step: int) -> None:
        """The ranks' gradients differ in this update. This is also called between samples."""

    def before_inference(self, module: torch.nn.Module, inputs: Any) -> None:
        """As `before_forward`, for a call without gradients. It comes between samples too.

        Setting `wake_at` to `SOON` here begins a sample after the update that is under way.
        """

    def before_forward(self, module: torch.nn.Module, inputs: Any) -> None:
        """The model, or one of its direct parts, is being called with these arguments."""

    def after_forward(self, call: model_calls.FinishedCall) -> None:
        """That call has returned or raised."""

    def before_backward(self, loss: torch.Tensor) -> None:
        """`backward` is being called on `loss`, which may be another model's."""

    def after_backward(self) -> None:
        """That call has returned."""

    def before_clip(self, parameters: list[torch.Tensor], limit: float) -> None:
        """The loop is clipping the gradients of `parameters`."""

    def before_update(self) -> dict[str, torch.Tensor]:
        """The gradients are final. Returns the small tensors that `after_read` is to get."""
        return {}

    def after_read(self, values: Values) -> None:
        """The step's numbers have been read. This is where a check reports, or sleeps."""

    def close(self) -> None:
        """Undoes anything that the check has switched on."""

    def combine(self, by_rank: dict[int, Any]) -> Measurement | None:
        """Makes one measurement of those of one class that the ranks reported in an update."""
        first: Measurement = by_rank[min(by_rank)]
        return first

    def report(self, measurement: Measurement) -> None:
        measurement.where = measurement.where or self.where
        self.measurements.append(measurement)

    def sleep(self, until: int | None = None) -> None:
        """Ends the sample. By default the next comes when the run is four times as old."""
        self.wake_at = until or self.loop.first_step + max(_SECOND_SAMPLE, 4 * self.loop.age)
        self.watches_forward = False


class ProbingCheck(LoopCheck):
    """Keeps one early update's calls to the model, and runs them again with changed inputs.

    Unlike the other checks it reads from the device, and says nothing when it fails.
    """

    def __init__(self, loop: LoopState) -> None:
        super().__init__(loop)
        self.wake_at = loop.first_step + _PROBE_AFTER if loop.objects.can_rerun else NEVER

    def probe(self, calls: list[probes.KeptCall]) -> int | None:
        """Reports what it finds. Returns in how many updates to probe again, if at all."""
        raise NotImplementedError

    def start(self) -> None:
        self.watches_forward = True
        self._keeper = probes.CallKeeper(self.objects.model)

    def before_forward(self, module: torch.nn.Module, inputs: Any) -> None:
        with suppress(Exception):
            self._keeper.begin_call(module, inputs)

    def after_forward(self, call: model_calls.FinishedCall) -> None:
        with suppress(Exception):
            self._keeper.add_call(call)

    def before_backward(self, loss: torch.Tensor) -> None:
        with suppress(Exception):
            self._keeper.add_loss(loss)

    def after_read(self, values: Values) -> None:
        calls = self._keeper.kept
        self.start()  # which lets go of the graph
        if calls or self.updates > 1:  # the first may only have shown which modules to hook
            wait = self.probe(calls) if self.objects.can_rerun else None
            self.sleep(self.loop.step + wait if wait else NEVER)


class MistakeDetector(Detector):
    """Judges the measurements of one family's checks, and reports each kind of mistake once."""

    checks: ClassVar[tuple[type[LoopCheck], ...]]
    kinds: ClassVar[tuple[type[Measurement], ...]]  # all that those checks put in the journal

    sees = ("check",)
    evidence = ("kind",)
    names_a_mistake = True
    rewinds = False  # a rollback does not change the script

    def reset(self) -> None:
        self.reported: list[str] = []

    def check(self, seen: Observation) -> Finding | None:
        measured = seen.facts["measured"]
        if seen.facts["check"] != self.name or measured["kind"] in self.reported:
            return None
        kind = self._class_of(measured["kind"])
        measurement = kind(**{f.name: measured[f.name] for f in fields(kind) if f.name in measured})
        if (mistake := measurement.mistake()) is None:
            return None
        self.reported.append(measurement.kind)
        evidence = {key: value for key, value in measured.items() if value is not None}
        return self.found(seen, mistake.message, mistake.fix, **evidence)

    def causes_damage(self, finding: Finding) -> bool:
        return self._class_of(finding.evidence["kind"]).causes_damage

    def _class_of(self, kind: str) -> type[Measurement]:
        return {known.kind: known for known in self.kinds}[kind]
