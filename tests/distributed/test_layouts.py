"""Ranks that hold different parts of a model or an optimizer. Each launch runs many cases."""

import contextlib
import gc
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

import autopilot
from autopilot._torch.private import local
from tests import toy
from tests.distributed import cluster
from tests.distributed.cluster import whole
from tests.survival import launch
from tests.survival.launch import assert_same_bits

CONFIG = toy.QUIET | {
    "checkpoint": {"every_steps": 4, "on_error": False},  # a crash stands for a kill
    "snapshots": {"every_steps": 3, "trust_after": 1},
}


def batch_for(model, step):
    """Ranks that split a layer between them work on the same rows."""
    return toy.batch(100 * step + dist.get_rank() // getattr(model, "ranks_a_batch", 1))


def train(build, run_dir, steps, crash_at=None, before=None):
    gc.freeze()  # a run searches the interpreter's objects, and need not see earlier cases'
    model, optimizer = build()
    pilot = autopilot.wrap(model, optimizer, config=CONFIG, run_dir=run_dir, resume=True)
    first = pilot.steps
    with contextlib.suppress(KeyError), pilot:
        for step in pilot.batches(range(first + 1, steps + 1)):
            if step == crash_at:
                raise KeyError
            if before:
                before(step, optimizer)
            pilot.step(toy.loss_of(model), batch_for(model, step))
    dist.barrier()
    return [whole(p) for p in model.parameters()], pilot, first


def resumes_with_the_same_bits(build, name):
    expected, *_ = train(build, f"{name}-whole", 10)
    train(build, name, 10, crash_at=7)
    resumed, pilot, first = train(build, name, 10)
    assert first == 4 and toy.warnings(pilot) == []
    assert_same_bits(resumed, expected)
    return expected


def rolls_back_with_the_same_bits(build, name):
    """A weight turns NaN on the last rank. The result is that of a loop without the lost steps."""

    def run(name, steps):
        model, optimizer = build()
        config = CONFIG | {"policies": {"when": "nan", "do": "rollback"}, "checkpoint": False}
        pilot = name and autopilot.wrap(model, optimizer, config=config, run_dir=name)
        for step in steps:
            if step == 8 and dist.get_rank() == dist.get_world_size() - 1:
                local(next(model.parameters())).data[0, 0] = torch.nan
            optimizer.zero_grad()
            toy.loss_of(model)(batch_for(model, step)).backward()
            optimizer.step()
        if pilot:
            pilot.close()
        return [whole(p) for p in model.parameters()], pilot

    weights, pilot = run(f"{name}-damaged", range(1, 11))
    (decision,) = pilot.decisions
    assert decision.restored_step > 0 and toy.warnings(pilot) == []
    assert_same_bits(weights, run(None, [*range(1, decision.restored_step + 1), 9, 10])[0])


def is_served(build, name):
    rolls_back_with_the_same_bits(build, name)
    resumes_with_the_same_bits(build, name)
    model, _ = build()
    norm_and_clip_are_true(model, f"{name}-norm", lambda: own_norm(model.parameters()))


def norm_and_clip_are_true(model, name, true_norm, loss=None, is_stage=False, sync=None):
    """`true_norm()` gives the norm of the gradients as they are.

    A stage's backward pass starts from the next one's gradient, here a made-up one.
    """
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    config = toy.QUIET | {"clip_norm": 0.01}
    with autopilot.wrap(model, optimizer, config=config, run_dir=name) as pilot:
        batch = batch_for(model, 0)
        if is_stage:
            model(batch[0]).backward(batch[0][:, :3] / 32)
        else:
            (loss or toy.loss_of(model))(batch).backward()
        if sync:
            sync()
        expected = max(cluster.gather(true_norm()))
        optimizer.step()
        assert true_norm() == pytest.approx(0.01, rel=1e-3)
    if dist.get_rank() == 0:
        assert toy.logged(pilot, "grad_norm") == {1: pytest.approx(expected, rel=1e-5)}


def own_norm(parameters):
    return float(torch.cat([whole(p.grad).flatten() for p in parameters]).norm())


def norm_over(model, ranks):
    norms = cluster.gather(own_norm(model.parameters()))
    return float(torch.tensor([norms[rank] for rank in ranks]).norm())


def stage():
    """Each rank has weights of its own, and the last has another shape."""
    model = toy.network(seed=dist.get_rank())
    if dist.get_rank():
        model.append(nn.Linear(3, 3))
    return model, torch.optim.Adam(model.parameters(), 0.01)


def equal_stage():
    model = toy.network(seed=dist.get_rank())
    return model, torch.optim.Adam(model.parameters(), 0.01)


def zero():
    model = DistributedDataParallel(toy.network())
    return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)


def unsharded():
    model = DistributedDataParallel(toy.network())
    return model, torch.optim.Adam(model.parameters(), 0.01)


def sharded():
    model = fully_shard(toy.network())
    return model, torch.optim.Adam(model.parameters(), 0.01)


