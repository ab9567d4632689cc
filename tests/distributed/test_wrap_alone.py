"""On several ranks, `wrap` alone sees the loss and the clip, and a stop saves the weights."""

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests import toy
from tests.distributed import cluster
from tests.distributed.cluster import Job
from tests.survival.launch import assert_same_bits


def train(job, steps):
    """Returns each step's mean loss over the ranks, and its norm before the clip."""
    losses, norms = {}, {}
    for step in range(1, steps + 1):
        job.optimizer.zero_grad()
        loss = job.loss_fn(job.batch(step))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(job.model.parameters(), 0.1)
        job.optimizer.step()
        losses[step] = sum(cluster.gather(loss.item())) / job.size
        norms[step] = cluster.whole(norm).item()
    return losses, norms


def scenarios():
    for kind in ("ddp", "fsdp"):
        plain, job = Job(kind, batch_norm=False), Job(kind, batch_norm=False)
        train(plain, 5)
        stop = {"when": {"metric": "loss", "above": 0, "after_step": 5}, "do": "stop"}
        with job.wrap(kind, policies=[stop]) as pilot:
            losses, norms = train(job, 6)
            assert pilot.should_stop
            if kind == "fsdp" and job.rank == 1:
                dcp_to_torch_save("fsdp/last-sharded", "fsdp/last.pt")
            weights = job.weights()
            if job.rank == 1:  # which may exit first, and so must not be ahead of the file
                assert_same_bits(torch.load(f"{kind}/last.pt", weights_only=True), weights)
        assert_same_bits(weights, plain.weights())
        if job.rank == 0:
            assert toy.logged(pilot, "loss") == pytest.approx(losses)
            assert toy.logged(pilot, "grad_norm") == pytest.approx(norms, rel=1e-5)
            assert toy.warnings(pilot) == [] and toy.verified(pilot)


def test_ddp_and_fsdp():
    assert cluster.run(2, scenarios) == [0, 0]
