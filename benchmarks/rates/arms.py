"""What is measured at each rate: autopilot's presets, and the optimizers that need less tuning."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch.optim import SGD

from benchmarks.faults.data import Batch
from benchmarks.faults.jobs import Job, constant
from benchmarks.faults.peers import Arm, LossFunction
from benchmarks.faults.piloted import QUIET, PilotedLoop
from benchmarks.rates.jobs import rate_of


class Defaults(PilotedLoop):
    """autopilot in the user's own loop. It gets no validations, so it never stops early."""

    preset: object = True

    def settings(self) -> dict[str, object]:
        return {**QUIET, "defaults": self.preset}

    def validated(self, loss: float) -> None:
        pass


class Bold(Defaults):
    preset = "bold"


class ZClipped(Arm):
    """ZClip at its defaults."""

    def open(self) -> None:
        from zclip import ZClip

        self.clipper = ZClip()

    def update(self, step: int, loss_fn: LossFunction, batch: Batch) -> None:
        self.backward(loss_fn, batch)
        self.clipper.step(self.model)
        self.apply()


class Averaging(Arm):
    """A schedule-free optimizer, whose result is an average of the weights."""

    def open(self) -> None:
        self.optimizer.train()  # type: ignore[attr-defined]

    def close(self) -> None:
        self.optimizer.eval()  # type: ignore[attr-defined]


def with_prodigy(job: Job) -> Job:
    """It takes no rate, and keeps the job's schedule."""
    from prodigyopt import Prodigy

    return replace(job, optimizer=partial(Prodigy, lr=1.0, safeguard_warmup=job.warm_up > 0))


def with_schedule_free(job: Job) -> Job:
    """It takes the job's rate and warm-up, and no decay."""
    from schedulefree import AdamWScheduleFree, SGDScheduleFree

    assert isinstance(job.optimizer, partial)
    rate, kind = rate_of(job), AdamWScheduleFree
    if job.optimizer.func is SGD:  # whose momentum makes each step longer, and this one's does not
        rate, kind = rate / (1 - job.optimizer.keywords.get("momentum", 0.0)), SGDScheduleFree
    return replace(job, optimizer=partial(kind, lr=rate), decay=constant)


class Method(NamedTuple):
    """An arm, and what it changes in the job."""

    arm: type[Arm]
    adapt: Callable[[Job], Job] = lambda job: job


METHODS = {
    "bare": Method(Arm),
    "zclip": Method(ZClipped),
    "schedule-free": Method(Averaging, with_schedule_free),
    "prodigy": Method(Arm, with_prodigy),
    "autopilot": Method(Defaults),
    "bold": Method(Bold),
}
