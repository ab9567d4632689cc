"""Each launch runs many scenarios; a failed assertion on any rank shows in its exit code."""

import contextlib
import threading
import time

import pytest
import torch
import torch.distributed as dist

import autopilot
from autopilot._torch.private import local
from tests import toy
from tests.distributed import cluster
from tests.distributed.cluster import Job
from tests.survival import launch
from tests.survival.launch import assert_same_bits


def collectives(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    return sum(event.name.startswith("c10d::") for event in profile.events())


def healthy(kind):
    def steps(job, first, last):
        for step in range(first, last + 1):
            job.optimizer.zero_grad()
            loss = job.loss_fn(job.batch(step))
            if job is guarded:
                job.pilot.observe(loss=loss)
            loss.backward()
            job.optimizer.step()

    guarded, plain = None, Job(kind, dropout=0.1)
    steps(plain, 1, 6)
    usual = collectives(lambda: steps(plain, 7, 12))
    guarded = Job(kind, dropout=0.1)
    with guarded.wrap("healthy"):
        steps(guarded, 1, 6)  # with the sixth, the checks for mistakes gather once
        assert collectives(lambda: steps(guarded, 7, 12)) == usual + 6  # one has a snapshot
    handed_over = Job(kind, dropout=0.1)
    with handed_over.wrap("handed-over"):
        handed_over.train(12)
    for job in (guarded, handed_over):
        assert job.assert_agreement() == []
        assert_same_bits(job.learned(), plain.learned())
        assert_same_bits(list(job.plain.buffers()), list(plain.plain.buffers()))


def fault_on_the_last_rank(kind, name, fault, steps=18):
    job = Job(kind, batch_norm=name == "batch")

    def before(step, x, y):
        return fault(job, x, y) if step == 13 and job.rank == job.size - 1 else None

    with job.wrap(name):
        job.train(steps, before)
    decisions = job.assert_agreement()
    assert decisions[0].evidence["rank"] == job.size - 1
    assert f"on rank {job.size - 1}" in decisions[0].message
    assert all(buffer.isfinite().all() for buffer in job.plain.buffers())
    return decisions


def scale_weight(factor):
    def fault(job, x, y):
        local(job.plain[4].weight.data).mul_(factor)

    return fault


def bad_numbers(kind):
    (skip,) = fault_on_the_last_rank(kind, "batch", lambda job, x, y: (x * torch.nan, y))
    assert (skip.step, skip.actions) == (13, ["skip_step"])
    (back,) = fault_on_the_last_rank(kind, "weights", scale_weight(torch.nan))
    assert (back.step, back.restored_step) == (13, 10)
    if kind == "ddp":
        (back,) = fault_on_the_last_rank(kind, "slightly", scale_weight(1.1))
        assert (back.step, back.restored_step) == (16, 10)
        assert "no longer equals the others" in back.message
        decisions = fault_on_the_last_rank(kind, "heavily", scale_weight(1e3), steps=30)
        assert any(decision.restored_step == 10 for decision in decisions)


def validation_on_one_rank(kind):
    policies = [{"when": {"metric": "val_loss", "above": 2}, "do": ["restore_best", "stop"]}]
    for last in (8, 6):  # judged with the next update, and at close
        job = Job(kind)
        with job.wrap(f"validation-{last}", policies=policies) as pilot:
            job.train(3)
            best = job.weights()
            for value, until in ((1.0, 6), (3.0, last)):
                if job.rank == (job.size - 1) * (last == 8):
                    pilot.observe(val_loss=value)
                job.train(until)
        assert [(d.step, d.restored_step) for d in job.assert_agreement()] == [(6, 3)]
        assert pilot.should_stop
        assert_same_bits(job.weights(), best)


def short_of_memory(job, where, since):
    """On the last rank, from step `since` on, no more than 6 rows fit."""

    def check(here, rows):
        if here == where and job.rank == job.size - 1 and job.pilot.steps + 1 >= since and rows > 6:
            raise torch.OutOfMemoryError("CUDA out of memory")

    def in_forward(module, args, output):
        check("forward", len(output))
        output.register_hook(lambda grad: check("backward", len(grad)))

    def loss_fn(batch):
        check("before", len(batch[0]))
        loss = toy.loss_of(job.model)(batch)
        check("loss", len(batch[0]))
        return loss

    job.plain[2].register_forward_hook(in_forward)
    job.loss_fn = loss_fn


def scaled_and_accumulated():
    """An own loop with `no_sync`; an overflow on one rank is routine for all."""
    job, scaler = Job("ddp"), torch.amp.GradScaler("cpu", init_scale=8)
    config = toy.QUIET | {"checkpoint": {"every_minutes": 1e-9 if job.rank else 30}}
    job.pilot = autopilot.wrap(job.model, job.optimizer, scaler=scaler, config=config)
    with job.pilot as pilot:
        for index in pilot.batches(range(8)):
            with contextlib.nullcontext() if index % 2 else job.model.no_sync():
                loss = job.loss_fn(job.batch(index))
                pilot.observe(loss=loss)
                scaler.scale(loss * (torch.inf if (index, job.rank) == (2, 1) else 1)).backward()
            if index % 2:
                scaler.step(job.optimizer)
                scaler.update()
                job.optimizer.zero_grad()
    assert (job.assert_agreement(), scaler.get_scale()) == ([], 4)
    assert launch.checkpoints(pilot.run_dir) == [2, 3, 4]  # one rank's clock is enough


def uneven(step, x, y):
    return (x[:5], y[:5]) if dist.get_rank() == 0 else None


def out_of_memory(cases):
    roomy = Job("ddp", batch_norm=False)
    with roomy.wrap("roomy"):
        roomy.train(5, uneven)
    for number, (where, since, options) in enumerate(cases):
        job = Job("ddp", **options)
        job.plain[1].eval()  # then BatchNorm can be split, and DDP still broadcasts its buffers
        short_of_memory(job, where, since)
        with job.wrap(f"oom-{number}") as pilot:
            job.train(5, uneven)
        decisions = job.assert_agreement()
        assert {(d.step, d.evidence["rank"], *d.actions) for d in decisions} == {
            (since, job.size - 1, "halve_batch")
        }
        assert pilot.steps == 5
        if not options.get("batch_norm", True):  # no row was dropped
            torch.testing.assert_close(job.weights(), roomy.weights())


def scenarios(kind):
    healthy(kind)
    bad_numbers(kind)
    validation_on_one_rank(kind)
    if kind == "ddp":
        places = ("before", "forward", "loss", "backward")
        cases = [(where, 3, {"batch_norm": False}) for where in ("forward", "backward")]
        if dist.get_world_size() == 2:
            scaled_and_accumulated()
            cases += [(where, since, {}) for where in places for since in (1, 2, 3)]
            cases += [("backward", 3, {"batch_norm": False, "gradient_as_bucket_view": True})]
            cases += [("forward", 3, {"batch_norm": False, "find_unused_parameters": True})]
        out_of_memory(cases)


@pytest.mark.parametrize(("kind", "size"), [("ddp", 2), ("ddp", 4), ("fsdp", 2)])
def test_ranks_recover_from_one_ranks_faults_with_equal_weights(kind, size):
    assert cluster.run(size, scenarios, kind) == [0] * size


def cannot_recover(kind, where, options):
    job = Job(kind, **options)
    short_of_memory(job, where, since=6)
    with job.wrap("run", checkpoint={"every_steps": 4}):
        job.train(9, lambda step, x, y: job.pilot.updates.checkpointer.files.wait())


def restart(kind, step):
    job = Job(kind)
    with job.wrap("run", resume=True) as pilot:
        assert pilot.steps == step
        job.train(9)
    job.assert_agreement()


@pytest.mark.parametrize(
    ("kind", "where", "options", "saved"),
    [("ddp", "backward", {"find_unused_parameters": True}, 5), ("fsdp", "forward", {}, 4)],
)
def test_what_cannot_be_recovered_ends_with_the_cause_and_a_checkpoint(kind, where, options, saved):
    assert cluster.run(2, cannot_recover, kind, where, options) == [1, 1]
    end = launch.ending("run")
    assert end.status == "failed"
    assert "out of memory on rank 1" in end.message and f"step-{saved:09d}" in end.message
    assert cluster.run(2, restart, kind, saved) == [0, 0]


def rows_are_related():
    def loss_fn(batch):
        if job.rank == 1 and job.pilot.steps == 3 and len(batch[0]) > 6:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return job.model(batch[0]).std(0).mean()

    job = Job("ddp")
    job.plain[1].eval()
    job.loss_fn = loss_fn
    with (
        pytest.raises(torch.OutOfMemoryError, match=r"on rank 1.*step-000000003"),
        job.wrap("run"),
    ):
        job.train(9)
    dist.barrier()
    restart("ddp", 3)


def test_a_loss_that_one_rank_may_not_split_ends_all_ranks_together():
    assert cluster.run(2, rows_are_related) == [0, 0]


def waiting():
    seconds = 1.5
    job = Job("ddp")
    groups = [dist.new_group(), dist.new_group()]

    def await_record(step):
        while not any(d.step == step for d in launch.decided("run", "hang")):
            time.sleep(0.3)

    def deadlock():  # each rank waits in a barrier that the other joins only once it is recorded
        def release():
            await_record(6)
            dist.barrier(groups[1 - job.rank])

        threading.Thread(target=release).start()
        dist.barrier(groups[job.rank])

    def before(step, x, y):
        until = time.monotonic() + 2 * seconds
        while job.rank == 0 and step == 3 and time.monotonic() < until:
            with torch.no_grad():
                job.plain[0](x)  # a long validation on one rank
            time.sleep(0.02)
        if job.rank == 1 and step == 5:
            await_record(5)
        if step == 6:
            deadlock()
        for _ in range(30 if job.rank == 1 and step == 7 else 0):  # only this rank sees it
            job.pilot.updates.idle.count()
        return (x * torch.nan, y) if step == 8 else None

    detectors = {"hang": {"seconds": seconds}, "no_updates": {"batches": 20}}
    with job.wrap("run", detectors=detectors):
        job.train(9, before)
    decisions = job.assert_agreement()
    assert [(d.step, d.detector) for d in decisions] == [(5, "hang"), (6, "hang"), (8, "nan")]
    assert (decisions[0].evidence["where"], decisions[0].evidence["rank"]) == ("loop", 1)
    assert decisions[1].evidence["where"] == "collective"


def test_a_hang_names_the_rank_and_validation_on_one_rank_is_none():
    assert cluster.run(2, waiting) == [0, 0]


def ruined_at_the_end():
    job = Job("fsdp", batch_norm=False)
    with job.wrap("run") as pilot:
        job.train(3)
        if job.rank == 1:
            local(job.plain[0].weight.data)[0, 0] = torch.nan
    if job.rank == 0:
        assert launch.ending("run").weights_finite is False
        assert pilot.summary().verdict.level == "bad"


def test_the_verdict_sees_final_weights_that_are_not_finite_on_another_rank():
    assert cluster.run(2, ruined_at_the_end) == [0, 0]
