"""Jobs that span machines or devices, which stand-ins describe."""

from pathlib import Path
from types import SimpleNamespace

import torch
from torch.distributed.checkpoint import filesystem

from autopilot.config.model import Snapshots
from autopilot.distributed.step_metrics import StepMetrics
from autopilot.loop.memory import MemoryGauge
from autopilot.state import snapshot_plan
from autopilot.state.objects import TrainingObjects
from autopilot.state.sharded import write_shards
from tests import toy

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
