"""Real runs whose loss rises: damage is rolled back, and the user's own doing is left alone."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

import autopilot
from autopilot import journal
from autopilot.records import Note, Observation
from tests import toy

STYLES = pytest.mark.parametrize("style", ["own", "step"])


def run(event=None, style="own", wrapped=True, steps=220, dropout=0.0, damage=None, **config):
    """`event(pilot, model, step, x, y)` may change the model, and may return another batch.

    `damage(model)` is done by update 149.
    """
    model = toy.network(batch_norm=True, dropout=dropout)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    pilot = toy.wrap(model, optimizer, **config) if wrapped else None
    if damage:
        toy.damage(optimizer, lambda: damage(model), 149)
    before = lambda *batch: event and event(pilot, model, *batch)  # noqa: E731
    toy.train(pilot, model, optimizer, steps, before=before, style=style if wrapped else "own")
    if pilot:
        pilot.close()
        assert toy.verified(pilot)
    return pilot, model


def assert_untouched(event=None, **options):
    pilot, model = run(event, **options)
    assert toy.same(model.state_dict(), run(event, wrapped=False, **options)[1].state_dict())
    return pilot


def notes(pilot):
    records = journal.read(pilot.run_dir)
    return [r.message for r in records if isinstance(r, Note) and r.topic == "info"]


def results(pilot):
    records = journal.read(pilot.run_dir)
    return [r.facts for r in records if isinstance(r, Observation) and r.kind == "test"]


def scramble(model):
    model[4].weight.data.copy_(5 * model[4].weight.data.roll(1, 0))


@STYLES
def test_damage_is_rolled_back_with_what_was_measured(style):
    pilot, model = run(style=style, damage=scramble)
    (rollback,) = (d for d in pilot.decisions if d.restored_step is not None)
    assert (rollback.restored_step, rollback.evidence["cause"]) == (125, "weights")
    assert ("paired_gain" in rollback.evidence) == (style == "step")
    assert "the weights of step 125" in rollback.message and toy.val_loss(model) < 0.45


@STYLES
def test_a_new_task_gets_one_note_and_keeps_its_bits(style):
    relabel = lambda pilot, model, step, x, y: (x, (y + (step >= 150)) % 3)  # noqa: E731
    pilot = assert_untouched(relabel, style=style)
    (note,) = notes(pilot)
    assert "The data has changed" in note and pilot.decisions == []


def test_both_tests_leave_no_trace():
    policies = {"when": ["loss_spike", "divergence", "gradient_explosion"], "do": "alert"}
    pilot = assert_untouched(damage=scramble, style="step", dropout=0.2, policies=policies)
    assert any(facts.get("paired_gain", 0) > 1 for facts in results(pilot))


def test_a_dry_run_tests_too_and_changes_nothing():
    pilot = assert_untouched(damage=scramble, dry_run=True)
    assert pilot.decisions[0].restored_step == 125 and pilot.decisions[0].dry_run


def reset(pilot, model, step, x, y):
    if step == 150:
        model[4].reset_parameters()


def load(pilot, model, step, x, y):
    if step == 150:
        with torch.random.fork_rng():
            model.load_state_dict(toy.network(seed=1, batch_norm=True).state_dict())


def announced(pilot, model, step, x, y):
    if step == 150:
        if pilot:
            pilot.expect_change("a new head")
        scramble(model)


def prune_harder(pilot, model, step, x, y):
    with torch.no_grad():
        model[4].weight[:, : 1 if step < 150 else 21] = 0


@STYLES
@pytest.mark.parametrize("change", [reset, load, announced, prune_harder])
def test_a_deliberate_change_stands(change, style):
    pilot = assert_untouched(change, style=style)
    assert any("no rollback goes further back" in note for note in notes(pilot))


def test_damage_after_a_change_goes_back_only_to_the_change():
    def event(pilot, model, step, x, y):
        reset(pilot, model, step, x, y)
        toy.poison(model, 155)(step, x, y)

    assert [d.restored_step for d in run(event)[0].decisions] == [149]


def test_a_habit_of_clamping_is_no_change_and_hides_no_nan():
    def event(pilot, model, step, x, y):
        with torch.no_grad():
            model[0].weight.clamp_(-0.5, 0.5)
        toy.poison(model, 150)(step, x, y)

    pilot, _ = run(event)
    [rollback] = pilot.decisions
    assert 125 <= rollback.restored_step < 150  # the newest snapshot, wherever the cadence put it
    assert not any("baseline" in note for note in notes(pilot))


@pytest.mark.parametrize("way", ["resume", "load_state_dict"])
def test_a_habit_of_clamping_survives_a_resume(way):
    model = toy.network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def clamp(step, x, y):
        with torch.no_grad():
            model[0].weight.clamp_(-0.5, 0.5)

    def wrap(run_dir):
        resume = way == "resume"
        return autopilot.wrap(model, optimizer, config=toy.QUIET, run_dir=run_dir, resume=resume)

    with wrap("first") as first:
        toy.train(first, model, optimizer, 20, before=clamp)
        first.observe(val_loss=0.5)
        best, state = toy.weights(model), first.state_dict()
    with wrap("first" if way == "resume" else "second") as pilot:
        if way == "load_state_dict":
            pilot.load_state_dict(state)
        toy.train(pilot, model, optimizer, 5, before=clamp, first=21)
        pilot.observe(val_loss=0.6)
    assert pilot.steps == 25 and toy.same(pilot.best_state_dict(), best)


def test_a_change_lets_go_of_the_best_weights_from_before_it():
    model = toy.network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 3)
        pilot.observe(val_loss=0.5)
        pilot.expect_change()
        toy.train(pilot, model, optimizer, 1, first=4)
        assert pilot.best_state_dict() is None
        pilot.observe(val_loss=0.9)
    assert toy.same(pilot.best_state_dict(), toy.weights(model))


def test_swapping_in_an_average_for_validation_keeps_the_best_validation():
    model = toy.network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with toy.wrap(model, optimizer) as pilot:
        for first, value in zip(range(1, 300, 60), [0.9, 0.8, 0.1, 0.5, 0.5], strict=True):
            toy.train(pilot, model, optimizer, 60, first=first)
            trained = copy.deepcopy(model.state_dict())
            model.load_state_dict(toy.network().state_dict())
            pilot.observe(val_loss=value)
            model.load_state_dict(trained)
    assert notes(pilot) == [] and pilot.best_state_dict() is not None


def test_weights_that_jump_under_batch_norm_are_rolled_back_though_the_loss_does_not_show_it():
    pilot, model = run(damage=lambda model: model[0].weight.mul_(100))
    assert [d.restored_step for d in pilot.decisions if "rollback" in d.actions] == [125]
    assert model[0].weight.abs().max() < 3


def test_a_trained_model_under_a_new_wrap_is_left_alone():
    trained = run(wrapped=False)[1]
    for seed in range(8):
        model = copy.deepcopy(trained).eval()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        with toy.wrap(model, optimizer) as pilot:
            for step in range(60):
                pilot.step(toy.loss_of(model), toy.batch(100 * seed + step, rows=2))
        assert not any(decision.intervention for decision in pilot.decisions)


class PlainDescent(torch.optim.Optimizer):
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            p.data -= self.param_groups[0]["lr"] * p.grad


@pytest.mark.parametrize("kind", [PlainDescent, torch.optim.Adam])
def test_a_tight_clip_is_raised_only_where_the_updates_are_measured_to_feel_it(kind):
    model = toy.network()
    optimizer = kind(model.parameters(), {"lr": 0.2} if kind is PlainDescent else 1e-5)
    with toy.wrap(model, optimizer, clip_norm=1e-3) as pilot:
        toy.train(pilot, model, optimizer, 150)
    raised = any("scale_clip_norm" in decision.actions for decision in pilot.decisions)
    assert raised == (kind is PlainDescent) == (toy.val_loss(model) < 0.6)


@pytest.mark.parametrize("momentum", [{"momentum": 0.9}, {"momentum": 0.95, "nesterov": True}])
@pytest.mark.parametrize("warm_up", [False, True])
def test_momentum_does_not_make_sgd_pass_for_an_adaptive_optimizer(momentum, warm_up):
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.02, weight_decay=1e-4, **momentum)
    scheduler = LambdaLR(optimizer, lambda done: min(done / 10, 1) if warm_up else 1)
    with toy.wrap(model, optimizer, scheduler, clip_norm=1e-3) as pilot:
        toy.train(pilot, model, optimizer, 200, scheduler)
    assert toy.acts(pilot)[0][2] == ["scale_clip_norm"] and toy.val_loss(model) < 0.6


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad])
@pytest.mark.parametrize(("width", "warm_up"), [(64, False), (8, False), (8, True)])
def test_an_adaptive_optimizer_under_a_clip_that_always_binds_is_left_alone(kind, width, warm_up):
    """As in PPO, whose value loss does not fall."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1))
    optimizer = kind(model.parameters(), 2.5e-4)
    scheduler = LambdaLR(optimizer, lambda done: min(done / 10, 1) if warm_up else 1)
    with toy.wrap(model, optimizer, scheduler, clip_norm=0.5) as pilot:
        for step in range(160):
            batch = torch.randn(32, 4), 30 + step / 50 + torch.randn(32, 1)
            pilot.step(lambda part: F.mse_loss(model(part[0]), part[1]), batch)
            scheduler.step()
    assert not any(decision.intervention for decision in pilot.decisions)


def test_the_slope_is_the_same_under_a_loss_scale_a_multiple_and_the_loops_own_clip():
    def slopes(scale, clip, multiple=1):
        torch.manual_seed(0)
        model = nn.Linear(8, 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        toy.damage(optimizer, lambda: model.weight.add_(3.0 * torch.eye(3, 8).roll(1, 0)), 49)
        with toy.wrap(model, optimizer, scaler=scaler, dry_run=True) as pilot:
            for step in range(1, 60):
                optimizer.zero_grad()
                x, y = toy.batch(step)
                pilot.observe(loss=(loss := F.cross_entropy(model(x), y)))
                scaler.scale(multiple * loss).backward()
                if clip:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), clip)
                scaler.step(optimizer)
                scaler.update()
        return [facts["slope"] for facts in results(pilot)]

    plain = slopes(1.0, None)
    assert max(plain) > 1
    assert slopes(1024.0, None) == pytest.approx(plain, rel=1e-4)
    assert slopes(1.0, None, multiple=24) == pytest.approx(plain, rel=1e-4)
    assert slopes(1024.0, 0.01) == pytest.approx(plain, rel=1e-3)
