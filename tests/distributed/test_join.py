"""Ranks with different numbers of batches, and ranks that do not all call `wrap`."""

import datetime
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import autopilot
from autopilot import journal
from autopilot._torch import private
from autopilot.distributed import ranks
from tests import toy
from tests.distributed import cluster
from tests.survival import launch
from tests.survival.launch import assert_same_bits

CONFIG = toy.QUIET | {
    "checkpoint": {"every_steps": 4},
    "snapshots": {"every_steps": 3, "trust_after": 1},
}


def train(name, counts, accumulate=1, zero=False, before=None, batches=False):
    """Two epochs of `counts[rank]` updates. Without a `name` it is the bare loop."""
    model = DistributedDataParallel(toy.network())
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    if zero:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    pilot = name and autopilot.wrap(model, optimizer, config=CONFIG, run_dir=name)
    for epoch in range(2):
        with Join([model, optimizer] if zero else [model]):
            steps = range(1, counts[dist.get_rank()] + 1)
            for step in pilot.batches(steps) if batches else steps:
                if before and not epoch:
                    before(step, model)
                optimizer.zero_grad()
                for part in range(accumulate):
                    toy.loss_of(model)(
                        toy.batch(100 * step + 10 * part + dist.get_rank())
                    ).backward()
                optimizer.step()
    if pilot:
        pilot.close()
    return toy.weights(model), pilot


def uneven_inputs():
    original = Join.__exit__
    cases = {
        "first-is-longer": {"counts": (9, 4)},
        "first-is-shorter": {"counts": (4, 9), "accumulate": 2},
        "even": {"counts": (5, 5)},
        "zero": {"counts": (4, 9), "zero": True},
    }
    for name, case in cases.items():
        weights, pilot = train(name, **case, batches=name == "first-is-shorter")
        assert_same_bits(weights, train(None, **case)[0])
        assert (pilot.steps, pilot.decisions) == (2 * max(case["counts"]), []), name
        if dist.get_rank() == 0:
            assert list(toy.logged(pilot, "loss")) == list(range(1, pilot.steps + 1))
            assert toy.verified(pilot) and toy.warnings(pilot) == []
            assert '"change"' not in (pilot.run_dir / journal.FILE_NAME).read_text(), name

    def ruin(step, model):
        if step == 11:
            next(model.parameters()).data.fill_(torch.nan)

    weights, pilot = train("ruined", (5, 12), before=ruin)
    assert [(d.step, d.restored_step) for d in pilot.decisions] == [(11, 3)]
    assert all(weight.isfinite().all() for weight in weights.values())
    assert Join.__exit__ is original


def test_a_join_with_uneven_inputs_ends_as_the_bare_loop_does():
    assert cluster.run(2, uneven_inputs) == [0, 0]


def not_everywhere(rank):
    timeout = datetime.timedelta(seconds=60)
    meeting = Path("meeting").resolve().as_uri()
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2, timeout=timeout)
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters())
    with toy.wrap(model, optimizer):
        groups = [group for group, _ in private.group_stores()]
        assert [private.group_timeout(group) for group in groups] == [timeout] * 2

    os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
    with pytest.raises(autopilot.AutopilotError, match="Set GLOO_SOCKET_IFNAME"):
        toy.wrap(model, optimizer)

    if rank == 0:
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1))
        ranks._WARN_AFTER_SECONDS = 0.1
        with (
            pytest.warns(UserWarning, match="waiting for rank 1; every rank"),
            pytest.raises(autopilot.AutopilotError, match="rank 1 did not come in 1 s; every rank"),
        ):
            toy.wrap(model, optimizer)


def test_wrap_keeps_the_users_timeout_and_says_why_it_cannot_connect():
    assert launch.finish(*(launch.start(not_everywhere, rank) for rank in (0, 1))) == [0, 0]
