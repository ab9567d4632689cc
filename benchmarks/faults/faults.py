"""What goes wrong. A fault follows the loop's own clock, so no rollback makes it strike twice.

Whatever ordinary values a script writes between two updates are its own doing. So a fault
damages the weights inside an update, or leaves values that are wild or not finite.
"""

import random
import sys
import weakref
import zlib
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.faults.data import Batch, take
from benchmarks.faults.jobs import Job


class Fault:
    """A healthy run. Each fault overrides the points at which it differs."""

    window = (0.15, 0.75)  # where in the run it may begin
    duration = 1  # in steps
    clip_norm: float | None = None  # the user's own setting
    stops_early = False  # the user has asked for early stopping
    jobs: tuple[str, ...] = ()  # the only jobs that meet it, if it names any

    def __init__(self, name: str, job: Job, seed: int) -> None:
        self.job, self.seed = job, seed
        self.data = self.job.data()
        key = zlib.crc32(f"{name} {type(self).__name__} {seed}".encode())
        self.choices = random.Random(key)
        self.noise = torch.Generator().manual_seed(key)
        self.start = max(1, round(self.choices.uniform(*self.window) * self.job.steps))
        self.step = 0  # the loop keeps this current

    @staticmethod
    def applies_to(job: Job) -> bool:
        return True

    @property
    def active(self) -> bool:
        return self.start <= self.step < self.start + self.duration

    def training_set(self) -> Batch:
        return self.data.train

    def strike(self, model: nn.Module, optimizer: Optimizer, batch: Batch) -> None:
        """Called before each step while the fault is active."""

    def damage(self, model: nn.Module) -> None:
        """Called at the end of each update, inside `optimizer.step`, while the fault is active."""

    def rate_factor(self) -> float:
        return 1.0

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.data.loss(model, batch)

    def put_nan_in_one_of(self, tensors: list[Tensor]) -> None:
        values = self.choices.choice(tensors).data.view(-1)
        values[self.choices.randrange(len(values))] = torch.nan


class DroppedUpdate(Fault):
    """No fault but a control: the loop leaves out one batch."""


class NanBatch(Fault):
    """One batch has a NaN loss."""

    def strike(self, model: nn.Module, optimizer: Optimizer, batch: Batch) -> None:
        self.data.spoil(batch, slice(None))


class NanFirstStep(NanBatch):
    """The very first batch has a NaN loss."""

    window = (0.0, 0.0)


class BadShard(NanBatch):
    """20 batches in a row have a NaN loss."""

    duration = 20


class BadRow(Fault):
    """One row of the training set has a NaN loss, in every epoch."""

    window = (0.0, 0.0)

    def training_set(self) -> Batch:
        rows = take(self.data.train, slice(None))
        self.data.spoil(rows, self.choices.randrange(len(rows[0])))
        return rows


class NanWeight(Fault):
    """One number in one parameter turns NaN."""

    def strike(self, model: nn.Module, optimizer: Optimizer, batch: Batch) -> None:
        self.put_nan_in_one_of(list(model.parameters()))


class NanOptimizerState(Fault):
    """One number in one of the optimizer's moments turns NaN."""

    def strike(self, model: nn.Module, optimizer: Optimizer, batch: Batch) -> None:
        states = optimizer.state.values()
        self.put_nan_in_one_of([v for state in states for k, v in state.items() if k != "step"])


class RuinedWeights(Fault):
    """Noise of standard deviation 2 is added to every weight."""

    def damage(self, model: nn.Module) -> None:
        for weight in model.parameters():
            weight.data.add_(torch.randn(weight.shape, generator=self.noise), alpha=2)


class RateSurge(Fault):
    """The schedule gives 1000 times the rate for 5 steps."""

    duration = 5
    factor = 1000.0

    def rate_factor(self) -> float:
        return self.factor if self.active else 1.0


