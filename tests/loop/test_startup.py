"""The first steps of real models: a rate far too high, early damage, and plain bad luck."""

import struct

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from tests import toy

IMAGES, LABELS = (torch.tensor(part) for part in load_digits(return_X_y=True))
IMAGES = IMAGES.float() / 16


def fit_digits(make_optimizer, seed=0, ruin=None, **config):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = make_optimizer(model.parameters())
    with toy.wrap(model, optimizer, **config) as pilot:
        for step in range(1, 301):
            if step == 6 and ruin == "memory":
                toy.corrupt(model[0].weight, struct.pack("2f", 3e8, -1e7), offset=80)
            if step == 6 and ruin == "update":
                toy.damage(optimizer, lambda: model[0].weight.normal_(std=10))
            rows = torch.randint(len(IMAGES), (32,))
            pilot.step(toy.loss_of(model), (IMAGES[rows], LABELS[rows]))
    assert toy.verified(pilot)
    return pilot, F.cross_entropy(model(IMAGES), LABELS).item()


@pytest.mark.parametrize(
    ("kind", "rate"),
    [
        (torch.optim.SGD, 10.0),
        (torch.optim.SGD, 300.0),
        (torch.optim.Adam, 0.3),
        (torch.optim.Adam, 3.0),
        (torch.optim.RAdam, 10.0),
    ],
)
def test_a_rate_that_kills_the_network_is_cut_until_it_learns(kind, rate):
    optimizer = lambda parameters: kind(parameters, rate)  # noqa: E731
    assert fit_digits(optimizer, defaults=False)[1] > 1.0
    pilot, loss = fit_digits(optimizer)
    assert loss < 0.3
    assert {d.restored_step for d in pilot.decisions if "rollback" in d.actions} == {0}


@pytest.mark.parametrize("ruin", ["memory", "update"])
def test_damage_before_anything_is_learned_is_not_blamed_on_the_rate(ruin):
    pilot, loss = fit_digits(lambda parameters: torch.optim.Adam(parameters, 2e-3), ruin=ruin)
    (rollback,) = (d for d in pilot.decisions if "rollback" in d.actions)
    assert rollback.evidence["unprovoked"]
    assert toy.logged(pilot, "lr")[300] == 2e-3 and loss < 0.4


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_a_first_batch_with_a_tiny_loss_is_no_start_to_diverge_from(kind):
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    with toy.wrap(model, kind(model.parameters(), 5e-3)) as pilot:
        for step in range(200):
            x = torch.randn(2, 4)
            y = x[:, :1] + torch.randn(2, 1) if step else model(x).detach() + 0.01
            pilot.step(lambda batch: F.mse_loss(model(batch[0]), batch[1]), (x, y))
    assert not [decision for decision in pilot.decisions if decision.intervention]
