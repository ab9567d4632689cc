import os
import pickle
import resource
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import autopilot
from autopilot._torch.private import local
from autopilot.records import End, Start
from tests import toy
from tests.distributed import cluster
from tests.distributed.cluster import Job
from tests.survival import launch
from tests.survival.damage import Pickled, sign
from tests.survival.job import CrashError
from tests.survival.launch import assert_same_bits, checkpoints, records

EXAMPLE = Path(__file__).parents[2] / "examples" / "distributed.py"


def fly(kind, run_dir, crash_at=None, signal_at=None, **ddp):
    job = Job(kind, dropout=0.2, **ddp)

    def before(step, x, y):
        if step == crash_at:
            raise CrashError
        if step == signal_at and job.rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        if step == 9 and job.rank == 0:  # still waiting for the other ranks at the checkpoint
            job.pilot.observe(val_loss=1.0)
        if step == 12 and job.rank == 1:
            local(job.plain[0].weight.data).fill_(torch.nan)

    with job.wrap(run_dir, resume=True, checkpoint={"every_steps": 4}):
        job.train(15, before)
    decisions = job.assert_agreement()
    assert [d.restored_step for d in decisions] == [5], [(d.step, d.message) for d in decisions]
    return job.learned() | {"buffers": list(job.plain.buffers())}


def same_bits(kind):
    for name, ddp in {"usual": {}, "own-buffers": {"broadcast_buffers": False}}.items():
        expected = fly(kind, f"{name}-whole", **ddp)
        with pytest.raises(CrashError):
            fly(kind, name, crash_at=10, **ddp)
        dist.barrier()
        with pytest.raises(SystemExit) as exit_:
            fly(kind, name, signal_at=13, **ddp)
        assert exit_.value.code == 143
        assert checkpoints(name)[-1] == 13  # on disk before any rank leaves
        dist.barrier()
        assert_same_bits(fly(kind, name, **ddp), expected)
        assert checkpoints(name)[-1] == 15
        if kind == "fsdp":
            break
    if dist.get_rank() == 0:
        torch.save(expected, "expected.pt")


def other_size(kind, run_dir):
    job = Job(kind, dropout=0.2)
    with job.wrap(run_dir, resume=True) as pilot:
        assert pilot.steps == 15
        expected = torch.load("expected.pt")
        assert_same_bits(job.learned(), {part: expected[part] for part in ("weights", "optimizer")})
        job.train(17)
    job.assert_agreement()


@pytest.mark.parametrize(
    ("kind", "run_dir", "size", "then"), [("ddp", "own-buffers", 3, 2), ("fsdp", "usual", 2, 3)]
)
def test_ranks_resume_with_the_same_bits_and_at_another_world_size(kind, run_dir, size, then):
    assert cluster.run(size, same_bits, kind) == [0] * size
    assert cluster.run(then, other_size, kind, run_dir) == [0] * then
    assert f"of {size} ranks and there are now {then}" in launch.warnings(run_dir)
    assert [start.step for start in records(run_dir, Start)] == [0, 9, 13, 15]
    model = toy.network(batch_norm=True)
    model.load_state_dict(torch.load(f"{run_dir}/best.pt", weights_only=True), strict=True)
    if kind == "fsdp":
        newest = Path(run_dir, "checkpoints/step-000000017")
        (newest / "sharded/.metadata").write_bytes(pickle.dumps(Pickled()))
        sign(newest)
    else:
        Path(run_dir, "checkpoints/step-000000017/model.pt").unlink()
    optimizer = torch.optim.Adam(model.parameters())
    with autopilot.wrap(model, optimizer, config=toy.QUIET, run_dir=run_dir, resume=True) as pilot:
        assert pilot.steps == 15
    assert not Path("code-ran").exists()
    assert_same_bits(dict(model.named_parameters()), torch.load("expected.pt")["weights"])


def full_disk_on_one_rank():
    def before(step, x, y):
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
        limit = 512 if job.rank == 1 and step < 6 else unlimited
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, unlimited))

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    job = Job("fsdp")
    with job.wrap("run", checkpoint={"every_steps": 2, "keep": 9}):
        job.train(8, before)


def test_shards_that_one_rank_cannot_write_cost_only_that_checkpoint():
    assert cluster.run(2, full_disk_on_one_rank) == [0, 0]
    assert 2 not in checkpoints("run") and 8 in checkpoints("run")
    assert "File too large" in launch.warnings("run")


def close_late():
    job = Job("ddp")
    pilot = job.wrap("run", checkpoint={"every_steps": 100})
    job.train(3)
    dist.destroy_process_group()
    pilot.close()


def test_rank_0_writes_the_last_checkpoint_once_the_group_is_gone():
    assert cluster.run(2, close_late) == [0, 0]
    assert checkpoints("run") == [3]


def torchrun(*arguments):
    """Its ranks are forked, so that none imports torch anew. They get a new process's signals."""
    from torch.distributed import run

    def reset_signals():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, signal.SIG_DFL)

    os.register_at_fork(after_in_child=reset_signals)
    run.main(["--run-path", "--start-method=fork", *arguments])


def test_a_hung_loader_under_torchrun_is_restarted_and_finishes():
    options = ["--nproc-per-node=2", "--max-restarts=1", "--local-addr=127.0.0.1"]
    options += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    script = [str(EXAMPLE), "--run-dir=run", "--tracker=none", "--hang-seconds=3", "--hang"]
    assert launch.run(torchrun, *options, *script) == 0
    (hang,) = launch.decided("run", "hang")
    assert (hang.actions, hang.evidence["where"], hang.evidence["rank"]) == (["restart"], "data", 1)
    assert [end.status for end in records("run", End)] == ["interrupted", "finished"]
    assert records("run", Start)[1].step > 0
    assert launch.ending("run").step == 96
    launch.verified("run")


def sharded_average():
    def train(run_dir, steps):
        job = Job("fsdp", batch_norm=False)
        average = [p.detach().clone() for p in job.plain.parameters()]

        def update_average(step, x, y):
            for mine, parameter in zip(average, job.plain.parameters(), strict=True):
                mine.lerp_(parameter.detach(), 0.1)

        with job.wrap(run_dir, resume=True, checkpoint={"every_steps": 4}) as pilot:
            began_at = pilot.steps
            job.train(steps, update_average)
        return began_at

    train("run", 12)
    assert "averages" in torch.load("run/checkpoints/step-000000012/rank-0.pt")
    assert train("run", 14) == 12


def test_a_sharded_run_with_a_weight_average_resumes():
    assert cluster.run(2, sharded_average) == [0, 0]
