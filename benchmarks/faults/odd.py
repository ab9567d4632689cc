"""The harness for healthy runs with odd curves. Each such job has a training loop of its own."""

import contextlib
import math
import time
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from benchmarks.faults.data import Batch, Digits, take
from benchmarks.faults.loop import Result, describe, fingerprint
from benchmarks.faults.peers import Arm, LossFunction

digits = cache(Digits)


class Stopped(Exception):
    """The arm asked the loop to end early."""


class Learner:
    """A model and its optimizer, which a job updates in whatever style the arm has."""

    def __init__(self, arm: Arm) -> None:
        self.arm = arm
        self.steps = 0
        self.curve: list[float] = []

    def update(self, loss_fn: LossFunction, batch: Batch) -> None:
        if self.arm.should_stop:
            raise Stopped
        self.steps += 1
        self.arm.update(self.steps, loss_fn, batch)
        if self.arm.scheduler:
            self.arm.scheduler.step()

    def validate(self, loss_fn: LossFunction, rows: Batch, every: int = 25) -> None:
        """Reports the loss on these rows, if a validation is due."""
        if self.steps % every == 0:
            with torch.no_grad():
                self.arm.model.eval()
                self.curve.append(loss_fn(rows).item())
                self.arm.model.train()
            self.arm.validated(self.curve[-1])


class Run:
    """Gives a job a learner for each of its optimizers."""

    def __init__(self, make_arm: type[Arm]) -> None:
        self.make_arm = make_arm
        self.learners: list[Learner] = []

    def learner(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        scheduler: LRScheduler | None = None,
        name: str = "run",
    ) -> Learner:
        scaler = GradScaler("cpu", enabled=False)
        arm = self.make_arm(model, optimizer, scheduler, scaler, None, name)
        arm.open()
        self.learners.append(Learner(arm))
        return self.learners[-1]


# A job returns a score, which its docstring names. It shows that the run learns, and what a change
# cost. The benchmark itself asks only for the same bits.
OddJob = Callable[[Run], float]


def train(job: OddJob, seed: int, make_arm: type[Arm]) -> Result:
    began = time.process_time()
    torch.manual_seed(seed)
    run, score, crash = Run(make_arm), math.nan, None
    try:
        with contextlib.suppress(Stopped):
            score = job(run)
    except Exception as error:  # whatever it is, the user's process would have died of it
        crash = describe(error)
    finally:
        arms = [learner.arm for learner in run.learners]
        for arm in reversed(arms):
            arm.close()
    return Result(
        curve=[loss for learner in run.learners for loss in learner.curve],
        final=score,
        weights=fingerprint(nn.ModuleList(arm.model for arm in arms)),
        fault_step=0,
        steps=max((learner.steps for learner in run.learners), default=0),
        crash=crash,
        interventions=[event for arm in arms for event in arm.interventions],
        alerts=[event for arm in arms for event in arm.alerts],
        cpu_seconds=time.process_time() - began,
    )


def draw(rows: Batch, size: int = 32) -> Batch:
    """A batch from the global generator, so that an arm which draws a number changes the bits."""
    return take(rows, torch.randint(len(rows[0]), (size,)))


def cross_entropy(model: nn.Module) -> LossFunction:
    return lambda batch: nn.functional.cross_entropy(model(batch[0]), batch[1])


@torch.no_grad()
def accuracy(model: nn.Module, rows: Batch) -> float:
    logits: Tensor = model.eval()(rows[0])
    model.train()
    return (logits.argmax(1) == rows[1]).float().mean().item()
