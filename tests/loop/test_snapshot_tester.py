"""What the tests against a snapshot measure in each kind of run, and that they do no harm."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import nn

from autopilot import journal
from autopilot.loop import snapshot_probes, weight_changes
from autopilot.records import Observation
from autopilot.state import script_writes
from tests import toy

EVENT = 65


def observations(pilot, kind="test"):
    records = journal.read(pilot.run_dir)
    return [r for r in records if isinstance(r, Observation) and r.kind == kind]


def trained(model):
    return [p for p in model.parameters() if p.requires_grad]


def train(model, optimizers, loss_fn=None, steps=EVENT + 12, **config):
    """Damages the last matrix. Also returns the weights before each step, and its gradients."""
    history, gradients = {}, {}
    pilot = toy.wrap(model, optimizers, **config)
    loss_fn = loss_fn or toy.loss_of(model)
    last = optimizers[-1] if isinstance(optimizers, list) else optimizers
    toy.damage(last, lambda: [p for p in trained(model) if p.ndim == 2][-1].mul_(-10), EVENT - 1)
    for step in range(1, steps + 1):
        history[step] = [p.detach().clone() for p in trained(model)]
        pilot.step(loss_fn, toy.batch(step))
        gradients[step] = [p.grad for p in trained(model)]
    pilot.close()
    return pilot, history, gradients


def adam(model):
    return torch.optim.Adam(trained(model), 0.01)


class Masked(nn.Module):
    """A fourth class is forbidden by a bias of minus infinity."""

    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.tensor([0.0, 0.0, 0.0, -math.inf]))
        self.net = toy.network()

    def forward(self, x):
        return F.pad(self.net(x), (0, 1)) + self.bias


def set_up(kind):
    model, config = Masked() if kind == "masked" else toy.network(), {}
    if kind == "lora":
        model = get_peft_model(model, LoraConfig(r=3, target_modules=["0", "4"]))
    if kind == "bf16":
        model = model.bfloat16()
    if kind == "disk":
        config["snapshots"] = {"memory_mb": 0.0001}
    optimizers = adam(model)
    if kind == "two optimizers":
        first, last = model[0].parameters(), model[4].parameters()
        optimizers = [torch.optim.Adam(first, 0.01), torch.optim.SGD(last, 0.3)]
    dtype = trained(model)[0].dtype
    return model, optimizers, lambda b: F.cross_entropy(model(b[0].to(dtype)).float(), b[1]), config


@pytest.mark.parametrize("kind", ["plain", "two optimizers", "lora", "bf16", "disk", "masked"])
def test_the_numbers_are_those_of_a_calculation_by_hand(kind):
    model, optimizers, loss_fn, config = set_up(kind)
    pilot, history, gradients = train(model, optimizers, loss_fn, dry_run=True, **config)
    (decision, *_) = (d for d in pilot.decisions if d.restored_step is not None)
    assert toy.warnings(pilot) == []
    snapshot = history[decision.evidence["tested_snapshot"] + 1]
    test = next(seen for seen in observations(pilot) if "paired_gain" in seen.facts)

    def loss_with(weights):
        for parameter, value in zip(trained(model), weights, strict=True):
            parameter.data.copy_(value)
        return loss_fn(toy.batch(test.step)).item()

    def flat(tensors):
        return torch.cat([tensor.double().flatten() for tensor in tensors]).nan_to_num(neginf=0)

    moved = flat(history[test.step]) - flat(snapshot)
    assert test.facts["distance"] == pytest.approx(moved.norm().item(), rel=1e-4)
    assert test.facts["slope"] == pytest.approx(float(flat(gradients[test.step]) @ moved), rel=1e-4)
    gain = loss_with(history[test.step]) - loss_with(snapshot)
    assert test.facts["paired_gain"] == pytest.approx(gain, rel=1e-4)


def test_a_split_batch_is_tested_in_the_same_parts():
    def gains(fits):
        def loss_fn(part):
            if next(calls) > 58 and len(part[0]) > fits:  # after the same snapshot
                raise torch.OutOfMemoryError("CUDA out of memory")
            return toy.loss_of(model)(part)

        model, calls = toy.network(), itertools.count()
        pilot, *_ = train(model, adam(model), loss_fn)
        return [seen.facts.get("paired_gain", 0) for seen in observations(pilot)]

    assert max(whole := gains(32)) > 1 and gains(10) == pytest.approx(whole, rel=1e-3)


def test_what_the_loss_function_reports_during_a_test_is_dropped():
    def loss_fn(part):
        loss = toy.loss_of(model)(part)
        pilot.observe(own=loss)
        return loss

    model = toy.network(batch_norm=True)
    optimizer = adam(model)
    toy.damage(optimizer, lambda: model[4].weight.mul_(-4), EVENT - 1)
    with toy.wrap(model, optimizer) as pilot:
        for step in range(1, EVENT + 20):
            pilot.step(loss_fn, toy.batch(step))
            if step % 10 == 0:  # extra passes through BatchNorm would now look like a mistake
                pilot.observe(val_loss=toy.val_loss(model))
    assert toy.logged(pilot, "own") == toy.logged(pilot, "loss")
    assert ["paired_gain" in d.evidence for d in pilot.decisions] == [True]


def test_a_compiled_model_is_not_compiled_again():
    graphs, model = [], toy.network(batch_norm=True)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    try:
        pilot, *_ = train(compiled, adam(model))
    finally:
        torch.compiler.reset()
    assert len(graphs) == 1 and "paired_gain" in pilot.decisions[0].evidence


def test_a_loss_that_cannot_be_evaluated_leaves_the_gradient_test():
    def loss_fn(part):
        loss = toy.loss_of(model)(part)
        torch.autograd.grad(loss, model[0].bias, retain_graph=True)  # fails under no_grad
        return loss

    model = toy.network()
    pilot, *_ = train(model, adam(model), loss_fn)
    assert [d.evidence["cause"] for d in pilot.decisions if d.restored_step] == ["weights"]
    assert "only the gradient test" in toy.warnings(pilot)[0]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (snapshot_probes, "compare"),
        (weight_changes, "_sample"),
        (script_writes.WeightSample, "take"),
        (script_writes, "distances"),
    ],
)
def test_an_error_in_a_measurement_is_only_a_warning(owner, name, monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError("no such kernel")

    model = toy.network()
    expected = train(model, adam(model), dry_run=True, clip_norm=0.1)[1]
    monkeypatch.setattr(owner, name, fail)
    model = toy.network()
    pilot, history, _ = train(model, adam(model), dry_run=True, clip_norm=0.1)
    torch.testing.assert_close(history, expected, rtol=0, atol=0)
    (warning,) = toy.warnings(pilot)
    assert "no such kernel" in warning


def test_frequent_swaps_for_validation_are_no_change_but_a_load_after_them_is():
    model = toy.network()
    optimizer, other = adam(model), toy.network(seed=1).state_dict()
    with toy.wrap(model, optimizer) as pilot:
        for first in range(1, 120, 12):
            toy.train(pilot, model, optimizer, 12, first=first)
            weights = copy.deepcopy(model.state_dict())
            model.load_state_dict(other)
            pilot.observe(val_loss=1 / first)
            model.load_state_dict(weights)
        model.load_state_dict(other)
        toy.train(pilot, model, optimizer, 1, first=121)
    assert [seen.step for seen in observations(pilot, "change")] == [120]


def test_a_mask_is_no_write_and_hides_none():
    model = Masked()
    optimizer = adam(model)
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 20)
        model.bias.data[:3] = 1.0
        toy.train(pilot, model, optimizer, 20, first=21)
    assert [seen.step for seen in observations(pilot, "change")] == [20]
