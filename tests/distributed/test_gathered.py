"""After a pass with no backward, FSDP's root keeps gathered copies in place of its weights."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard

from tests import toy
from tests.distributed import cluster


def validates_before_wrap_and_before_a_restore():
    model = fully_shard(toy.network())
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    toy.val_loss(model)
    policy = {"when": {"metric": "val_loss", "above": 2}, "do": ["restore_best", "stop"]}
    with toy.wrap(model, optimizer, policies=policy) as pilot:
        toy.train(pilot, model, optimizer, 3)
        best = toy.val_loss(model)
        pilot.observe(val_loss=best)
        toy.train(pilot, model, optimizer, 20, first=4)
        assert toy.val_loss(model) != pytest.approx(best)
        pilot.observe(val_loss=3.0)
    assert toy.val_loss(model) == best


def test_the_restored_weights_are_the_ones_that_the_next_pass_uses():
    assert cluster.run(2, validates_before_wrap_and_before_a_restore) == [0, 0]
