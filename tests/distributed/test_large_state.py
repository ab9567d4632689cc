"""What a large state does on several ranks, shown on a small one by lowering the thresholds."""

import json
import os
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import autopilot
from autopilot._torch.private import local
from autopilot.state import checkpoint_folder, checkpoint_writer, sharded, snapshot_plan
from tests import toy
from tests.distributed import cluster
from tests.distributed.cluster import Job
from tests.survival.launch import assert_same_bits

ROLLBACK = [{"when": "nan", "do": "rollback"}]


def store_of(job):
    return job.pilot.updates.snapshots.store


def poison(job, at):
    def before(step, x, y):
        if step == at and job.rank == 1:
            local(job.plain[0].weight.data).fill_(torch.nan)

    return before


def one_copy():
    vars(os).pop("memfd_create", None)  # as in conda's builds of Python
    snapshot_plan.SMALL_BYTES = 0
    for run_dir, memory_mb in {"memory": None, "disk": 0}.items():
        job = Job("ddp", broadcast_buffers=False)
        snapshots = {"every_steps": 5, "trust_after": 1, "memory_mb": memory_mb}
        with job.wrap(run_dir, snapshots=snapshots, policies=ROLLBACK) as pilot:
            job.train(10)
            then = job.learned(), toy.weights(job.plain)
            pilot.observe(val_loss=1.0)
            job.train(18)
            dist.barrier()
            if memory_mb is None:
                first, second = cluster.gather(store_of(job).memory.lent)
                assert second < first / 5
                if job.rank:
                    store_of(job).drop(15)
            else:
                sizes = [
                    max(
                        path.stat().st_size for path in Path(run_dir).glob(f"snapshots/{r}/**/*.pt")
                    )
                    for r in ("rank-0", "rank-1")
                ]
                assert sizes[1] < sizes[0] / 2
                dist.barrier()  # both have listed the files
                if job.rank:
                    Path(run_dir, "snapshots/rank-1/15.pt").unlink()
            job.train(19, poison(job, 19))
            # One rank has lost step 15, so all go to step 10, each with its own buffers.
            assert_same_bits((job.learned(), toy.weights(job.plain)), then)
            job.train(26)
            if memory_mb is None:  # a better validation, which is decided only at the close
                pilot.observe(val_loss=0.5)
                then = None, toy.weights(job.plain)
        assert [d.restored_step for d in job.assert_agreement()] == [15, 10]
        dist.barrier()
        assert_same_bits(pilot.best_state_dict(), then[1])


def test_ddp_holds_one_copy_a_machine_and_all_ranks_fall_back_alike():
    assert cluster.run(2, one_copy) == [0, 0]


def unfreezing():
    snapshot_plan.SMALL_BYTES = 0
    job = Job("ddp")
    job.optimizer = torch.optim.Adam(job.plain[4].parameters(), 0.01)
    with job.wrap("run", policies=ROLLBACK):
        job.train(5)
        then = job.weights()
        job.train(7)
        job.optimizer.add_param_group({"params": job.plain[0].parameters()})
        job.train(10, poison(job, 10))
        assert store_of(job).is_shared
    assert_same_bits(job.weights(), then)


def test_weights_that_are_unfrozen_later_join_the_shared_snapshots():
    assert cluster.run(2, unfreezing) == [0, 0]


def nothing_whole_on_rank_0(run_dir, memory_mb):
    checkpoint_writer._GATHERED_BYTES = 0
    read, fingerprint = [], checkpoint_folder.fingerprint

    def noting(path):
        read.append(path.name)
        return fingerprint(path)

    def noting_thread(*arguments):
        in_background.append(threading.current_thread() is not threading.main_thread())
        write_shards(*arguments)

    in_background, write_shards = [], sharded.write_shards
    sharded.write_shards = noting_thread
    checkpoint_folder.fingerprint = sharded.fingerprint = noting
    sharded.full_tensor = None
    config = {"checkpoint": {"every_steps": 4}, "snapshots": {"memory_mb": memory_mb}}
    job = Job("fsdp")
    with job.wrap(run_dir, resume=True, **config) as pilot:
        job.train(2)
        pilot.observe(val_loss=1.0)
        best = job.weights()
        job.train(9)
    assert {name for name in read if name.endswith(".distcp")} == {f"__{job.rank}_0.distcp"}
    assert any(in_background) == (memory_mb is None)  # only a staged copy is written there
    read.clear()
    expected, job = job.learned(), Job("fsdp")
    with job.wrap(run_dir, resume=True, **config) as pilot:
        assert_same_bits(job.learned(), expected)
        files = json.loads(Path(run_dir, "checkpoints/step-000000009/manifest.json").read_text())
        checked = [name for names in cluster.gather(read) for name in names]
        assert len(read) < len(checked) == len(files["checkpoint"]["files"])
        pilot.updates.snapshots.restore("best")
        assert_same_bits(job.weights(), best)
    if job.rank == 0:
        torch.save(best, "best.pt")


@pytest.mark.parametrize("memory_mb", [None, 0], ids=["staged", "in place"])
def test_no_rank_gathers_or_checksums_a_whole_sharded_model(memory_mb):
    assert cluster.run(2, nothing_whole_on_rank_0, "run", memory_mb) == [0, 0]
    model = toy.network(batch_norm=True)
    optimizer = torch.optim.Adam(model.parameters())
    with autopilot.wrap(model, optimizer, config=toy.QUIET, run_dir="run", resume=True) as pilot:
        best = pilot.best_state_dict()
    expected = torch.load("best.pt")
    assert_same_bits({name: best[name] for name in expected}, expected)
