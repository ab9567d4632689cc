import os
import types
from pathlib import Path

import pytest

from autopilot.state import memory_limits

MB = 2**20
JOB = "system.slice/slurmstepd.scope/job_1"
CGROUPS = {
    "a container": (
        "0::/",
        {"memory.max": 1024 * MB, "memory.stat": f"anon {90 * MB}\nshmem {10 * MB}\nfile {MB}"},
    ),
    "a Slurm job above the task": (
        f"0::/{JOB}/step_0/task_0",
        {
            f"{JOB}/step_0/task_0/memory.max": "max",
            f"{JOB}/step_0/memory.max": 4096 * MB,
            f"{JOB}/memory.high": 1024 * MB,
            f"{JOB}/memory.stat": f"anon {100 * MB}\nshmem 0",
        },
    ),
    "version 1": (
        "5:cpu:/other\n4:memory:/slurm/job_1/step_0\n0::/",
        {
            "memory/slurm/job_1/step_0/memory.limit_in_bytes": 2**63 - 4096,
            "memory/slurm/job_1/memory.limit_in_bytes": 1024 * MB,
            "memory/slurm/job_1/memory.stat": f"rss 0\ntotal_rss {100 * MB}",
        },
    ),
    "version 1 in a container": (
        "4:memory:/docker/abc",
        {"memory/memory.limit_in_bytes": 1024 * MB},
    ),
}


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """It has 64 GB available and no limits, and this process uses 100 MB."""
    process = types.SimpleNamespace(memory_info=lambda: types.SimpleNamespace(rss=100 * MB))
    available = types.SimpleNamespace(available=2**36)
    stand_in = types.SimpleNamespace(Process=lambda: process, virtual_memory=lambda: available)
    monkeypatch.setattr(memory_limits, "psutil", stand_in)
    monkeypatch.setattr(memory_limits, "_CGROUP", Path("cgroup"))
    monkeypatch.setattr(memory_limits, "_MEMBERSHIP", Path("membership"))
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize("kind", CGROUPS)
def test_the_tightest_cgroup_up_the_tree_counts(kind):
    membership, files = CGROUPS[kind]
    Path("membership").write_text(membership)
    for name, content in files.items():
        Path("cgroup", name).parent.mkdir(parents=True, exist_ok=True)
        Path("cgroup", name).write_text(f"{content}\n")
    assert memory_limits.host_free() == 924 * MB


@pytest.mark.parametrize(
    ("variables", "megabytes"),
    [
        ({"MEM_PER_NODE": "1024"}, 824),
        ({"MEM_PER_CPU": "256", "CPUS_ON_NODE": "4"}, 824),
        ({"MEM_PER_GPU": "512", "GPUS_ON_NODE": "2"}, 824),
        ({"MEM_PER_NODE": "0"}, 65536),
        ({"MEM_PER_NODE": "lots"}, 65536),
    ],
)
def test_slurm_limits_count_without_a_cgroup(variables, megabytes, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert memory_limits.host_free(processes=2) == megabytes * MB


def test_a_limit_on_the_address_space_counts(monkeypatch):
    used = types.SimpleNamespace(rss=100 * MB, vms=700 * MB)
    memory_limits.psutil.Process().memory_info = lambda: used
    monkeypatch.setattr("resource.getrlimit", lambda _: (1024 * MB, -1))
    assert memory_limits.host_free() == 324 * MB
