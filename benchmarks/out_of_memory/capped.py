"""One job, bare and then under a real cap."""

import resource
import sys
import tempfile
import time

import psutil
import torch

import autopilot
from benchmarks.out_of_memory.allocations import Allocations, activation_bytes
from benchmarks.out_of_memory.jobs import build, train

SHARE, SIZE, STEPS = 0.4, 16, 30
MOST_TIME, MOST_DIFFERENCE = 1.7, 1e-4
CPU = torch.device("cpu")


def measure(name: str) -> None:
    torch.set_num_threads(1)
    with Allocations() as allocations:
        needed = activation_bytes(*build(name, SIZE, CPU), allocations)
    bare, optimizer = build(name, SIZE, CPU)
    began = time.process_time()
    train(bare, optimizer, STEPS)
    bare_seconds = time.process_time() - began

    job, optimizer = build(name, SIZE, CPU)
    config = {"tracker": "none", "progress": "off", "report": False}
    with (
        tempfile.TemporaryDirectory() as folder,
        autopilot.wrap(job.model, optimizer, config=config, run_dir=folder) as pilot,
    ):
        # The gradients, the momentum and autopilot's snapshots of both are no activations.
        state = 10 * sum(p.nbytes for p in job.model.parameters() if p.requires_grad)
        cap = psutil.Process().memory_info().vms + int(SHARE * needed) + state
        resource.setrlimit(resource.RLIMIT_AS, (cap, resource.RLIM_INFINITY))
        began = time.process_time()
        train(job, optimizer, STEPS)
        ratio = (time.process_time() - began) / bare_seconds
        resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    pairs = zip(job.model.state_dict().values(), bare.model.state_dict().values(), strict=True)
    difference = max(float((one - other).abs().max()) for one, other in pairs)
    remedies = [d.changes[0].split(",")[0] for d in pilot.decisions if d.detector == "oom"]
    print(f"| {name} | {needed / 2**20:.0f} | {remedies[-1]} | {difference:.0e} | {ratio:.2f} |")
    sys.exit(ratio > MOST_TIME or difference > MOST_DIFFERENCE)
