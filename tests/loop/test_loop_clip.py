"""A loop keeps its own clip: autopilot sees the norm before it, and can scale its limit."""

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, get_total_norm

import autopilot
from tests import toy


def in_two_halves(model):
    total = nn.utils.get_total_norm([p.grad for p in model.parameters()])
    nn.utils.clip_grads_with_norm_(model.parameters(), 0.1, total)


CLIPS = {
    "by attribute": lambda m: torch.nn.utils.clip_grad_norm_(m.parameters(), 0.1),
    "imported before wrap": lambda m: clip_grad_norm_(m.parameters(), 0.1),
    "in two halves": in_two_halves,
    "layer by layer": lambda m: [clip_grad_norm_(layer.parameters(), 0.1) for layer in m[::4]],
    "of one layer": lambda m: clip_grad_norm_(m[0].weight, 0.01),
    "by the largest element": lambda m: clip_grad_norm_(m.parameters(), 0.01, "inf"),
    "by value": lambda m: nn.utils.clip_grad_value_(m.parameters(), 0.01),
    "only to measure": lambda m: clip_grad_norm_(m.parameters(), float("inf")),
}


def train(clip, steps, config=None, scaler=None, dtype=torch.float32, after_backward=None):
    """Returns the weights, the pilot (None without `config`) and the norms before the clip."""
    model = toy.network().to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    pilot = None if config is None else toy.wrap(model, optimizer, scaler=scaler, **config)
    scaler, norms = scaler or torch.amp.GradScaler("cpu", enabled=False), {}
    for step in range(1, steps + 1):
        x, y = toy.batch(step)
        optimizer.zero_grad()
        scaler.scale(toy.loss_of(model)((x.to(dtype), y))).backward()
        scaler.unscale_(optimizer)
        if after_backward:
            after_backward(step, model)
        norms[step] = get_total_norm([p.grad for p in model.parameters()]).item()
        clip(model)
        scaler.step(optimizer)
        scaler.update()
    if pilot:
        pilot.close()
    return toy.weights(model), pilot, norms


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("scaled", [False, True])
def test_the_bits_stay_and_the_norm_is_that_before_the_clip(clip, scaled):
    scaler = torch.amp.GradScaler("cpu", 256.0) if scaled else None
    weights, pilot, norms = train(CLIPS[clip], 12, {}, scaler)
    assert toy.same(weights, train(CLIPS[clip], 12)[0])
    assert toy.logged(pilot, "grad_norm") == pytest.approx(norms, rel=1e-5)
    assert pilot.decisions == [] and toy.warnings(pilot) == [] and toy.verified(pilot)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_bits_stay_in_every_precision(dtype):
    clip = CLIPS["by attribute"]
    assert toy.same(train(clip, 8, {}, dtype=dtype)[0], train(clip, 8, dtype=dtype)[0])


def test_with_clip_norm_as_well_both_clips_apply():
    def twice(model):
        clip_grad_norm_(model.parameters(), 0.1)
        clip_grad_norm_(model.parameters(), 0.05)

    weights, pilot, _ = train(CLIPS["by attribute"], 8, {"clip_norm": 0.05})
    assert toy.same(weights, train(twice, 8)[0])
    assert set(toy.logged(pilot, "clip_norm").values()) == {0.05}


@pytest.mark.parametrize("dry_run", [False, True])
def test_scale_clip_norm_scales_the_loops_limit(dry_run):
    policy = {"when": {"metric": "loss", "above": 0}, "do": {"scale_clip_norm": 2}, "limit": 1}
    left = []

    def clip(model):
        clip_grad_norm_(model.parameters(), 0.01)
        left.append(get_total_norm([p.grad for p in model.parameters()]).item())

    _, pilot, _ = train(clip, 3, {"policies": [policy], "dry_run": dry_run})
    expected = [0.01, 0.01, 0.01] if dry_run else [0.01, 0.02, 0.02]
    assert left == pytest.approx(expected, rel=1e-4)
    assert list(toy.logged(pilot, "clip_norm").values()) == expected
    assert pilot.decisions[0].changes == ["raised the clip norm from 0.01 to 0.02"]
    assert toy.verified(pilot)


def test_a_policy_that_scales_a_clip_that_is_not_there_gets_a_warning():
    policy = {"when": "stall", "do": {"scale_clip_norm": 2}}
    _, pilot, _ = train(lambda model: None, 3, {"policies": [policy]})
    (warning,) = toy.warnings(pilot)
    assert "scale_clip_norm has no clip to scale" in warning


def test_the_default_policies_loosen_a_loops_clip_that_is_far_too_tight():
    def tight(model):
        clip_grad_norm_(model.parameters(), 1e-4)

    model, (weights, pilot, _) = toy.network(), train(tight, 300, {})
    model.load_state_dict(weights)
    assert toy.verified(pilot)
    assert toy.val_loss(model) < 0.6  # it stays near 1.1 on its own


def test_a_nan_that_the_clip_has_spread_is_traced_to_its_own_layer():
    def poison(step, model):
        if step == 3:
            model[0].weight.grad[0, 0] = torch.nan

    weights, pilot, _ = train(CLIPS["by attribute"], 5, {}, after_backward=poison)
    (decision,) = pilot.decisions
    assert decision.actions == ["skip_step"] and decision.evidence["diagnosis"]["where"] == "0"
    assert all(tensor.isfinite().all() for tensor in weights.values())


def test_a_nan_that_comes_after_the_clip_is_not_applied():
    def clip_then_poison(model):
        clip_grad_norm_(model.parameters(), 0.1)
        model[0].bias.grad[0] = torch.nan

    weights, pilot, _ = train(clip_then_poison, 1, {})
    assert toy.acts(pilot) == [(1, "nan", ["skip_step"])]
    assert toy.same(weights, toy.weights(toy.network()))


@pytest.mark.parametrize("clip", ["by attribute", "by the largest element"])
def test_the_true_gradient_can_be_recovered_from_the_one_in_hand(clip):
    recovered = []

    class Recover(autopilot.Action):
        name = "recover"
        intervenes = False

        def apply(self, run, decision):
            recovered.append(model[0].weight.grad / pilot.updates.meter.grad_scale)

    model, scaler = toy.network(), torch.amp.GradScaler("cpu", 64.0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    policy = {"when": {"metric": "loss", "above": 0}, "do": [Recover()]}
    with toy.wrap(model, optimizer, scaler=scaler, policies=[policy]) as pilot:
        scaler.scale(toy.loss_of(model)(toy.batch(0))).backward()
        true = model[0].weight.grad / 64
        CLIPS[clip](model)  # before `unscale_`, so that both factors are on it
        scaler.step(optimizer)
    torch.testing.assert_close(recovered, [true])
