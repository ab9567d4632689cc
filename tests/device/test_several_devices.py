"""Jobs that span machines or devices, which stand-ins describe."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.checkpoint import filesystem

from autopilot.config.model import Snapshots
from autopilot.distributed.layout import Replicas
from autopilot.distributed.step_metrics import StepMetrics
from autopilot.loop.memory import MemoryGauge
from autopilot.loop.oom.errors import free_memory
from autopilot.state import snapshot_plan
from autopilot.state.objects import TrainingObjects
from autopilot.state.sharded import write_shards
from tests import toy
from tests.device import pretend
from tests.device.job import SNAPSHOTS, Job, on_pretend

GB = 2**30


def test_memory_is_divided_among_the_ranks_of_a_machine_and_disk_among_all(monkeypatch):
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    monkeypatch.setattr(snapshot_plan, "host_free", lambda processes: 80 * GB)
    monkeypatch.setattr(snapshot_plan, "_disk_free", lambda folder: 160 * GB)
    hosts = [(f"machine-{rank // 2}", False) for rank in range(8)]
    ranks = SimpleNamespace(rank=5, size=8, gather=lambda mine: hosts)
    model = toy.network()
    objects = TrainingObjects.of(model, torch.optim.SGD(model.parameters()), None, None)
    store = snapshot_plan.open_store(objects, ranks, Snapshots(), {"weights": {}}, Path(), print)
    memory, disk = store.limits
    assert (round(memory / GB), disk / GB) == (80 / 4 / 2, 160 / 2 / 8)


def test_every_devices_memory_is_followed(monkeypatch):
    backend = SimpleNamespace(
        memory_allocated=lambda device: (1, 7)[device.index] * GB,
        get_device_properties=lambda device: SimpleNamespace(total_memory=8 * GB),
    )
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", backend)
        gauge = MemoryGauge([torch.device("cuda:0"), torch.device("cuda:1")])
    gauge.sample(reading := StepMetrics({}))
    assert (reading.numbers["device_memory"], reading.device_free) == (8 * GB, 1 * GB)


def test_shards_are_written_without_the_copy_ahead_that_opens_gpu_0(monkeypatch):
    ahead, write = [], filesystem._write_files_from_queue

    def noting(**arguments):
        ahead.append(arguments["inflight_threshhold"])
        write(**arguments)

    monkeypatch.setattr(filesystem, "_write_files_from_queue", noting)
    write_shards({"weight": torch.ones(4)}, Path("shards"), None)
    assert ahead == [0]


def beside_the_current_device(device):
    pretend.backend.selected = 1
    job = Job(device)
    with job.wrap(checkpoint={"every_steps": 5}) as pilot:
        job.train(11, toy.poison(job.model, 11))
    assert pilot.decisions[0].restored_step == 8 and toy.warnings(pilot) == []
    assert pretend.backend.contexts == {device.index} and not pretend.backend.pinned


def test_no_context_is_opened_on_a_device_that_the_model_is_not_on():
    on_pretend(beside_the_current_device)


def test_the_cache_is_emptied_from_a_gpu_that_is_in_use(monkeypatch):
    backend = pretend.Backend()
    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: 2,
        memory_reserved=lambda index: (0, GB)[index],
        empty_cache=backend.open_context,
    )
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", cuda)
        patch.setattr(torch.accelerator, "device_index", backend.device_index)
        free_memory()
    assert backend.contexts == {1}


def without_float64(device):
    pretend.backend.has_float64 = False
    model, normalizer = toy.network().to(device), torch.nn.BatchNorm1d(2).double()
    optimizer = torch.optim.AdamW(model.parameters())
    with toy.wrap(model, optimizer, state={"normalizer": normalizer}, snapshots=SNAPSHOTS) as pilot:
        for step in range(1, 8):
            toy.poison(model, 7)(step, None, None)
            pilot.observe(
                on_device=torch.ones((), device=device), on_host=torch.tensor(0.7).double()
            )
            pilot.step(toy.loss_of(model), [part.to(device) for part in toy.batch(step)])
    assert toy.logged(pilot, "on_host")[1] == pytest.approx(0.7)
    assert pilot.decisions[0].restored_step == 4 and toy.warnings(pilot) == []


def test_float64_on_the_host_is_read_beside_a_device_that_has_none():
    on_pretend(without_float64)


def test_replicas_in_bfloat16_are_told_apart_by_a_small_change():
    model = torch.nn.Linear(256, 256, bias=False).bfloat16()
    torch.nn.init.ones_(model.weight)
    objects = SimpleNamespace(
        model=model, ddp=SimpleNamespace(parameters_to_ignore=(), _comm_hooks=())
    )
    replicas, before, after = Replicas(objects, pytest.fail), StepMetrics({}), StepMetrics({})
    replicas.add_norm(before)
    model.weight.data[0, :64] = 0
    replicas.add_norm(after)
    replicas.compare(
        merged := StepMetrics({}, weight_norms=[before.weight_norm, after.weight_norm])
    )
    assert (merged.facts["replicas_differ"], merged.facts["rank"]) == (True, 1)
