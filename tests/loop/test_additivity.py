"""The measurement of whether a loss adds up over the rows of a batch."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from autopilot.loop.oom.additivity import measure_additivity
from autopilot.state.objects import TrainingObjects
from tests import toy

CLASS_WEIGHTS = torch.tensor([1.0, 2.0, 5.0])


def measure(loss, model=None, batch=None, most=8, weight=None):
    model = model or toy.network(dropout=0.3)
    objects = TrainingObjects.of(model, torch.optim.SGD(model.parameters()), None, None)
    batch = batch or toy.batch(0, rows=16)
    return measure_additivity(
        objects, lambda part, share: loss(model, *part) * share, batch, most, weight
    ).kind


def plain(model, x, y, **settings):
    return F.cross_entropy(model(x), y, **settings)


def in_bfloat16(loss):
    return torch.autocast("cpu", torch.bfloat16)(loss)


def contrastive(model, x, y):
    return F.cross_entropy(model(x) @ model(x + 0.1).T, torch.arange(len(x)))


def denoising(model, x, y):
    noise, time = torch.randn_like(x), torch.randint(10, (len(x), 1)) + torch.rand(len(x), 1)
    return F.mse_loss(model(x + noise * time * random.random()), noise[:, :3])


def related_in_the_gradient_alone(model, x, y):
    spread = model(x).std()
    return plain(model, x, y) + spread - spread.detach()


def checkpointed(model, x, y):
    return F.cross_entropy(checkpoint(model[1:], model[0](x), use_reentrant=True), y)


LOSSES = {
    "mean with dropout": (plain, "mean"),
    "sum": (lambda *a: plain(*a, reduction="sum"), "sum"),
    "with a penalty": (lambda m, x, y: plain(m, x, y) + m[0].weight.square().sum(), "mean"),
    "random noise": (denoising, "mean"),
    "bfloat16": (in_bfloat16(plain), "mean"),
    "reentrant checkpointing": (checkpointed, "mean"),
    "class weights": (lambda *a: plain(*a, weight=CLASS_WEIGHTS), "other_mean"),
    "contrastive": (contrastive, "related"),
    "contrastive in bfloat16": (in_bfloat16(contrastive), "related"),
    "slightly contrastive": (lambda *a: plain(*a) + 0.002 * contrastive(*a), "related"),
    "root of a mean": (lambda m, x, y: m(x).square().mean().sqrt(), "related"),
    "mixup": (lambda m, x, y: plain(m, (x + x[torch.randperm(len(x))]) / 2, y), "related"),
    "gradient alone": (related_in_the_gradient_alone, "related"),
    "neighbouring pairs": (lambda m, x, y: m(x).view(-1, 2, 3).diff(dim=1).mean(), "raises"),
    "not finite": (lambda *a: plain(*a) * math.nan, "no_signal"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_is_known_for_what_it_is(name):
    loss, kind = LOSSES[name]
    assert measure(loss) == kind


def test_dropout_in_attention_is_held_still():
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.3, batch_first=True)
    assert measure(lambda m, x, y: m(x.view(-1, 2, 4))[..., 0].mean(), model) == "mean"


def test_batch_norm_relates_rows_only_in_training_mode():
    model = toy.network(batch_norm=True)
    assert (measure(plain, model), measure(plain, model.eval())) == ("batch_norm", "mean")


def test_a_tensor_that_is_only_by_chance_as_long_as_the_batch():
    batch = (*toy.batch(0, rows=8), torch.rand(8))
    assert measure(lambda m, x, y, scale: plain(m, x * scale, y), batch=batch, most=4) == "raises"
    assert measure(lambda m, x, y, t: plain(m, x * t[0], y), batch=batch, most=4) == "related"


@pytest.mark.parametrize("padded", [slice(8, None), slice(15, None)], ids=["sorted", "one row"])
def test_padding_is_found_wherever_it_is(padded):
    x, y = toy.batch(0, rows=16)
    y[padded] = -100
    assert measure(plain, batch=(x, y)) == "other_mean"
    assert measure(plain, batch=(x, y), weight=lambda part: (part[1] >= 0).sum()) == "mean"


@pytest.mark.parametrize(("loss", "kind"), [(plain, "mean"), (contrastive, "related")])
def test_where_one_row_fills_the_memory_the_losses_alone_are_compared(loss, kind):
    def limited(model, x, y):
        if len(x) > (1 if torch.is_grad_enabled() else 2):
            raise torch.OutOfMemoryError
        return loss(model, x, y)

    assert measure(limited) == kind


def test_it_leaves_no_trace():
    model = toy.network(dropout=0.3)
    model.register_buffer("rows", torch.zeros(()))
    model.losses = []
    plain(model, *toy.batch(1)).backward()

    def counting(model, x, y):
        model.rows += len(x)
        model.losses.append(denoising(model, x, y))
        return model.losses[-1]

    gradients = [(p.grad, p.grad.clone()) for p in model.parameters()]
    before, generators = toy.weights(model), (torch.get_rng_state(), random.getstate())
    assert measure(counting, model) == "mean"
    assert toy.same(before, model.state_dict()) and model.losses == []
    assert torch.equal(generators[0], torch.get_rng_state()) and generators[1] == random.getstate()
    for parameter, (tensor, values) in zip(model.parameters(), gradients, strict=True):
        assert parameter.grad is tensor and torch.equal(tensor, values)


def test_another_models_gradients_are_left_alone():
    critic = nn.Linear(3, 1)
    assert measure(lambda model, x, y: critic(model(x)).mean()) == "mean"
    assert critic.weight.grad is None
