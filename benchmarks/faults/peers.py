"""The arms that autopilot is measured against."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from benchmarks.faults.data import Batch

LossFunction = Callable[[Batch], Tensor]


class Event(NamedTuple):
    """Something that an arm did or said."""

    step: int
    summary: str
    message: str = ""
    kind: str = ""  # in the evidence


@dataclass
class Arm:
    """An unprotected loop. The other arms override the points at which they differ."""

    model: nn.Module
    optimizer: Optimizer
    scheduler: LRScheduler | None
    scaler: GradScaler  # disabled in fp32
    clip_norm: float | None
    name: str = "run"  # tells apart the optimizers of one job
    stops_early: bool = False
    interventions: list[Event] = field(default_factory=list)
    alerts: list[Event] = field(default_factory=list)

    usual_clip_norm: ClassVar[float | None] = None  # where the fault sets none

    def open(self) -> None:
        pass

    @property
    def should_stop(self) -> bool:
        return False

    def update(self, step: int, loss_fn: LossFunction, batch: Batch) -> None:
        self.backward(loss_fn, batch)
        if clip_norm := self.clip_norm or self.usual_clip_norm:
            self.scaler.unscale_(self.optimizer)
            clip_grad_norm_(self.model.parameters(), clip_norm)
        self.apply()

    def validated(self, loss: float) -> None:
        pass

    def close(self) -> None:
        pass

    def backward(self, loss_fn: LossFunction, batch: Batch) -> Tensor:
        self.optimizer.zero_grad()
        loss = loss_fn(batch)
        self.scaler.scale(loss).backward()
        return loss

    def apply(self) -> None:
        self.scaler.step(self.optimizer)
        self.scaler.update()


class Clipped(Arm):
    """An unprotected loop that clips at 1.0, as most real loops do."""

    usual_clip_norm = 1.0


class SkipAndClip(Arm):
    """The usual home-made guard: clip at 1.0 and leave out updates that are not finite."""

    def update(self, step: int, loss_fn: LossFunction, batch: Batch) -> None:
        loss = self.backward(loss_fn, batch)
        self.scaler.unscale_(self.optimizer)
        norm = clip_grad_norm_(self.model.parameters(), self.clip_norm or 1.0)
        if torch.isfinite(loss + norm):
            self.apply()
        else:
            self.scaler.update()
            self.interventions.append(Event(step, "skipped"))


class Arc(Arm):
    """arc-training at its defaults, called as its README says."""

    def open(self) -> None:
        import arc

        scaler = self.scaler if self.scaler.is_enabled() else None
        self.controller = arc.Controller(
            self.model, self.optimizer, scheduler=self.scheduler, scaler=scaler
        )

    def update(self, step: int, loss_fn: LossFunction, batch: Batch) -> None:
        action = self.controller.step(self.backward(loss_fn, batch))
        done = [
            name for name in ("should_skip", "rolled_back", "lr_reduced") if getattr(action, name)
        ]
        if done:
            self.interventions.append(Event(step, f"{action.failure_type}: {', '.join(done)}"))
        elif action.status.name != "HEALTHY":
            self.alerts.append(Event(step, str(action.failure_type or action.status.name)))
        if not action.should_skip:
            if self.clip_norm:  # the controller has already unscaled the gradients
                clip_grad_norm_(self.model.parameters(), self.clip_norm)
            self.apply()
