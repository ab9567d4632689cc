"""One job, bare and under a real cap."""

import resource
import sys
import tempfile
import time
from statistics import median

import psutil
import torch

import autopilot
from benchmarks.out_of_memory.allocations import Allocations, activation_bytes
from benchmarks.out_of_memory.jobs import Job, build, train

SHARE, SIZE = 0.4, 8
MOST_TIME, MOST_DIFFERENCE = 1.7, 1e-4
CODE_BYTES = 4 << 20
CPU = torch.device("cpu")


def timed_step(job: Job, optimizer: torch.optim.Optimizer, seed: int, cap: int) -> float:
    torch.manual_seed(seed)
    resource.setrlimit(resource.RLIMIT_AS, (cap, resource.RLIM_INFINITY))
    began = time.process_time()
    try:
        train(job, optimizer, 1)
        return time.process_time() - began
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))


def measure(name: str, steps: int) -> None:
    torch.set_num_threads(1)
    with Allocations() as allocations:
        needed = activation_bytes(*build(name, SIZE, CPU), allocations)
    (bare, bare_optimizer), (job, optimizer) = (build(name, SIZE, CPU) for _ in range(2))
    bare_seconds, seconds = [], []
    config = {"tracker": "none", "progress": "off", "report": False}
    with (
        tempfile.TemporaryDirectory() as folder,
        autopilot.wrap(job.model, optimizer, config=config, run_dir=folder) as pilot,
    ):
        # The first step also makes the gradients and the momentum, and loads code.
        state = CODE_BYTES + 2 * sum(p.nbytes for p in job.model.parameters() if p.requires_grad)
        for step in range(steps):  # in turn, so that both meet the same load on the machine
            bare_seconds.append(timed_step(bare, bare_optimizer, step, resource.RLIM_INFINITY))
            held = psutil.Process().memory_info().vms + (0 if step else state)
            seconds.append(timed_step(job, optimizer, step, held + int(SHARE * needed)))
    ratio, usual = sum(seconds) / sum(bare_seconds), median(seconds) / median(bare_seconds)
    pairs = zip(job.model.state_dict().values(), bare.model.state_dict().values(), strict=True)
    difference = max(float((one - other).abs().max()) for one, other in pairs)
    remedies = [d.changes[0].split(",")[0] for d in pilot.decisions if d.detector == "oom"]
    figures = f"{difference:.0e} | {usual:.2f} | {ratio:.2f}"
    print(f"| {name} | {needed / 2**20:.0f} | {remedies[-1]} | {figures} |", flush=True)
    sys.exit(ratio > MOST_TIME or difference > MOST_DIFFERENCE)
