"""A small job with every kind of state, on any device."""

import contextlib
import copy
import traceback
from pathlib import Path

import torch

import autopilot
from autopilot._torch.tensors import map_tensors
from tests import toy
from tests.device import pretend
from tests.survival import launch

FAILURE = Path("failure.txt")
SNAPSHOTS = {"every_steps": 4, "trust_after": 1}


def enter(kind, case, args):
    try:
        case(pretend.install() if kind == pretend.NAME else torch.device(kind, 0), *args)
    except BaseException:
        FAILURE.write_text(traceback.format_exc())
        raise


def on_pretend(case):
    """For a case that needs the pretend device's counters or limits."""
    assert launch.run(enter, pretend.NAME, case, ()) == 0, FAILURE.exists() and FAILURE.read_text()


def to_host(tree):
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), tree)


@contextlib.contextmanager
def memory_limit(device, extra):
    """The device has room for only `extra` more bytes."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(device).total_memory
        share = (torch.cuda.memory_reserved(device) + extra) / total
        torch.cuda.set_per_process_memory_fraction(share, device)
        yield
        torch.cuda.set_per_process_memory_fraction(1.0, device)
    else:
        pretend.backend.capacity = pretend.backend.allocated + extra
        yield
        pretend.backend.capacity = float("inf")


class Job:
    """BatchNorm, dropout, AdamW, a schedule, a loss scale and an average of the weights."""

    def __init__(self, device, dropout=0.1, fused=True, scaled=True):
        self.device = device
        self.model = toy.network(batch_norm=True, dropout=dropout).to(device)
        self.average = copy.deepcopy(self.model).requires_grad_(False)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01, fused=fused)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self.scaler = torch.amp.GradScaler(device.type, growth_interval=5) if scaled else None

    def wrap(self, run_dir=None, **config):
        self.pilot = autopilot.wrap(
            self.model,
            self.optimizer,
            self.scheduler,
            scaler=self.scaler,
            state={"average": self.average},
            config=toy.QUIET | {"snapshots": SNAPSHOTS} | config,
            run_dir=run_dir,
            resume=run_dir is not None,
        )
        return self.pilot

    def batch(self, step):
        return tuple(part.to(self.device) for part in toy.batch(step))

    def train(self, until, before=None):
        """`before(step, x, y)` plants faults, and may return another batch."""
        for step in self.pilot.batches(range(self.pilot.steps + 1, until + 1)):
            batch = self.batch(step)
            batch = (before and before(step, *batch)) or batch
            self.loss = self.pilot.step(toy.loss_of(self.model), batch)
            self.scheduler.step()
            with torch.no_grad():
                for mean, weight in zip(
                    self.average.parameters(), self.model.parameters(), strict=True
                ):
                    mean.lerp_(weight, 0.1)

    def state(self):
        """A copy on the host, once it is checked that all of it is still on the device."""
        moments = [state["exp_avg"] for state in self.optimizer.state.values()]
        held = [*self.model.state_dict().values(), *self.average.state_dict().values(), *moments]
        assert {tensor.device for tensor in held} == {self.device}
        return to_host(
            {
                "model": dict(self.model.state_dict()),
                "optimizer": self.optimizer.state_dict()["state"],
                "average": dict(self.average.state_dict()),
                "scale": self.scaler and self.scaler.get_scale(),
            }
        )
