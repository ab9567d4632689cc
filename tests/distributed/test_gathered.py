"""After a pass with no backward, FSDP's root keeps gathered copies in place of its weights."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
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


def overfits_twice():
    model = fully_shard(toy.network())
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with toy.wrap(model, optimizer) as pilot:
        for epoch, val_loss in enumerate([4, 3, 2, 3, 4, 5, 6, 7, 1, 2]):
            if val_loss == 1:
                best = {name: value.full_tensor() for name, value in model.state_dict().items()}
            pilot.observe(val_loss=val_loss)
            pilot.observe(val_accuracy=0.5)
            toy.train(pilot, model, optimizer, 2, first=2 * epoch)
    assert [d.actions for d in pilot.decisions if d.detector == "overfitting"] == [["alert"]]
    assert pilot.state_dict()["engine"]["progress"]["latest_metrics"]["val_accuracy"] == 0.5
    saved = toy.network().state_dict()
    dcp.load(saved, checkpoint_id=pilot.run_dir / "best-sharded")
    assert toy.same(saved, best)


def test_a_sharded_model_that_overfits_keeps_its_best_weights():
    assert cluster.run(2, overfits_twice) == [0, 0]