def tensor_parallel(mesh, data_mesh=None):
    """Two layers are split by columns and rows, and the last is whole."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8), nn.Linear(8, 3))
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if data_mesh is not None:
        fully_shard(model, mesh=data_mesh)
    model.ranks_a_batch = mesh.size()
    return model, torch.optim.Adam(model.parameters(), 0.01)


def quantized_shards():
    from torchao.optim import AdamW8bit

    torch.manual_seed(0)
    model = fully_shard(nn.Sequential(nn.Linear(8, 1024), nn.Linear(1024, 3)))
    return model, AdamW8bit(model.parameters())


def zero_rolls_back_as_the_plain_optimizer_does():
    def ruin(step, optimizer):
        for state in getattr(optimizer, "optim", optimizer).state.values() if step == 8 else ():
            state["exp_avg"].view(-1)[0] = torch.nan

    weights, pilot, _ = train(zero, "zero-ruined", 14, before=ruin)
    assert [d.actions[0] for d in pilot.decisions] == ["rollback"]
    assert_same_bits(weights, train(unsharded, "plain-ruined", 14, before=ruin)[0])
    model = DistributedDataParallel(toy.network())
    overlapped = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.Adam, overlap_with_ddp=True, lr=0.01
    )
    with pytest.raises(autopilot.AutopilotError, match="overlap_with_ddp"):
        toy.wrap(model, overlapped)


def fsdp1_is_refused_where_it_shards():
    inner = toy.network()
    model = FullyShardedDataParallel(inner, device_id=torch.device("cpu"), use_orig_params=True)
    for given in (model, inner):
        with pytest.raises(autopilot.AutopilotError, match="fully_shard"):
            toy.wrap(given, torch.optim.SGD(model.parameters()))
    model = FullyShardedDataParallel(
        toy.network(), device_id=torch.device("cpu"), sharding_strategy=ShardingStrategy.NO_SHARD
    )
    norm_and_clip_are_true(model, "no-shard", lambda: own_norm(model.parameters()))


def partial_gradients():
    mesh = init_device_mesh("cpu", (2,))
    plan = {"0": SequenceParallel(use_local_output=True)}
    model = parallelize_module(nn.Sequential(nn.LayerNorm(8)), mesh, plan)

    def loss(batch):
        return (model(batch[0][None]) - 1).square().mean()

    norm_and_clip_are_true(model, "partial", lambda: own_norm(model.parameters()), loss)


def experts_beside_shared_weights():
    plain = toy.network(seed=dist.get_rank())
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(plain, ["4.weight"])
    model = DistributedDataParallel(plain)

    def true_norm():
        shared = own_norm(p for p in plain.parameters() if p is not plain[4].weight)
        return float(torch.tensor([shared, *cluster.gather(own_norm([plain[4].weight]))]).norm())

    norm_and_clip_are_true(model, "experts", true_norm)


def average_gradients(parameters):
    for p in parameters:
        dist.all_reduce(p.grad)
        p.grad /= dist.get_world_size()


def stages_that_share_a_weight(is_stage):
    """Without a stage that lacks a loss, they are experts beside a common layer."""
    model = toy.network(seed=dist.get_rank())
    tied = model[0].weight
    dist.broadcast(tied.data, 0)

    def true_norm():
        own = own_norm(p for p in model.parameters() if p is not tied)
        return float(torch.tensor([own_norm([tied]), *cluster.gather(own)]).norm())

    options = {"is_stage": is_stage and dist.get_rank() == 0}
    options["sync"] = lambda: average_gradients([tied])
    norm_and_clip_are_true(model, f"tied-{is_stage}", true_norm, **options)


def independent_models_keep_the_bits_of_their_own_clip():
    def run(guarded):
        model, optimizer = stage()
        pilot = guarded and toy.wrap(model, optimizer, clip_norm=0.5)
        for step in range(6):
            optimizer.zero_grad()
            (toy.loss_of(model)(toy.batch(step)) * 10 ** dist.get_rank()).backward()
            if not pilot:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        if pilot:
            pilot.close()
        return toy.weights(model)

    assert_same_bits(run(True), run(False))


def each_rank_resumes_its_own_state_object():
    for resumed in (False, True):
        model, optimizer = unsharded()
        queue = nn.BatchNorm1d(2)
        queue.running_mean += 0 if resumed else 1 + dist.get_rank()
        options = {"config": CONFIG, "run_dir": "queues", "resume": True}
        with autopilot.wrap(model, optimizer, state={"queue": queue}, **options) as pilot:
            toy.train(pilot, model, optimizer, 1)
        dist.barrier()
    assert queue.running_mean.tolist() == [1 + dist.get_rank()] * 2


def a_stage_writes_no_checkpoint_alone():
    model, optimizer = equal_stage()
    config = CONFIG | {"close_seconds": 0.2}
    pilot = autopilot.wrap(model, optimizer, config=config, run_dir="apart")
    toy.train(pilot, model, optimizer, 2)
    for rank in range(2):
        if rank == dist.get_rank():
            pilot.close()
        dist.barrier()
    assert launch.checkpoints("apart") == []


def a_real_pipeline():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    def run(name, steps, ruin_at=None):
        """Without a `name` it is the bare loop. Both stages start with the same weights."""
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        pipeline_stage = PipelineStage(model, rank, 2, torch.device("cpu"))
        schedule = ScheduleGPipe(pipeline_stage, 2, nn.functional.cross_entropy)
        config = CONFIG | {"policies": {"when": "nan", "do": "rollback"}}
        pilot = name and autopilot.wrap(model, optimizer, config=config, run_dir=name)
        norms = []
        for step in steps:
            if step == ruin_at and rank == 1:
                model[0].weight.data[0, 0] = torch.nan
            x, y = toy.batch(step)
            optimizer.zero_grad()
            schedule.step(target=y) if rank else schedule.step(x)
            norms.append(norm_over(model, (0, 1)))
            optimizer.step()
        if pilot:
            pilot.close()
        return toy.weights(model), norms, pilot

    rank = dist.get_rank()
    weights, norms, pilot = run("pipeline", range(1, 11), ruin_at=8)
    (decision,) = pilot.decisions
    assert_same_bits(weights, run(None, [*range(1, decision.restored_step + 1), 9, 10])[0])
    if rank == 0:
        logged = list(toy.logged(pilot, "grad_norm").values())
        assert logged == pytest.approx(norms, rel=1e-5, nan_ok=True)


def import_libraries():
    import torch.distributed.pipelining  # noqa: F401
    import torchao.optim  # noqa: F401


def on_two_ranks():
    resumes_with_the_same_bits(stage, "stages")
    resumes_with_the_same_bits(equal_stage, "equal-stages")
    first = dist.get_rank() == 0
    model, _ = stage()
    norm_and_clip_are_true(model, "stage-norm", lambda: norm_over(model, (0, 1)), is_stage=first)
    model = toy.network()
    norm_and_clip_are_true(model, "twin-stages", lambda: norm_over(model, (0, 1)), is_stage=first)
    stages_that_share_a_weight(is_stage=True)
    stages_that_share_a_weight(is_stage=False)
    independent_models_keep_the_bits_of_their_own_clip()
    a_stage_writes_no_checkpoint_alone()
    each_rank_resumes_its_own_state_object()
    experts_beside_shared_weights()
    weights = resumes_with_the_same_bits(zero, "zero")
    assert_same_bits(weights, train(unsharded, "unsharded", 10)[0])
    with pytest.raises(autopilot.AutopilotError, match="written without sharding"):
        train(sharded, "unsharded", 12)
    zero_rolls_back_as_the_plain_optimizer_does()
    fsdp1_is_refused_where_it_shards()
    partial_gradients()
    is_served(partial(tensor_parallel, init_device_mesh("cpu", (2,))), "tp")
    rolls_back_with_the_same_bits(sharded, "fsdp")
    rolls_back_with_the_same_bits(unsharded, "ddp")
    with torch.compiler.set_stance("force_eager"):
        resumes_with_the_same_bits(quantized_shards, "quantized")
    a_real_pipeline()


def on_four_ranks():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))

    def sharded_stage():
        model = fully_shard(toy.network(), mesh=mesh["dp"])  # equal at first, and then not
        return model, torch.optim.Adam(model.parameters(), 0.01)

    model, _ = sharded_stage()
    first = dist.get_rank() < 2
    norm_and_clip_are_true(model, "pp-fsdp-norm", lambda: norm_over(model, (0, 2)), is_stage=first)
    model, _ = sharded_stage()
    norm_and_clip_are_true(model, "two-models", lambda: own_norm(model.parameters()))
    resumes_with_the_same_bits(sharded_stage, "pp-fsdp")
    group, seed = mesh["dp"].get_group(), dist.get_rank() // 2
    model = DistributedDataParallel(toy.network(seed), process_group=group)
    norm_and_clip_are_true(model, "pp-ddp-norm", lambda: norm_over(model, (0, 2)), is_stage=first)
    model = toy.network(seed)

    def sync_copies():
        for p in model.parameters():
            dist.all_reduce(p.grad, group=group)

    options = {"is_stage": first, "sync": sync_copies}
    norm_and_clip_are_true(model, "pp-by-hand", lambda: norm_over(model, (0, 2)), **options)
    model = fully_shard(toy.network(), mesh=mesh)
    norm_and_clip_are_true(model, "hsdp-norm", lambda: own_norm(model.parameters()))
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    is_served(partial(tensor_parallel, mesh["tp"], mesh["dp"]), "tp-fsdp")

    with pytest.raises(autopilot.AutopilotError, match="different weights for each of 2 ranks"):
        train(equal_stage, "equal-stages", 12)
    weights, _, first = train(zero, "zero", 12)
    assert first == 10
    assert_same_bits(weights, train(unsharded, "unsharded", 12)[0])


def test_stages_experts_and_zero_have_the_true_norm_and_their_own_state():
    assert cluster.run(2, on_two_ranks, prepare=import_libraries) == [0, 0]
    files = {path.name for path in Path("stages/checkpoints/step-000000010").iterdir()}
    assert files == {"manifest.json", "training.pt", "rank-0.pt", "rank-1.pt"}
    assert not list(Path("unsharded/checkpoints").glob("*/rank-*"))
    assert cluster.run(4, on_four_ranks) == [0] * 4
