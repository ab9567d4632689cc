"""The benchmark's jobs, on a device that has 40% of the memory that their activations take."""

import gc

import torch

from autopilot.engine.overrides import Recomputation
from autopilot.loop.oom.recompute import run_with
from autopilot.loop.oom.rows import Call
from benchmarks.out_of_memory import jobs
from tests import toy
from tests.device.job import memory_limit, to_host

STEPS = 1


def under_a_cap(device, name):
    module, size = torch.get_device_module(device), 16 if device.type == "cuda" else 1
    bare, optimizer = jobs.build(name, size, device)
    gc.collect()
    module.reset_peak_memory_stats(device)
    before = module.memory_allocated(device)
    jobs.train(bare, optimizer, STEPS)
    state = module.memory_allocated(device) - before
    needed = module.max_memory_allocated(device) - before - state
    job, optimizer = jobs.build(name, size, device)
    with toy.wrap(job.model, optimizer) as pilot, memory_limit(device, 0.4 * needed + state):
        jobs.train(job, optimizer, STEPS)
    torch.testing.assert_close(*(to_host(one.model.state_dict()) for one in (job, bare)))
    assert pilot.steps == STEPS and pilot.decisions and toy.verified(pilot), name


def every_job(device):
    for name in jobs.JOBS:
        under_a_cap(device, name)


def test_each_job_ends_with_the_uncapped_weights(on_device):
    on_device(every_job)


def offloaded(device):
    job, _ = jobs.build("batch_norm", 1, device)
    call = Call(job.model, (job.batch()[0].to(device),), {})
    module, found, held = torch.get_device_module(device), [], []
    for remedy in (Recomputation(), Recomputation(blocks=True, offload=True)):
        before = module.memory_allocated(device)
        output = run_with(remedy, call, None)
        held.append(module.memory_allocated(device) - before)
        found.append(to_host(torch.autograd.grad(output.sum(), [*job.model.parameters()])))
        del output
    torch.testing.assert_close(*found)
    assert held[1] < held[0] / 100


def test_offloading_leaves_next_to_nothing_on_the_device(on_device):
    on_device(offloaded)
