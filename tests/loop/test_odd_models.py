"""Models and loops that are unusual, and healthy."""

import math

import pytest
import torch
from torch import nn

import autopilot
from tests import toy


@pytest.mark.parametrize("where", ["parameter", "late buffer"])
def test_minus_infinity_by_design_is_no_damage(where):
    model = toy.network()
    model.register_buffer("mask", torch.zeros(2))
    if where == "parameter":
        model.forbidden = nn.Parameter(torch.full((2,), -math.inf), requires_grad=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with toy.wrap(model, optimizer) as pilot:
        if where == "late buffer":
            model.mask.fill_(-math.inf)
        toy.train(pilot, model, optimizer, 70, before=toy.poison(model[0], 70))
    assert [(d.step, d.restored_step) for d in pilot.decisions] == [(70, 50)]


def test_layers_that_take_turns_to_train_are_all_rolled_back():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(5)))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)

    def take_turns(step, x, y):
        for index, layer in enumerate(model):
            layer.requires_grad_(index == (4 if step < 40 else 0))
        toy.poison(model, 70)(step, x, y)

    take_turns(0, None, None)
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 50, before=take_turns)
        earlier = toy.weights(model)
        toy.train(pilot, model, optimizer, 20, before=take_turns, first=51)
    assert toy.same(earlier, model.state_dict())


def test_weights_copied_in_through_data_after_wrap_survive_a_rollback():
    model, pretrained = toy.network(), toy.network(seed=7)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with toy.wrap(model, optimizer) as pilot:
        for mine, theirs in zip(model.parameters(), pretrained.parameters(), strict=True):
            mine.data.copy_(theirs)
        toy.train(pilot, model, optimizer, 5, before=toy.poison(model, 5))
    assert toy.same(pretrained.state_dict(), model.state_dict())


@pytest.mark.parametrize("name", ["clip_norm", "scheduled_lr", "lr", "valid_tokens", "val_loss"])
def test_the_name_of_a_metric_does_not_change_training(name):
    def run(metrics):
        model = toy.network(batch_norm=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with toy.wrap(model, optimizer) as pilot:
            for step in range(1, 31):
                optimizer.zero_grad()
                data = toy.batch(step)
                loss = toy.loss_of(model)(toy.bad_batches(9)(step, *data) or data)
                pilot.observe(loss=loss, **metrics)
                loss.backward()
                optimizer.step()
        return toy.weights(model)

    assert toy.same(run({}), run({name: 0.001}))


def test_preflight_takes_an_automatic_clip():
    model = toy.network()
    optimizer = torch.optim.AdamW(model.parameters())
    arguments = (model, optimizer, toy.loss_of(model), toy.batch(0))
    report = autopilot.preflight(*arguments, config={"clip_norm": "auto"})
    assert report.ok and "clip_norm is auto" in str(report)


def test_a_dropout_that_only_the_models_config_has_is_not_read():
    asked = []

    class Configured(nn.Sequential):
        def __getattr__(self, name):
            if name == "dropout":  # diffusers warns here
                asked.append(name)
                return 0.1
            return super().__getattr__(name)

    model = Configured(*toy.network())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 5)
    assert not asked