class RateTooHigh(RateSurge):
    """100 times the rate to the end: from the first step for every third seed, else mid-run."""

    duration = sys.maxsize
    factor = 100.0

    def __init__(self, name: str, job: Job, seed: int) -> None:
        super().__init__(name, job, seed)
        if seed % 3 == 0:
            self.start = 1


class OutlierBatch(Fault):
    """One batch is finite but absurd (raw pixels, zero bytes, wrong units) and weighs 10,000."""

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        loss = super().loss(model, batch)
        return loss * 1e4 if self.active and loss.requires_grad else loss

    def strike(self, model: nn.Module, optimizer: Optimizer, batch: Batch) -> None:
        self.data.make_outlier(batch)


class TightClip(Fault):
    """The user clips the gradient norm at 1e-4."""

    window = (0.0, 0.0)
    clip_norm = 1e-4


class ScaleCollapse(Fault):
    """Backward overflows for 45 steps under a normal loss, which leaves a useless loss scale."""

    window = (0.02, 0.12)  # it only halts learning, so it must come while there is some to do
    duration = 45

    @staticmethod
    def applies_to(job: Job) -> bool:
        return job.fp16

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        loss = super().loss(model, batch)
        if self.active and loss.requires_grad:
            loss.register_hook(lambda gradient: gradient * torch.inf)
        return loss


class Overfitting(Fault):
    """The same number of steps on a training set small enough to learn by heart."""

    window = (0.0, 0.0)
    stops_early = True

    def training_set(self) -> Batch:
        return self.data.scarce(self.noise)


class OutOfMemory(Fault):
    """From some step on, a full batch's activations need half as much memory again as is free."""

    duration = sys.maxsize
    free = 2**28
    held = 0  # of that

    @staticmethod
    def applies_to(job: Job) -> bool:
        return sys.platform == "linux"  # elsewhere RLIMIT_AS is missing or not enforced

    def strike(self, model: nn.Module, optimizer: Optimizer, batch: Batch) -> None:
        if self.step == self.start:
            layers = [layer for layer in model.modules() if not list(layer.children())]
            for layer in layers:
                layer.register_forward_hook(partial(self.enlarge, 1.5 * self.free / len(layers)))

    def enlarge(self, size: float, layer: nn.Module, inputs: object, output: Any) -> Any:
        if isinstance(output, tuple):  # a recurrent layer's, with its state
            return self.enlarge(size, layer, inputs, output[0]), *output[1:]
        if not output.requires_grad:
            return output
        extra = self.allocate(int(size * len(output) / self.job.batch_size))
        return _Saving.apply(output, extra)

    def allocate(self, size: int) -> Tensor:
        """Ask the real allocator under a real limit. Pages that stay untouched cost no time."""
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        used = psutil.Process().memory_info().vms
        resource.setrlimit(resource.RLIMIT_AS, (used + self.free - self.held, hard))
        try:
            extra = torch.empty(size, dtype=torch.uint8)
        finally:
            resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
        self.held += size
        weakref.finalize(extra.untyped_storage(), self.release, size)
        return extra

    def release(self, size: int) -> None:
        self.held -= size


class _Saving(torch.autograd.Function):
    """Passes its input on, and keeps another tensor for the backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, extra: Tensor) -> Tensor:
        context.save_for_backward(extra)
        return x.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        _ = context.saved_tensors
        return gradient, None


MATRIX_FAULTS: dict[str, type[Fault]] = {
    "nan_batch": NanBatch,
    "nan_first_step": NanFirstStep,
    "bad_shard": BadShard,
    "bad_row": BadRow,
    "nan_weight": NanWeight,
    "nan_optimizer_state": NanOptimizerState,
    "ruined_weights": RuinedWeights,
    "rate_surge": RateSurge,
    "rate_too_high": RateTooHigh,
    "outlier_batch": OutlierBatch,
    "tight_clip": TightClip,
    "scale_collapse": ScaleCollapse,
    "overfitting": Overfitting,
    "oom": OutOfMemory,
}
CONTROLS: dict[str, type[Fault]] = {"none": Fault, "dropped_update": DroppedUpdate}
