from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from autopilot.diagnostics import gradient_stats
from autopilot.diagnostics.layers import DeadUnitSampler
from autopilot.diagnostics.preflight import preflight
from tests.diagnostics.kit import (
    classify,
    diagnoser_of,
    hook_count,
    mlp,
    rows,
    stateful_mlp,
    untouched,
)


class Log(nn.Module):
    def forward(self, x):
        return x.log()


@pytest.mark.parametrize("given", ["wrapper", "inner"])
def test_a_compiled_model_is_never_compiled_again(given):
    graphs = []
    torch.compiler.reset()
    inner = mlp(act=nn.ReLU(), odd=Log())
    compiled = torch.compile(inner, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    model = compiled if given == "wrapper" else inner
    optimizer = torch.optim.SGD(model.parameters())
    loss_fn, batch = classify(compiled), rows(64)
    loss_fn(batch).backward()
    diagnoser, sampler = diagnoser_of(model, optimizer, Path()), DeadUnitSampler(model)
    assert diagnoser.explain("nan", 1, loss_fn=loss_fn, batch=batch)["where"] == "odd"
    assert "odd (Log)" in preflight(model, optimizer, loss_fn, batch).failures[0].message
    diagnoser.explain("nan", 2)
    sampler.arm()
    assert given == "inner" or hook_count(model) == 0
    loss_fn(batch).backward()
    assert sampler.collect() is None
    diagnoser.close()
    loss_fn(batch).backward()
    assert len(graphs) == 1


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield lambda: dist.group.WORLD._get_sequence_number_for_group()
    dist.destroy_process_group()


def test_ddp_runs_alone_and_trains_on(process_group):
    model = DistributedDataParallel(stateful_mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loss_fn, batch = classify(model), rows()
    loss_fn(batch).backward()
    diagnoser = diagnoser_of(model, optimizer, Path())

    def gathering(batch):
        dist.all_reduce(torch.ones(1))
        return loss_fn(batch)

    collectives = process_group()
    with untouched(model, optimizer):
        found = diagnoser.explain("stall", 1, loss_fn=loss_fn, batch=batch)
        refused = diagnoser.explain("stall", 1, loss_fn=gathering, batch=batch)
        report = preflight(model, optimizer, loss_fn, batch)
    assert process_group() == collectives
    assert {layer["name"] for layer in found["layers"]} == {"first", "norm", "head"}
    assert "rerun_failed" not in found and "allreduce" in refused["rerun_failed"]
    assert report.ok and report.checks[-1].status == "ok"
    loss_fn(batch).backward()
    assert process_group() > collectives


def test_a_sharded_model_is_read_but_not_run(process_group):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(mlp(), mesh=init_device_mesh("cpu", (1,)))
    optimizer = torch.optim.AdamW(model.parameters())
    loss_fn, batch = classify(model), rows()
    loss_fn(batch).backward()
    collectives = process_group()
    assert gradient_stats(model, optimizer)["head.weight"]["std"] > 0
    assert "sharded" in str(preflight(model, optimizer, loss_fn, batch))
    model.head.bias.detach().to_local()[0] = torch.nan
    found = diagnoser_of(model, optimizer, Path()).explain("nan", 1, loss_fn=loss_fn, batch=batch)
    assert found["where"] == "head.bias" and "sharded" in found["rerun_failed"]
    assert process_group() == collectives
