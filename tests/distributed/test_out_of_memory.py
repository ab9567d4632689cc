"""One rank runs out of memory in a loop of the script's own."""

import contextlib

import torch

from tests import toy
from tests.distributed import cluster
from tests.distributed.cluster import Job
from tests.survival import launch


def fail(*_):
    raise torch.OutOfMemoryError("CUDA out of memory")


def train(job, name, updates, where=None, accumulation=1):
    """From the second update on, the last rank fits 6 rows, in its last batch of each update."""

    def check(module, args, output):
        if where and job.rank == job.size - 1 and is_short and len(output) > 6:
            fail() if where == "forward" else output.register_hook(fail)

    job.plain[2].register_forward_hook(check)
    with job.wrap(name) as pilot:
        for update in updates:
            job.optimizer.zero_grad()
            for index in range(accumulation):
                is_last = index == accumulation - 1
                is_short = update > 0 and is_last
                with contextlib.nullcontext() if is_last else job.model.no_sync():
                    toy.loss_of(job.model)(job.batch(2 * update + index)).backward()
            job.optimizer.step()
    return pilot


def one_rank_is_short():
    cases = [("forward", 1, {}), ("forward", 2, {}), ("backward", 1, {})]
    cases += [("backward", 2, {}), ("backward", 1, {"find_unused_parameters": True})]
    for number, (where, accumulation, options) in enumerate(cases):
        roomy, job = (Job("ddp", batch_norm=False, **options) for _ in range(2))
        kept = range(4) if where == "forward" else (0, 2, 3)
        train(roomy, f"roomy-{number}", kept, None, accumulation)
        pilot = train(job, f"short-{number}", range(4), where, accumulation)
        decisions = job.assert_agreement()
        assert {(d.evidence["rank"], *d.actions) for d in decisions} == {(1, "halve_batch")}
        assert pilot.steps == len(kept)
        torch.testing.assert_close(job.weights(), roomy.weights())


def test_under_ddp_the_others_never_wait_in_vain():
    assert cluster.run(2, one_rank_is_short) == [0, 0]


def sharded():
    train(Job("fsdp"), "run", range(4), "forward")


def test_under_fsdp_all_ranks_fail_with_the_cause():
    assert cluster.run(2, sharded) == [1, 1]
    assert "rank 1 raised OutOfMemoryError" in launch.ending("run").message
