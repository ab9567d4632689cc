"""A wrong learning rate is named from the path of the weights, and mended under `bold`."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler

import autopilot
from autopilot import journal
from autopilot.engine.detectors.learning_rate import Path, TuneLr
from autopilot.state.weight_path import WeightPath
from autopilot.views.report import RunReport
from tests import toy
from tests.engine.synthetic import engine_for, feed, findings, step_of

LOW, TUNED, HIGH = 1e-4, 1e-2, 1.0


def run(rate, steps=100, schedule=None, before=None, kind=Adam, planned=None, **config):
    model = toy.network()
    optimizer = kind(model.parameters(), rate)
    scheduler = schedule and schedule(optimizer)
    with autopilot.wrap(
        model, optimizer, scheduler, config=toy.QUIET | config, total_steps=planned
    ) as pilot:
        toy.train(pilot, model, optimizer, steps, scheduler, before)
    return pilot, model


def bare(rate, steps):
    model = toy.network()
    toy.train(None, model, Adam(model.parameters(), rate), steps)
    return model


def named(pilot):
    return [decision for decision in pilot.decisions if decision.detector == "learning_rate"]


def verdict(pilot):
    report = RunReport()
    for record in journal.read(pilot.run_dir):
        report.add(record)
    return report.verdict()


def noisy(step, x, y):
    """Half of the labels are wrong, so that no rate brings the loss near zero."""
    return x, torch.cat([y[:16], y[16:].roll(1)])


ONLY = {"defaults": False, "policies": [{"when": "learning_rate", "do": "alert"}]}
TUNING = {"defaults": False, "policies": [{"when": "learning_rate", "do": "tune_lr"}]}


def test_a_low_rate_is_named_once_and_the_run_keeps_its_bits():
    pilot, model = run(LOW, 150)
    (alert,) = named(pilot)
    assert (alert.actions, alert.evidence["kind"]) == (["alert"], "too_low")
    assert 10 <= alert.evidence["factor"] <= 100 and alert.step < 75
    assert toy.same(toy.weights(model), toy.weights(bare(LOW, 150))) and toy.verified(pilot)
    assert verdict(pilot).level == "warn" and alert.advice[0] in verdict(pilot).advice


@pytest.mark.parametrize(
    ("loss", "travel", "kinds"), [(1.5, 1.5, ["too_high"]), (1.5, 0.5, []), (1.05, 1.5, [])]
)
def test_weights_that_have_moved_beyond_their_size_to_a_worse_loss_moved_too_far(
    loss, travel, kinds
):
    path = Path(cosine=0.3, pace=0.02, churn=0.2, travel=travel, share_of_rate=1.0, planned=0.0)
    steps = [
        step_of(step, {"loss": 1.0 if step == 1 else loss + 0.2 * (step % 3 - 1), "lr": 0.1})
        for step in range(1, 62)
    ]
    steps[-1].facts.update(path=path._asdict(), sampled=True)
    assert [one.evidence["kind"] for one in feed(engine_for(**ONLY), steps)] == kinds


STRAIGHT, THROWN = {"cosine": 0.9, "pace": 2e-3}, {"travel": 5.0}


def judged(path, at=81, level=1.5, fall=0.0, cut=1.0):
    """The decisions on a loss that began at 2, with this path at the last three points."""
    usual = Path(cosine=0.3, pace=0.02, churn=0.2, travel=0.5, share_of_rate=1.0, planned=0.0)
    losses = [2.0] + [level * (1 - fall) ** (index // 20) for index in range(1, at)]
    rates = {"lr": 0.1 * cut, "scheduled_lr": 0.1}
    steps = [step_of(step, {"loss": loss} | rates) for step, loss in enumerate(losses, 1)]
    for seen in steps[-41::20]:
        seen.facts.update(path=usual._asdict() | path, sampled=True)
    return feed(engine_for(**ONLY), steps)


@pytest.mark.parametrize(
    ("path", "run", "factors"),
    [
        (STRAIGHT, {}, [10]),
        (STRAIGHT | {"pace": 1e-5}, {}, [30]),
        (STRAIGHT | {"pace": 1e-5}, {"cut": 0.03}, [10]),  # not back to the rate that failed
        (STRAIGHT | {"pace": 1e-5}, {"cut": 0.3}, []),
        (STRAIGHT | {"cosine": 0.65}, {}, [10]),
        (STRAIGHT | {"cosine": 0.5}, {}, []),  # as a tuned run's may be
        (STRAIGHT, {"level": 0.8}, [10]),
        (STRAIGHT, {"level": 0.4}, []),  # most of the loss has gone
        (STRAIGHT | {"pace": 1e-5}, {"at": 1901}, [30]),
        (STRAIGHT | {"pace": 1e-5}, {"at": 2101}, []),  # too late, in a run of unknown length
        (THROWN, {}, [0.1]),
        ({"travel": 300.0}, {}, [0.01]),
        (THROWN, {"fall": 0.15}, []),  # the loss is still falling
        (THROWN, {"at": 401}, []),  # healthy weights drift off in time
        (THROWN | {"cosine": 0.9}, {}, []),  # the weights have far to go
        (THROWN | {"churn": 0.008}, {}, []),  # or have got there
        (THROWN | {"cosine": 0.9, "churn": 0.003}, {}, [0.1]),  # or they only decay
    ],
)
def test_the_path_tells_how_far_off_the_rate_is(path, run, factors):
    assert [one.evidence["factor"] for one in judged(path, **run)] == factors


def test_the_trial_of_a_higher_rate_grows_with_the_run():
    finding = SimpleNamespace(evidence={"factor": 10.0})
    assert [TuneLr().trial_steps(finding, updates) for updates in (60, 800)] == [79, 399]


def test_a_high_rate_is_named():
    (alert,) = named(run(HIGH, before=noisy, **ONLY)[0])
    assert alert.evidence["kind"] == "too_high" and alert.evidence["factor"] <= 0.1


@pytest.mark.parametrize("rate", [TUNED / 3, TUNED, 3 * TUNED])
def test_a_good_rate_is_left_alone_even_under_bold(rate):
    pilot, model = run(rate, 150, defaults="bold")
    assert not pilot.decisions and toy.same(toy.weights(model), toy.weights(bare(rate, 150)))


@pytest.mark.parametrize(
    "length",
    [
        {"planned": 100_000},
        {"schedule": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 100_000)},
        {"schedule": lambda optimizer: lr_scheduler.PolynomialLR(optimizer, 100_000)},
    ],
)
def test_a_low_rate_is_enough_for_a_long_run(length):
    assert not named(run(LOW, **length)[0])


def test_nothing_is_said_in_the_second_half_of_a_run():
    assert not named(run(LOW, planned=100)[0])


@pytest.mark.parametrize(
    "share", [lambda step: (step + 1) / 1000, lambda step: 0.01 * (1 + step // 500)]
)
def test_a_warm_up_is_waited_for(share):
    pilot, _ = run(TUNED / 3, schedule=lambda optimizer: lr_scheduler.LambdaLR(optimizer, share))
    assert not named(pilot)


def test_a_tight_clip_is_not_taken_for_a_low_rate():
    assert not named(run(0.1, kind=SGD, clip_norm=1e-3, **ONLY)[0])
    assert named(run(1e-3, kind=SGD, **ONLY)[0])


def test_weights_that_begin_tiny_may_go_far():
    model = toy.network()
    for layer in (model[0], model[4]):
        nn.init.normal_(layer.weight, std=1e-3)
    optimizer = Adam(model.parameters(), TUNED)
    with toy.wrap(model, optimizer, **ONLY) as pilot:
        toy.train(pilot, model, optimizer, 200, before=noisy)
    assert not named(pilot)


def q_loss(model, x, y):
    return F.mse_loss(model(x).gather(1, y[:, None]), torch.ones(len(x), 1))


def ppo_loss(model, x, y):
    ratio = (model(x)[:, 0] - 1).exp()
    return 2 - torch.minimum(ratio, ratio.clamp(0.8, 1.2)).mean()


def picked(model, x, y):
    return model(x).log_softmax(1).gather(1, y[:, None])


def actor_critic_loss(model, x, y):
    return 2 - (picked(model, x, y) * (x[:, 3:4] + 1)).mean()


def test_a_cross_entropy_that_is_written_with_gather_is_judged():
    model = toy.network()
    with toy.wrap(model, Adam(model.parameters(), LOW)) as pilot:
        for step in range(100):
            pilot.step(lambda batch: -picked(model, *batch).mean(), toy.batch(step))
    assert [decision.evidence["kind"] for decision in named(pilot)] == ["too_low"]


@pytest.mark.parametrize("loss", [q_loss, ppo_loss, actor_critic_loss])
def test_it_is_silent_in_reinforcement_learning(loss):
    model = toy.network()
    with toy.wrap(model, Adam(model.parameters(), LOW)) as pilot:
        for step in range(100):
            pilot.step(lambda batch: loss(model, *batch), toy.batch(step))
    assert not named(pilot)


def test_it_is_silent_in_a_gan():
    torch.manual_seed(0)
    maker, critic = nn.Linear(8, 8), nn.Linear(8, 1)
    making, judging = (Adam(model.parameters(), LOW) for model in (maker, critic))
    with toy.wrap(maker, making) as one, toy.wrap(critic, judging) as other:
        for step in range(100):
            real, fake = toy.batch(step)[0] + 2, maker(torch.randn(32, 8))
            one.step(lambda fake: F.softplus(-critic(fake)).mean(), fake)
            logits = torch.cat([-critic(real), critic(fake.detach())])
            other.step(lambda logits: F.softplus(logits).mean(), logits)
    assert not named(one) + named(other)


def test_bold_raises_a_low_rate_and_says_which_to_set():
    pilot, model = run(LOW, 200, defaults="bold")
    (raised,) = named(pilot)
    assert raised.outcome == "recovered" and raised.effects["lr_factor"] >= 10
    assert toy.val_loss(model) < 0.5 * toy.val_loss(bare(LOW, 200)) and toy.verified(pilot)
    assert f"{LOW * raised.effects['lr_factor']:.2g}" in verdict(pilot).advice[0]


def test_a_high_rate_starts_again_lower():
    pilot, model = run(HIGH, 200, before=noisy, **TUNING)
    cut = named(pilot)[0]
    assert (cut.restored_step, cut.outcome) == (0, "recovered") and toy.verified(pilot)
    assert toy.val_loss(model) < toy.val_loss(run(HIGH, 200, before=noisy, **ONLY)[1])


@pytest.mark.parametrize("factor", [1e5, 0.01])
def test_a_change_that_does_not_help_is_undone_and_not_tried_again(factor):
    policy = {"when": "learning_rate", "do": {"tune_lr": factor}}
    pilot, _ = run(LOW, 260, defaults=False, policies=[policy])
    (tried,) = named(pilot)
    assert tried.outcome != "recovered" and toy.logged(pilot, "lr")[260] == LOW
    assert not verdict(pilot).advice and toy.verified(pilot)


def test_the_sample_of_a_large_model_crosses_its_columns():
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(3)))
    optimizer = SGD(model.parameters(), 0.1)
    objects = SimpleNamespace(optimized=model.parameters, optimizer=optimizer, scheduler=None)
    path = WeightPath(objects)
    first = copy.deepcopy(model)
    for updates in (0, 20, 40):
        for layer, start in zip(model, first, strict=True):
            layer.weight.data[:, 256:] = start.weight.data[:, 256:] * (1 + updates / 40)
        measured = path.measure(updates, updates + 1)
    assert measured.cosine == pytest.approx(1) and measured.travel == pytest.approx(0.7, abs=0.05)


@pytest.mark.parametrize(
    ("reaches", "steps"), [([2, 2], [61]), ([9, 5, 5], [81]), ([9, 5, 9, 5], []), ([9, 7, 7], [])]
)
def test_a_rate_that_is_only_just_too_low_must_look_so_twice(reaches, steps):
    def facts(step):
        if step % 20 != 1 or not 0 <= (index := step // 20 - 2) < len(reaches):
            return {}
        path = Path(0.9, reaches[index] / 2000, 0.01, 0.1, 1.0, 0.0)
        return {"path": path._asdict(), "sampled": True}

    found = findings("learning_rate", lambda step: {"loss": 2.0, "lr": LOW}, 150, facts_at=facts)
    assert [one.step for one in found] == steps
