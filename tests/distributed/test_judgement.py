"""The tests against a snapshot on several ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from autopilot import journal
from autopilot._torch.private import local
from autopilot.records import Observation
from tests import toy
from tests.distributed import cluster
from tests.survival import launch

STEPS, EVENT = 85, 65


def scramble(model):
    local(model[4].weight.data).mul_(-10)


def facts_of(pilot, kind="test"):
    records = journal.read(pilot.run_dir)
    return [r.facts for r in records if isinstance(r, Observation) and r.kind == kind]


def damage_is_rolled_back(kind):
    job = cluster.Job(kind)
    toy.damage(job.optimizer, lambda: scramble(job.plain), EVENT - 1)
    with job.wrap("damage"):
        job.train(STEPS)
    (rollback,) = (d for d in job.assert_agreement() if d.restored_step is not None)
    assert rollback.evidence["cause"] == "weights" and rollback.restored_step < EVENT
    assert ("paired_gain" in rollback.evidence) == (kind == "ddp")
    assert len(set(cluster.gather(repr(rollback.evidence)))) == 1


def one_rank_expects_a_change(kind):
    def before(step, x, y):
        if step == EVENT and job.rank == 1:
            job.pilot.expect_change("a new head")
        if step == EVENT:
            scramble(job.plain)

    job = cluster.Job(kind)
    with job.wrap("expected") as pilot:
        job.train(STEPS, before)
    assert job.assert_agreement() == []
    assert job.rank or [facts["reason"] for facts in facts_of(pilot, "change")] == ["a new head"]


def a_write_stands(kind):
    def before(step, x, y):
        if step == EVENT:
            scramble(job.plain)

    job = cluster.Job(kind)
    with job.wrap("written") as pilot:
        job.train(STEPS, before)
    assert job.assert_agreement() == []
    assert job.rank or len(facts_of(pilot, "change")) == 1


def a_new_task_keeps_its_bits(kind):
    def relabel(step, x, y):
        return x, (y + (step >= EVENT)) % 3

    job = cluster.Job(kind, dropout=0.1)
    with job.wrap("task") as pilot:
        job.train(STEPS, relabel)
    assert job.assert_agreement() == [] and (job.rank or facts_of(pilot))
    plain = cluster.Job(kind, dropout=0.1)
    for step in range(1, STEPS + 1):
        plain.optimizer.zero_grad()
        plain.loss_fn(relabel(step, *plain.batch(step))).backward()
        plain.optimizer.step()
    launch.assert_same_bits(job.weights(), plain.weights())


def a_low_rate_is_raised(kind):
    job = cluster.Job(kind)
    job.optimizer.param_groups[0]["lr"] = 1e-4
    with job.wrap("rate", defaults="bold"):
        job.train(EVENT)
    decisions = job.assert_agreement()
    assert [decision.actions for decision in decisions] == [["tune_lr"]], decisions


def judge(kind):
    a_low_rate_is_raised(kind)
    damage_is_rolled_back(kind)
    one_rank_expects_a_change(kind)
    a_write_stands(kind)
    a_new_task_keeps_its_bits(kind)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_ranks_judge_alike(kind):
    assert cluster.run(2, judge, kind) == [0, 0]


def measure(model, share):
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    toy.damage(optimizer, lambda: scramble(getattr(model, "module", model)), EVENT - 1)
    with toy.wrap(model, optimizer, dry_run=True) as pilot:
        for step in range(1, EVENT + 5):
            pilot.step(toy.loss_of(model), tuple(part[share] for part in toy.batch(step, 48)))
    return pilot


def measure_in_each_layout(expected):
    def sharded(*shape):
        model = toy.network()
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
        return fully_shard(model, mesh=mesh)

    measured = []
    replicated = torch.nn.parallel.DistributedDataParallel(toy.network())
    for model in (replicated, sharded(2), sharded(2, 1)):
        pilot = measure(model, slice(dist.get_rank(), None, 2))
        if dist.get_rank() == 0:
            measured.append(facts_of(pilot)[: len(expected)])
    for facts in measured:
        for found, alone in zip(facts, expected, strict=True):
            for key in ("slope", "distance", "reference_distance", "relative_distance"):
                assert found[key] == pytest.approx(alone[key], rel=1e-3, abs=1e-5)


def test_the_gradient_test_gives_the_numbers_of_a_single_process():
    alone = facts_of(measure(toy.network(), slice(None)))
    expected = [facts for facts in alone if "paired_gain" not in facts]
    assert max(facts["slope"] for facts in expected) > 1
    assert cluster.run(2, measure_in_each_layout, expected) == [0, 0]
