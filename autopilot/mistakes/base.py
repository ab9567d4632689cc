"""The base class of the checks, and what they are told about the run."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor

from autopilot.state.objects import TrainingObjects

Measurement = dict[str, Any]  # plain data for the journal; `kind` says what was measured
Values = dict[str, list[float]]  # the tensors of `before_update`, once they have been read

NEVER = 2**62  # a step that no run reaches
RANK_UPDATES = 6  # after which ranks compare notes; the same for all checks, so one gather serves
MAX_NAMES = 6  # of the parameters or modules in one measurement
_SECOND_SAMPLE = 200  # updates into the run; the gaps then grow fourfold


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
    measurements: list[tuple[str, Measurement]] = field(default_factory=list)


class LoopCheck:
    """Measures one invariant of the loop, on a few sampled updates.

    A sample begins with the update `wake_at` and lasts until the check calls `sleep`. Only then
    are its methods called, so that it costs nothing in between. A check changes nothing, and never
    reads from the device: `before_update` hands its tensors to the step's one transfer.
    """

    detector: ClassVar[str]  # the detector that judges its measurements

    def __init__(self, loop: LoopState) -> None:
        self.loop = loop
        self.objects = loop.objects
        self.wake_at = loop.first_step  # 0 during a sample
        self.updates = 0  # in this sample so far, including the one that is being read
        self.watches_forward = False  # hooks on the model call the two `*_forward` methods
        self.setup()

    def setup(self) -> None:
        """Sets the state that lasts from one sample to the next."""

    def start(self) -> None:
        """Begins a sample."""

    def validated(self) -> None:
        """The loop has reported a validation. This is also called between samples."""

    def before_forward(self, inputs: Any) -> None:
        """The model is being called with these arguments."""

    def after_forward(self) -> None:
        """That call has returned or raised."""

    def before_backward(self, loss: Tensor) -> None:
        """`backward` is being called on `loss`, which may be another model's."""

    def after_backward(self) -> None:
        """That call has returned."""

    def before_clip(self, parameters: list[Tensor], limit: float) -> None:
        """The loop is clipping the gradients of `parameters`."""

    def before_update(self) -> dict[str, Tensor]:
        """The gradients are final. Returns the small tensors that `after_read` is to get."""
        return {}

    def after_read(self, values: Values) -> None:
        """The step's numbers have been read. This is where a check reports, or sleeps."""

    def close(self) -> None:
        """Undoes anything that the check has switched on."""

    def combine(self, by_rank: dict[int, Measurement]) -> Measurement | None:
        """Makes one measurement of those that the ranks reported with the same update."""
        return by_rank[min(by_rank)]

    def report(self, kind: str, **measured: Any) -> None:
        self.loop.measurements.append((type(self).__name__, {"kind": kind, **measured}))

    def sleep(self, until: int | None = None) -> None:
        """Ends the sample. By default the next comes when the run is four times as old."""
        age = self.loop.step - self.loop.first_step
        self.wake_at = until or self.loop.first_step + max(_SECOND_SAMPLE, 4 * age)
        self.watches_forward = False


class TriggeredCheck(LoopCheck):
    """A check that a test at every update can wake. That test must cost next to nothing."""

    armed = False  # whether there is anything to test

    def triggered(self) -> bool:
        raise NotImplementedError
