"""NaN: skipping, rolling back, and the rate cut."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers

import autopilot
from tests import toy

HEADLINE = [{"when": "nan", "do": ["rollback", {"scale_lr": 0.5}]}]
ROLLBACK = [{"when": "nan", "do": "rollback"}]
KINDS = [
    "SGD",
    "Adam",
    "AdamW",
    "Adamax",
    "Adadelta",
    "Adagrad",
    "Adafactor",
    "ASGD",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
]


def adam(model, lr=0.01):
    return torch.optim.AdamW(model.parameters(), lr)


@pytest.mark.parametrize("style", ["own", "step"])
@pytest.mark.parametrize("kind", [*KINDS, "fused"])
def test_a_bad_batch_changes_nothing_at_all(kind, style):
    model = toy.network(batch_norm=True)
    make = getattr(torch.optim, kind, lambda p, lr: torch.optim.AdamW(p, lr, fused=True))
    optimizer = make(model.parameters(), lr=0.01)
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 5, style=style)
        before, state = toy.weights(model), copy.deepcopy(optimizer.state_dict()["state"])
        toy.train(pilot, model, optimizer, 1, before=toy.bad_batches(6), style=style, first=6)
    assert toy.same(before, model.state_dict())  # BatchNorm's statistics too
    torch.testing.assert_close(state, optimizer.state_dict()["state"], rtol=0, atol=0)
    assert toy.acts(pilot) == [(6, "nan", ["skip_step"])]


def test_wrap_alone_guards_a_loop_that_never_mentions_the_pilot():
    model = toy.network(batch_norm=True)
    optimizer = adam(model)
    pilot = toy.wrap(model, optimizer)
    bad, poisoned = toy.bad_batches(1, 30), toy.poison(model, 70)
    toy.train(None, model, optimizer, 150, before=lambda *a: bad(*a) or poisoned(*a))
    pilot.close()
    assert [d.actions[0] for d in pilot.decisions] == ["skip_step", "skip_step", "rollback"]
    assert toy.val_loss(model) < 0.45 and toy.verified(pilot)


@pytest.mark.parametrize("memory_mb", [None, 0], ids=["memory", "disk"])
def test_rollbacks_restore_the_exact_state(memory_mb):
    model = toy.network(batch_norm=True)
    optimizer = adam(model)
    history = {}
    with toy.wrap(model, optimizer, policies=ROLLBACK, snapshots={"memory_mb": memory_mb}) as pilot:
        for step in range(1, 100):
            toy.train(pilot, model, optimizer, 1, before=toy.poison(model, 80, 81, 90), first=step)
            state = copy.deepcopy(optimizer.state_dict()["state"])
            history[step] = (toy.weights(model), state)
        assert bool(list(pilot.run_dir.glob("snapshots/*/*.pt"))) == (memory_mb == 0)
    # Step 75's snapshot has not earned trust yet, and an immediate repeat is no relapse. The
    # relapse goes no further back, since the weights of step 25 were clearly worse.
    assert [(d.step, d.restored_step) for d in pilot.decisions] == [(80, 50), (81, 50), (90, 50)]
    for decision in pilot.decisions:
        torch.testing.assert_close(
            history[decision.step], history[decision.restored_step], rtol=0, atol=0
        )
    assert pilot.steps == 99 and not (pilot.run_dir / "snapshots").exists()


def test_updates_after_a_rollback_do_not_change_its_snapshot():
    model = toy.network(batch_norm=True)
    optimizer = adam(model)
    initial = toy.weights(model)
    with toy.wrap(model, optimizer, policies=ROLLBACK) as pilot:
        for first in (1, 6):
            toy.train(pilot, model, optimizer, 5, before=toy.poison(model, 5, 10), first=first)
            assert toy.same(initial, model.state_dict())
            assert not optimizer.state  # Adam had none at step 0


def test_weights_loaded_after_wrap_are_what_a_rollback_returns_to():
    model, pretrained = toy.network(), toy.weights(toy.network(seed=7))
    optimizer = adam(model)
    with toy.wrap(model, optimizer) as pilot:
        model.load_state_dict(pretrained)
        toy.train(pilot, model, optimizer, 5, before=toy.poison(model, 5))
    assert toy.same(pretrained, model.state_dict())


def by_hand(optimizer):
    class Hand:
        steps = 0

        def step(self):
            self.steps += 1
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + self.steps / 50)

    return Hand()


SCHEDULES = {
    "by hand": by_hand,
    "lambda": lambda o: schedulers.LambdaLR(o, lambda step: 0.99**step),
    "step": lambda o: schedulers.StepLR(o, 20, 0.8),
    "multistep": lambda o: schedulers.MultiStepLR(o, [10, 50]),
    "exponential": lambda o: schedulers.ExponentialLR(o, 0.99),
    "linear": lambda o: schedulers.LinearLR(o, total_iters=60),
    "polynomial": lambda o: schedulers.PolynomialLR(o, 100),
    "cosine": lambda o: schedulers.CosineAnnealingLR(o, 100),
    "restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 15),
    "one cycle": lambda o: schedulers.OneCycleLR(o, 0.1, 100, cycle_momentum=False),
    "cyclic": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 10, cycle_momentum=False),
    "sequential": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o, total_iters=45), schedulers.CosineAnnealingLR(o, 50)], [45]
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("rate", [0.1, torch.tensor(0.1)], ids=["float", "tensor"])
def test_the_cut_holds_under_every_schedule_and_through_later_rollbacks(name, rate):
    """The rate is measured from how far a weight with a constant gradient really moves."""

    def moves(wrapped):
        model = nn.Linear(1, 1, bias=False).double()
        optimizer = torch.optim.SGD(model.parameters(), copy.deepcopy(rate))
        scheduler = SCHEDULES[name](optimizer)
        given = None if name == "by hand" else scheduler
        pilot = wrapped and toy.wrap(model, optimizer, given, policies=HEADLINE, defaults=False)
        distances = {}
        for step in range(1, 81):
            before = model.weight.item()
            bad = wrapped and step in (30, 60)
            model.weight.grad = torch.full_like(model.weight, math.nan if bad else 1.0)
            optimizer.step()
            scheduler.step()
            distances[step] = before - model.weight.item()
        pilot and pilot.close()
        return distances, pilot

    (bare, _), (cut, pilot) = moves(False), moves(True)
    used = toy.logged(pilot, "lr")
    for step in set(bare) - {30, 60}:
        expected = bare[step] * (1 if step < 30 else 0.5 if step < 60 else 0.25)
        assert cut[step] == pytest.approx(expected, rel=1e-5) == used[step]


def test_the_cut_holds_under_reduce_on_plateau_and_for_a_group_added_later():
    model = toy.network()
    optimizer = torch.optim.SGD(model[0].parameters(), 0.1)
    scheduler = schedulers.ReduceLROnPlateau(optimizer, factor=0.1, patience=0)
    with toy.wrap(model, optimizer, scheduler, policies=HEADLINE) as pilot:
        toy.train(pilot, model, optimizer, 3, before=toy.bad_batches(3))
        scheduler.step(1.0), scheduler.step(2.0)
        optimizer.add_param_group({"params": model[4].parameters(), "lr": 0.2})
        model.zero_grad()
        before = toy.weights(model)
        toy.train(pilot, model, optimizer, 1, first=4)
    for layer, rate in ((0, 0.005), (4, 0.1)):
        moved = before[f"{layer}.bias"] - model[layer].bias
        torch.testing.assert_close(moved, rate * model[layer].bias.grad)


def test_the_default_cut_is_given_back():
    model = toy.network()
    optimizer = adam(model)
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 280, before=toy.poison(model, 50))
    rates = toy.logged(pilot, "lr")
    assert rates[51] == rates[70] == 0.005 < rates[80] < rates[95] == 0.01
    assert pilot.decisions[0].outcome == "recovered"


def test_the_schedule_can_be_rewound():
    model = toy.network()
    optimizer = adam(model)
    scheduler = schedulers.ExponentialLR(optimizer, 0.99)
    policy = {"when": "nan", "do": {"rollback": {"rewind_schedule": True}}}
    with toy.wrap(model, optimizer, scheduler, policies=policy) as pilot:
        toy.train(pilot, model, optimizer, 45, scheduler, toy.poison(model, 45))
    assert scheduler.last_epoch == 26
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.01 * 0.99**26)


@pytest.mark.parametrize("where", ["optimizer", "ema", "unused weight"])
def test_damage_that_the_loss_does_not_show_is_never_snapshotted(where):
    model = toy.network()
    model.spare = nn.Parameter(torch.zeros(2))
    optimizer = adam(model)
    ema = torch.optim.swa_utils.AveragedModel(model)
    with toy.wrap(model, optimizer, state={"ema": ema}) as pilot:
        for step in range(1, 101):
            toy.train(pilot, model, optimizer, 1, first=step)
            ema.update_parameters(model)
            if step == 45:
                target = {
                    "optimizer": optimizer.state[model[0].weight]["exp_avg_sq"],
                    "ema": ema.module[0].weight,
                    "unused weight": model.spare,
                }[where]
                target.data.view(-1)[0] = math.inf  # in Adam's state it only freezes a weight
    assert [(d.step, d.restored_step) for d in pilot.decisions] == [(51, 25)]
    state = [v for s in optimizer.state.values() for v in s.values()]
    assert all(t.isfinite().all() for t in (*model.parameters(), *ema.parameters(), *state))
    assert ema.n_averaged == 25 + 50


def test_buffers_that_hold_infinity_by_design_are_no_fault():
    model = toy.network()
    model.register_buffer("mask", torch.full((2,), -math.inf))
    optimizer = adam(model)
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 70, before=toy.poison(model, 70))
    assert [(d.step, d.restored_step) for d in pilot.decisions] == [(70, 50)]


def test_a_run_of_bad_batches_costs_only_those_batches():
    bad = range(60, 90)
    model, twin = toy.network(), toy.network()
    optimizer, twin_optimizer = adam(model), adam(twin)
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 120, before=toy.bad_batches(*bad))
    toy.train(None, twin, twin_optimizer, 59)
    toy.train(None, twin, twin_optimizer, 31, first=90)
    assert toy.same(model.state_dict(), twin.state_dict()) and toy.verified(pilot)
    assert {action for d in pilot.decisions for action in d.actions} == {"skip_step"}


@pytest.mark.parametrize("style", ["own", "step"])
def test_a_rollout_of_bad_rewards_is_skipped_and_no_weights_are_lost(style):
    def train(model, steps):
        optimizer = adam(model)
        with toy.wrap(model, optimizer) as pilot:
            for step in steps:
                reward = math.nan if 60 <= step < 380 else 1.0
                if style == "step":
                    pilot.step(lambda part, r=reward: toy.loss_of(model)(part) * r, toy.batch(step))
                else:
                    optimizer.zero_grad()
                    (toy.loss_of(model)(toy.batch(step)) * reward).backward()
                    optimizer.step()
                yield pilot, model[0].weight.sum().item()

    model, twin = toy.network(), toy.network()
    pilots, sums = zip(*train(model, range(1, 400)), strict=True)
    list(train(twin, [*range(1, 60), *range(380, 400)]))
    assert toy.same(model.state_dict(), twin.state_dict()) and len(set(sums[58:379])) == 1
    assert {action for d in pilots[0].decisions for action in d.actions} == {"skip_step"}
    assert toy.verified(pilots[0])


@pytest.mark.parametrize("used", ["before the model", "after the model"])
def test_a_streak_that_finite_weights_cause_is_rolled_back_without_a_loss_function(used):
    model = toy.network()
    model.variance = nn.Parameter(torch.tensor(1.005))  # Adam walks it below zero in 100 steps
    optimizer = adam(model)
    with toy.wrap(model, optimizer) as pilot:
        for step in range(1, 161):
            optimizer.zero_grad()
            early = model.variance.sqrt() if used == "before the model" else None
            loss = toy.loss_of(model)(toy.batch(step)) + model.variance
            (loss + 0 * (early or model.variance.sqrt())).backward()
            optimizer.step()
    (rollback,) = [d for d in pilot.decisions if "rollback" in d.actions]
    assert rollback.evidence["weights_at_fault"] == (used == "after the model")
    assert pilot.decisions[-1] is rollback
    assert model.variance > 0 and toy.verified(pilot)


def test_nans_that_the_weights_cause_in_most_batches_are_damage():
    model = toy.network()
    model.variance = nn.Parameter(torch.tensor(1.005))  # Adam walks it below zero in 100 steps
    optimizer = adam(model)
    with toy.wrap(model, optimizer) as pilot:
        for step in range(1, 201):
            optimizer.zero_grad()
            loss = toy.loss_of(model)(toy.batch(step)) + model.variance
            (loss + 0 * (model.variance + 10 * (step % 7 == 0)).sqrt()).backward()
            optimizer.step()
    rollback = pilot.decisions[-1]
    assert rollback.actions == ["rollback", "scale_lr"] and rollback.evidence["weights_at_fault"]
    assert model.variance > 0 and toy.verified(pilot)


@pytest.mark.parametrize(
    "bad", [range(60, 100), range(60, 103), [step for step in range(60, 300) if step % 4]]
)
def test_a_probe_that_meets_a_good_batch_blames_no_weights(bad):
    model = toy.network()
    optimizer = adam(model)
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, max(bad) + 20, before=toy.bad_batches(*bad))
    assert {action for d in pilot.decisions for action in d.actions} == {"skip_step"}


def test_a_run_that_ends_in_the_middle_of_the_probe_keeps_its_weights():
    model = toy.network()
    optimizer = adam(model)
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 99, before=toy.bad_batches(*range(60, 100)))
        before = toy.weights(model)
        model(toy.batch(0)[0])
        assert not toy.same(before, model.state_dict())
    assert toy.same(before, model.state_dict())


@pytest.mark.parametrize("policies", [[], [{**HEADLINE[0], "limit": 2}]], ids=["default", "spent"])
def test_a_fault_that_never_ends_stops_the_run_on_good_weights(policies):
    model = toy.network(batch_norm=True)
    optimizer = adam(model)
    with (
        pytest.raises(autopilot.TrainingStopped, match="nan at step") as stop,
        toy.wrap(model, optimizer, policies=policies) as pilot,
    ):
        toy.train(pilot, model, optimizer, 1100, before=toy.bad_batches(*range(70, 1101)))
    assert stop.value.gave_up and pilot.should_stop and pilot.summary().status == "gave_up"
    assert toy.val_loss(model) < 0.5 and toy.verified(pilot)


def test_weights_that_were_never_finite_soon_stop_the_run():
    model = toy.network()
    model[0].bias.data[0] = math.nan
    optimizer = adam(model)
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 30)
    assert pilot.should_stop and "no good state" in pilot.decisions[-1].changes[0]


def test_finite_gradients_whose_norm_overflows_are_clipped_not_skipped():
    model = nn.Linear(4, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    before = model.weight.detach().clone()
    with toy.wrap(model, optimizer, clip_norm=1.0) as pilot:
        model.weight.grad = torch.full_like(model.weight, 1e30)
        optimizer.step()
    assert pilot.decisions == [] and toy.logged(pilot, "grad_norm")[1] == pytest.approx(2e30)
    torch.testing.assert_close(before - model.weight, torch.full_like(before, 0.5))


def test_half_precision_gradients_do_not_overflow_the_norm():
    model = nn.Linear(4, 1, bias=False).half()
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    with toy.wrap(model, optimizer) as pilot:
        model.weight.grad = torch.full_like(model.weight, 60000.0)
        optimizer.step()
    assert pilot.decisions == [] and toy.logged(pilot, "grad_norm") == {1: 120000.0}


def scaled_loop(pilot, model, optimizer, scaler, steps, before):
    for step in range(1, steps + 1):
        data = before(step, *toy.batch(step)) or toy.batch(step)
        with torch.autocast("cpu", torch.float16):
            loss = toy.loss_of(model)(data)
        if pilot:
            pilot.observe(loss=loss)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("sees_loss", [False, True])
def test_under_a_scaler_bad_batches_spare_the_scale_and_damage_is_rolled_back(fused, sees_loss):
    model = toy.network(batch_norm=True)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=fused)
    scaler = torch.amp.GradScaler("cpu", 1024.0)
    bad, poisoned = toy.bad_batches(10, 11, 12), toy.poison(model, 70)
    with toy.wrap(model, optimizer, scaler=scaler) as pilot:
        observer = pilot if sees_loss else None
        scaled_loop(observer, model, optimizer, scaler, 120, lambda *a: bad(*a) or poisoned(*a))
    assert [d.actions[0] for d in pilot.decisions] == ["skip_step"] * 3 + ["rollback"]
    assert scaler.get_scale() == 1024.0 and toy.val_loss(model) < 0.45


def test_a_collapsed_scale_is_reset():
    model = toy.network()
    optimizer = adam(model)
    scaler = torch.amp.GradScaler("cpu", 1024.0)

    def collapse(step, x, y):
        if step == 30:
            scaler.update(new_scale=1e-9)

    with toy.wrap(model, optimizer, scaler=scaler) as pilot:
        scaled_loop(pilot, model, optimizer, scaler, 120, collapse)
    assert toy.acts(pilot) == [(30, "scale_collapse", ["reset_scaler"])]
    assert scaler.get_scale() == 1024.0 and toy.val_loss(model) < 0.45


def test_two_pilots_share_a_model_and_a_scaler():
    model = toy.network()
    optimizers = [adam(model[0]), torch.optim.SGD(model[4].parameters(), 0.1)]
    scaler = torch.amp.GradScaler("cpu", 64.0)
    pilots = [toy.wrap(model, optimizer, scaler=scaler) for optimizer in optimizers]
    for step in range(1, 121):
        toy.poison(model, 45)(step, None, None)
        model.zero_grad()
        scaler.scale(toy.loss_of(model)(toy.batch(step))).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
    for pilot in pilots:
        pilot.close()
    assert toy.acts(pilots[0]) == [(45, "nan", ["rollback", "scale_lr"])]
    assert toy.val_loss(model) < 0.5 and "step" not in vars(scaler)
