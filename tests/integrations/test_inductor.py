"""torch.compile's default backend, which builds C++ kernels. One model is compiled, once."""

import contextlib

import pytest
import torch
from torch._dynamo.utils import counters

import autopilot
from tests import toy
from tests.survival.launch import assert_same_bits

CONFIG = toy.QUIET | {"detectors": {"dead_neurons": {"every_steps": 10}}}


@pytest.fixture(autouse=True, scope="module")
def one_graph_for_all():
    torch.compiler.reset()
    counters.clear()
    # A pool of compilers would import torch again, and each instruction set takes a trial build.
    with torch._inductor.config.patch({"compile_threads": 1, "cpp.vec_isa_ok": False}):
        yield
    torch.compiler.reset()
    counters.clear()


class Job:
    """BatchNorm, whose buffers the kernels write, and dropout, with Inductor's own generator."""

    def __init__(self):
        self.net = toy.network(batch_norm=True, dropout=0.1)
        self.model = torch.compile(self.net, fullgraph=True)
        self.optimizer = torch.optim.AdamW(self.net.parameters(), 0.01)

    def wrap(self, run_dir=None, **config):
        options = {"config": CONFIG | config, "run_dir": run_dir, "resume": bool(run_dir)}
        return autopilot.wrap(self.model, self.optimizer, **options)

    def train(self, steps, before=None):
        """Two batches make an update, which the loop clips."""
        for step in steps:
            self.optimizer.zero_grad()
            for part in (0, 1):
                batch = toy.batch(2 * step + part)
                batch = (before and before(step, *batch)) or batch
                (toy.loss_of(self.model)(batch) / 2).backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.3)
            self.optimizer.step()
        assert counters["stats"]["unique_graphs"] == 1 and counters["inductor"]
        return dict(self.net.state_dict())


def test_a_healthy_run_keeps_its_bits():
    bare, job = Job().train(range(1, 31)), Job()
    with job.wrap() as pilot:
        assert_same_bits(job.train(range(1, 31)), bare)
    assert (pilot.decisions, toy.warnings(pilot)) == ([], [])


def test_a_bad_batch_is_skipped_and_a_bad_weight_is_rolled_back():
    job = Job()

    def faults(step, x, y):
        toy.poison(job.net, 40)(step, x, y)
        return toy.bad_batches(10)(step, x, y)

    with job.wrap() as pilot:
        state = job.train(range(1, 61), faults)
    assert [(d.step, d.actions[0]) for d in pilot.decisions] == [
        (10, "skip_step"),
        (40, "rollback"),
    ]
    assert all(tensor.isfinite().all() for tensor in state.values())
    assert toy.val_loss(job.net) < 0.5 and toy.verified(pilot) and toy.warnings(pilot) == []


def test_finite_damage_is_tested_against_a_snapshot_through_the_same_graph():
    job = Job()
    toy.damage(job.optimizer, lambda: job.net[4].weight.mul_(-8), 59)
    with job.wrap() as pilot:
        toy.train(pilot, job.model, job.optimizer, 75, style="step")
    assert "rollback" in pilot.decisions[0].actions and toy.warnings(pilot) == []
    assert toy.val_loss(job.net) < 0.5 and counters["stats"]["unique_graphs"] == 1


def test_a_resumed_run_ends_with_the_same_bits():
    def die(step, x, y):
        if step == 8:
            raise KeyError

    whole, job = Job().train(range(1, 13)), Job()
    with contextlib.suppress(KeyError), job.wrap("run", checkpoint={"every_steps": 5}) as pilot:
        job.train(pilot.batches(range(1, 13)), die)
    job = Job()
    with job.wrap("run") as pilot:
        assert pilot.steps >= 5
        assert_same_bits(job.train(pilot.batches(range(1, 13))), whole)
