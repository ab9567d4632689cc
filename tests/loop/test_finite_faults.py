"""Faults that leave every number finite, at awkward moments, and without a loss to go by."""

import pytest
import torch

from tests import toy


def fly(fault=None, steps=200, observed=True, batch_norm=False, scheduler=None, **config):
    model = toy.network(batch_norm=batch_norm)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    schedule = scheduler and scheduler(optimizer)
    before = fault and (lambda *batch: fault(model, optimizer.param_groups[0], *batch))
    with toy.wrap(model, optimizer, **config) as pilot:
        toy.train(pilot if observed else None, model, optimizer, steps, schedule, before)
    assert toy.verified(pilot)
    return pilot, toy.val_loss(model)


def assert_rescued(fault, **options):
    clean = fly(**options)[1]
    assert fly(fault, defaults=False, **options)[1] > clean + 0.1
    pilot, loss = fly(fault, **options)
    assert loss < clean + 0.04
    return pilot


@pytest.mark.parametrize("observed", [True, False], ids=["observed", "wrap alone"])
@pytest.mark.parametrize("start", [6, 30, 150])
def test_a_leap_in_the_rate_is_undone_at_any_time(start, observed):
    def leap(model, group, step, x, y):
        group["lr"] = 10.0 if step >= start else 0.01

    pilot = assert_rescued(leap, observed=observed)
    # Before the loss has fallen, the rate from before the leap is not known to work.
    assert toy.logged(pilot, "lr")[200] == pytest.approx(0.01, rel=1e-6 if start > 20 else 4)


@pytest.mark.parametrize("observed", [True, False], ids=["observed", "wrap alone"])
@pytest.mark.parametrize("factor", [1e-4, 0.01, 0.05])
def test_the_end_of_a_constant_warm_up_is_no_such_leap(factor, observed):
    warm_up = lambda optimizer: torch.optim.lr_scheduler.ConstantLR(optimizer, factor, 30)  # noqa: E731
    assert fly(scheduler=warm_up, observed=observed)[0].decisions == []


def test_a_rate_that_creeps_up_is_not_blamed_on_the_data():
    def creep(model, group, step, x, y):
        group["lr"] = 0.01 * 1.15 ** min(max(step - 100, 0), 50)

    pilot, loss = fly(creep, steps=400)
    assert loss < 0.6 < fly(creep, steps=400, defaults=False)[1]
    assert "no_effect" not in [decision.outcome for decision in pilot.decisions]


def test_outliers_that_batch_norm_hides_never_reach_its_statistics():
    outlier = lambda model, group, step, x, y: (1000 * x, y) if step % 45 == 0 else None  # noqa: E731
    pilot = assert_rescued(outlier, batch_norm=True)
    assert toy.acts(pilot) == [
        (step, "gradient_explosion", ["skip_step"]) for step in (45, 90, 135, 180)
    ]
    assert "running variance" in pilot.decisions[0].message


def test_bad_batches_under_a_rollback_policy_do_not_erase_the_run():
    bad = toy.bad_batches(200, 210, 220)
    policy = {"when": "nan", "do": "rollback", "limit": 2}
    pilot, loss = fly(lambda model, group, *batch: bad(*batch), steps=220, policies=policy)
    assert [decision.restored_step for decision in pilot.decisions] == [175, 175, 175]
    assert pilot.should_stop and loss < 0.4
