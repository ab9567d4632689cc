"""Under `maximize=True` a run is judged as its mirror image is, and keeps its own numbers."""

import functools

import pytest
import torch
from torch import nn

import autopilot
from tests import toy

STYLES = ["step", "backward", "observe", "observe the negation"]


def run(style, sign=-1, kind=torch.optim.Adam, rate=0.01, damaged=False, steps=260, mixed=False):
    """With a `sign` of -1 it raises the log-likelihood. No `style` is a run without autopilot."""
    model, opponent = toy.network(), nn.Parameter(torch.zeros(()))
    groups = [{"params": model.parameters(), "maximize": sign < 0}]
    groups += [{"params": [opponent], "maximize": sign > 0}] * mixed
    optimizer, values = kind(groups, rate), []

    def objective(batch):
        return sign * (toy.loss_of(model)(batch) - (opponent - 0.5).square() * mixed)

    if damaged:
        toy.damage(optimizer, lambda: model[4].weight.mul_(-5), 149)
    pilot = style and toy.wrap(model, optimizer)
    for step in range(1, steps + 1):
        if style == "step":
            values.append(pilot.step(objective, toy.batch(step)).item())
            continue
        optimizer.zero_grad()
        value = objective(toy.batch(step))
        values.append(-value.item() if style == "observe the negation" else value.item())
        if style and style != "backward":
            pilot.observe(loss=values[-1])
        value.backward()
        optimizer.step()
    if pilot:
        pilot.close()
        assert toy.verified(pilot) and list(toy.logged(pilot, "loss").values()) == values
    return pilot, model


reference = functools.cache(run)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(("kind", "rate"), [(torch.optim.SGD, 0.05), (torch.optim.Adam, 0.01)])
def test_a_healthy_ascent_is_untouched(style, kind, rate):
    pilot, model = run(style, kind=kind, rate=rate)
    assert pilot.decisions == []
    assert toy.same(model.state_dict(), reference(None, kind=kind, rate=rate)[1].state_dict())


@pytest.mark.parametrize("style", STYLES)
def test_damage_is_rescued_as_in_a_descent(style):
    up, model = run(style, damaged=True)
    down, mirrored = reference("step" if style == "step" else "observe", sign=1, damaged=True)
    assert [(d.restored_step, d.outcome) for d in up.decisions if d.acted] == [(125, "recovered")]
    assert toy.acts(up) == toy.acts(down) and toy.same(model.state_dict(), mirrored.state_dict())


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize("style", ["step", "backward"])
def test_mixed_groups_go_by_most_of_the_weights(style, sign):
    assert run(style, sign, mixed=True)[0].decisions == []
    pilot, model = run(style, sign, mixed=True, damaged=True)
    assert any(d.restored_step for d in pilot.decisions) and toy.val_loss(model) < 0.45


def test_an_ascent_that_does_not_move_is_a_stall():
    pilot, _ = run("backward", rate=1e-7, steps=300)
    assert [d.evidence["kind"] for d in pilot.decisions] == ["too_low", "never_learned"]


def test_a_rule_on_the_loss_reads_the_users_own_number():
    model = toy.network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01, maximize=True)
    rule = {"when": {"metric": "loss", "above": -0.6}, "do": "alert", "limit": 1}
    with toy.wrap(model, optimizer, policies=rule) as pilot:
        for step in range(60):
            pilot.step(lambda batch: -toy.loss_of(model)(batch), toy.batch(step))
    assert pilot.decisions[0].step > 3 and -0.6 < pilot.decisions[0].evidence["value"] < 0


def test_preflight_climbs_too():
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, maximize=True)
    unbounded_below = lambda batch: -model(batch[0]).square().mean() - 100  # noqa: E731
    report = autopilot.preflight(model, optimizer, unbounded_below, toy.batch(0))
    (overfit,) = (check for check in report.checks if check.name == "overfit")
    assert overfit.status != "ok"  # only a descent could move it by half
    report = autopilot.preflight(model, optimizer, lambda b: -toy.loss_of(model)(b), toy.batch(0))
    assert report.ok
