"""The pretend accelerator must fail where a real one would, or the other tests show nothing."""

import pytest
import torch

from tests.device import job, pretend


def strictness(device):
    backend, ones = pretend.backend, torch.ones(4, device=device)
    for mixing in (lambda: ones + torch.ones(4), lambda: torch.stack([ones[0], torch.ones(())])):
        with pytest.raises(RuntimeError, match="same device"):
            mixing()
    assert (ones * torch.tensor(2.0)).device == device and backend.waits == 0
    assert (float(ones[0]), ones.tolist(), ones.cpu().sum()) == (1, [1] * 4, 4)
    assert backend.waits == 3
    early = ones.to("cpu", non_blocking=True)
    with (side := torch.Stream(device)):
        raced = ones.to("cpu", non_blocking=True)
    ones += 1
    assert early.isnan().all()
    backend.current_stream().synchronize()
    assert (early == 1).all() and raced.isnan().all()
    side.synchronize()
    assert (raced == 2).all()
    with job.memory_limit(device, 100), pytest.raises(torch.OutOfMemoryError):
        torch.ones(100, device=device)


def test_it_refuses_mixing_counts_waits_and_delays_copies():
    job.on_pretend(strictness)
