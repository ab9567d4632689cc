"""The one training loop that every injected fault and every arm goes through."""

import hashlib
import math
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim.lr_scheduler import LambdaLR

from benchmarks.faults.data import Batch, take
from benchmarks.faults.faults import DroppedUpdate, Fault
from benchmarks.faults.peers import Arm, Event

VALIDATE_EVERY = 25


@dataclass
class Result:
    """What became of one run."""

    curve: list[float]  # validation loss before training, then every VALIDATE_EVERY steps
    final: float  # validation loss of the model that the user is left with; NaN after a crash
    weights: str  # a hash of that model's weights and buffers
    fault_step: int
    steps: int
    crash: str | None
    interventions: list[Event]
    alerts: list[Event]
    cpu_seconds: float


def epochs(rows: Batch, batch_size: int, seed: int, shuffled: bool) -> Iterator[Batch]:
    random = torch.Generator().manual_seed(seed)
    while True:
        order = torch.randperm(len(rows[0]), generator=random)
        if not shuffled:  # from a random place
            order = torch.arange(len(order)).roll(int(order[0]))
        for indices in order.split(batch_size):
            yield take(rows, indices)


def fingerprint(model: nn.Module) -> str:
    tensors = model.state_dict().values()
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def describe(error: Exception) -> str:
    """Prints the traceback to the run's captured output, and returns its last line."""
    traceback.print_exception(error)
    return f"{type(error).__name__}: {error}"


def train(fault: Fault, make_arm: type[Arm], validate_every: int = VALIDATE_EVERY) -> Result:
    began = time.process_time()
    job, data = fault.job, fault.data
    torch.manual_seed(fault.seed)
    model = job.model()
    optimizer = job.optimizer(model.parameters())
    fault.step = 1
    scheduler = LambdaLR(optimizer, lambda updates: job.schedule(updates) * fault.rate_factor())
    arm = make_arm(
        model,
        optimizer,
        scheduler,
        GradScaler("cpu", enabled=job.fp16),
        fault.clip_norm,
        stops_early=fault.stops_early,
    )
    rows = fault.training_set()
    batches = islice(epochs(rows, job.batch_size, fault.seed, data.shuffled), job.steps)

    def loss_fn(batch: Batch) -> Tensor:
        with torch.autocast("cpu", torch.float16, enabled=job.fp16):
            return fault.loss(model, batch)

    @torch.no_grad()
    def validate() -> float:
        loss = data.loss(model.eval(), data.validation).item()
        model.train()
        return loss

    @torch.no_grad()
    def end_update(*_: object) -> None:
        if fault.active:
            fault.damage(model)

    optimizer.register_step_post_hook(end_update)
    curve, crash = [validate()], None
    arm.open()
    try:
        for step, batch in enumerate(batches, start=1):
            if arm.should_stop:
                break
            if fault.active:
                fault.strike(model, optimizer, batch)
            if not (fault.active and isinstance(fault, DroppedUpdate)):
                arm.update(step, loss_fn, batch)
            fault.step += 1
            scheduler.step()
            if step % validate_every == 0:
                curve.append(validate())
                arm.validated(curve[-1])
    except Exception as error:  # whatever it is, the user's process would have died of it
        crash = describe(error)
    finally:
        arm.close()
    return Result(
        curve=curve,
        final=math.nan if crash else validate(),
        weights=fingerprint(model),
        fault_step=fault.start,
        steps=fault.step - 1,
        crash=crash,
        interventions=arm.interventions,
        alerts=arm.alerts,
        cpu_seconds=time.process_time() - began,
    )
