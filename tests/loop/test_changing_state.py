"""State that is odd from the start, or that the script or a trial changes on the way."""

import contextlib

import pytest
import torch
from torch import nn

import autopilot
from tests import toy


def with_placeholder(kind="trainable"):
    model = toy.network()
    model.spare = nn.Parameter(torch.full((2,), torch.nan), requires_grad=kind == "trainable")
    return model, torch.optim.SGD(model.parameters(), 0.1)


def ruin(tensor, at):
    def before(step, x, y):
        if step == at:
            tensor().data.view(-1)[0] = torch.nan

    return before


def rollbacks(pilot):
    return [d.step for d in pilot.decisions if d.restored_step is not None]


@pytest.mark.parametrize("kind", ["trainable", "frozen"])
def test_a_placeholder_that_was_nan_from_the_start_is_no_fault(kind):
    bare, optimizer = with_placeholder(kind)
    toy.train(None, bare, optimizer, 60)
    model, optimizer = with_placeholder(kind)
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 60)
    assert pilot.decisions == [] and model.spare.isnan().all()
    assert torch.equal(model[0].weight, bare[0].weight)


def test_beside_a_placeholder_a_bad_batch_is_skipped_and_damage_rolled_back():
    model, optimizer = with_placeholder()
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 10, before=toy.bad_batches(1, 5))
        toy.train(pilot, model, optimizer, 50, before=ruin(lambda: model[0].weight, 50), first=11)
    assert rollbacks(pilot) == [50] and model[0].weight.isfinite().all()


@pytest.mark.parametrize("kind", ["frozen", "padding row"])
def test_a_bad_first_batch_is_not_blamed_on_a_placeholder(kind):
    model, optimizer = with_placeholder(kind)
    if kind == "padding row":
        model.spare.requires_grad_().data[0] = 0.0
        model.register_forward_hook(lambda module, args, output: output + module.spare[0])
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 60, before=toy.bad_batches(1, 2, 30))
    assert toy.acts(pilot) == [(step, "nan", ["skip_step"]) for step in (1, 2, 30)]
    assert toy.val_loss(model) < 0.6 and toy.verified(pilot)


def test_a_placeholder_that_is_filled_in_is_guarded():
    model, optimizer = with_placeholder()
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 5)
        model.spare.data.fill_(1.0)
        toy.train(pilot, model, optimizer, 60, before=ruin(lambda: model.spare, 45), first=6)
    assert len(rollbacks(pilot)) == 1 and model.spare.tolist() == [1.0, 1.0]


@pytest.mark.parametrize("frozen", [False, True])
def test_a_nan_from_the_start_that_the_loss_uses_soon_ends_the_run(frozen):
    model = toy.network()
    model[0].bias.requires_grad_(not frozen).data[0] = torch.nan
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with contextlib.suppress(autopilot.TrainingStopped), toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 100)
    first, last = pilot.decisions[0], pilot.decisions[-1]
    assert (last.step, last.gave_up, last.restored_step) == (30, True, None)
    assert first.evidence["diagnosis"]["where"] == "0.bias" and toy.verified(pilot)


@pytest.mark.parametrize("ruin_at", [45, 95])
@pytest.mark.parametrize("classes", [3, 5])
def test_a_layer_that_replaces_another_in_its_group_is_guarded(classes, ruin_at):
    model = toy.network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with toy.wrap(model, optimizer, policies={"when": "nan", "do": "rollback"}) as pilot:
        toy.train(pilot, model, optimizer, 40)
        model[4] = nn.Linear(24, classes)
        optimizer.param_groups[0]["params"] = list(model.parameters())
        toy.train(
            pilot, model, optimizer, 90, before=ruin(lambda: model[4].bias, ruin_at), first=41
        )
    assert rollbacks(pilot) == [ruin_at] and toy.warnings(pilot) == []
    assert toy.val_loss(model) < 0.5


@autopilot.register
class Meddle(autopilot.Action):
    name = "meddle"
    add_layer: bool = False

    def apply(self, run, decision):
        group = run.optimizer.param_groups[0]
        group.update(betas=(0.5, 0.9), weight_decay=0.3, eps=1e-3, tag="meddled")
        run.model[3].p = 0.25
        run.model[0].bias.requires_grad_(False)
        if self.add_layer:
            run.model.append(nn.Identity())


def failed_trial(action, steps=range(1, 61), **options):
    model = toy.network()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    when = {"metric": "loss", "above": 0, "after_step": 25}
    policy = {"when": when, "do": {"meddle": action}, "limit": 1, "trial": 20}
    config = toy.QUIET | {"policies": [policy]}
    with autopilot.wrap(model, optimizer, scheduler, config=config, **options) as pilot:
        for step in steps:
            optimizer.zero_grad()
            (toy.loss_of(model)(toy.batch(step)) + 100 * (step > 27)).backward()
            optimizer.step()
            scheduler.step()
    return model, optimizer.param_groups[0], pilot


def test_undoing_a_trial_puts_back_what_its_action_changed_and_not_the_schedule():
    model, group, pilot = failed_trial({})
    assert [d.outcome for d in pilot.decisions] == ["worse"] and toy.warnings(pilot) == []
    assert (group["betas"], group["weight_decay"], group["eps"]) == ((0.9, 0.999), 0.01, 1e-8)
    assert "tag" not in group and model[3].p == 0 and model[0].bias.requires_grad
    assert group["lr"] == pytest.approx(1e-6 * 0.99**60, rel=1e-6, abs=0)


def test_a_trial_is_undone_after_a_resume():
    _, group, _ = failed_trial({}, range(1, 36), run_dir="run", resume=True)
    assert group["betas"] == (0.5, 0.9)
    _, group, _ = failed_trial({}, range(36, 61), run_dir="run", resume=True)
    assert group["betas"] == (0.9, 0.999)


def test_what_a_trial_cannot_put_back_is_said():
    _, group, pilot = failed_trial({"add_layer": True})
    assert group["betas"] == (0.9, 0.999) and len(toy.warnings(pilot)) == 1
