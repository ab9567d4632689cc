"""Stalls, overfitting, trials and the other actions, on real models."""

import pytest
import torch
from torch import nn
from torch.nn.functional import softplus

import autopilot
from tests import toy


def sgd(model, lr=0.1, **more):
    return torch.optim.SGD(model.parameters(), lr, **more)


@pytest.mark.parametrize("policies", [[], [{"when": "stall", "do": [{"scale_clip_norm": 2}]}]])
def test_a_clip_that_holds_the_run_back_is_raised(policies):
    losses = []
    for config in ({"defaults": False}, {"policies": policies}):
        model = toy.network()
        optimizer = sgd(model)
        with toy.wrap(model, optimizer, clip_norm=1e-4, **config) as pilot:
            toy.train(pilot, model, optimizer, 500)
        losses.append(toy.val_loss(model))
    assert losses[0] > 1.0 and losses[1] < 0.45
    assert {(d.detector, *d.actions) for d in pilot.decisions} == {("stall", "scale_clip_norm")}
    assert max(toy.logged(pilot, "clip_norm").values()) < 2 and toy.verified(pilot)


def regress(rate, clip, steps, scale=1.0, noise=0.0, heavy=1.0, planned=None, after=None):
    """Returns the error on clean targets. A small `heavy` gives the noise heavy tails."""
    model, generator = toy.network(), torch.Generator().manual_seed(0)
    optimizer = sgd(model, rate)
    config = toy.QUIET | {"clip_norm": clip}
    with autopilot.wrap(model, optimizer, config=config, total_steps=planned) as pilot:
        for step in range(1, steps + 1):
            x, top, bottom = (torch.randn(32, width, generator=generator) for width in (8, 3, 3))
            optimizer.zero_grad()
            y = scale * x[:, :3] + noise * top / (bottom.abs() + heavy)
            (model(x) - y).square().mean().backward()
            optimizer.step()
            if after:
                after(step, model, pilot)
    return (model(x) - scale * x[:, :3]).square().mean().item(), pilot


@pytest.mark.parametrize(("rate", "clip", "heavy"), [(1.0, 0.01, 1.0), (0.3, 0.05, 0.3)])
def test_a_clip_that_is_tight_on_purpose_is_put_back(rate, clip, heavy):
    """In the first case the loss does fall in the trial, as it would have under the clip."""
    error, pilot = regress(rate, clip, 500, noise=3.0, heavy=heavy)
    assert [(d.actions, d.outcome) for d in pilot.decisions] == [(["scale_clip_norm"], "no_effect")]
    assert toy.logged(pilot, "clip_norm")[500] == clip and error < 0.2 and toy.verified(pilot)


ON_PURPOSE = {"rate": 1.0, "clip": 0.01, "noise": 3.0}


def into_the_trial(steps):
    return regress(steps=200, **ON_PURPOSE)[1].decisions[0].step + steps


@pytest.mark.parametrize("steps", [2, 60])
@pytest.mark.parametrize("planned", [False, True])
def test_a_trial_that_the_end_cuts_short_is_undone(steps, planned):
    last, held = into_the_trial(steps), {}
    _, pilot = regress(
        steps=last,
        planned=last if planned else None,
        after=lambda step, model, _: held.update({step: toy.weights(model), "model": model}),
        **ON_PURPOSE,
    )
    before = held[last - steps - 1]
    assert toy.same(toy.weights(held["model"]), before) and toy.verified(pilot)
    assert pilot.summary().restored_step == last - steps - 1
    # The script may have saved its model before it closed the pilot.
    assert toy.same(held[last] if planned else torch.load(pilot.run_dir / "last.pt"), before)


@pytest.mark.parametrize("planned", [False, True])
def test_a_trial_that_has_helped_by_the_end_stands(planned):
    last = regress(0.1, 1e-4, 200)[1].decisions[0].step + 60
    error, pilot = regress(0.1, 1e-4, last, planned=last if planned else None)
    assert [d.outcome for d in pilot.decisions] == ["recovered"] and error < 0.1


@pytest.mark.parametrize("further", [0, 5])
def test_weights_that_the_script_loads_in_a_trial_stand_and_its_clip_comes_back(further):
    loaded_at, other, held = into_the_trial(30), toy.weights(toy.network(1)), {}

    def load(step, model, pilot):
        if step == loaded_at:
            model.load_state_dict(other)
            held["model"] = model

    _, pilot = regress(steps=loaded_at + further, after=load, **ON_PURPOSE)
    torch.testing.assert_close(toy.weights(held["model"]), other, rtol=0, atol=0.01 * further)
    assert toy.verified(pilot)


def test_the_trial_of_a_looser_clip_outlasts_a_slow_start():
    _, pilot = regress(0.001, 1e-4, 200, scale=100.0, noise=1.0)
    assert [d.outcome for d in pilot.decisions if d.intervention] == ["recovered"]


def test_a_gan_at_its_equilibrium_is_no_stall():
    torch.manual_seed(0)
    maker, judge = (nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, n)) for n in (2, 1))
    making, judging = (torch.optim.Adam(m.parameters(), 2e-4, (0.5, 0.999)) for m in (maker, judge))
    with toy.wrap(maker, making) as one, toy.wrap(judge, judging) as other:
        for _ in range(420):
            fake, real = maker(torch.randn(64, 2)), 0.3 * torch.randn(64, 2)
            judging.zero_grad()
            (softplus(-judge(real)) + softplus(judge(fake.detach()))).mean().backward()
            judging.step()
            making.zero_grad()
            softplus(-judge(fake)).mean().backward()
            making.step()
    assert one.decisions == other.decisions == []


@pytest.mark.parametrize("rate", [1e-6, 0.01, 0.3])
def test_labels_that_belong_to_no_input_are_still_a_stall(rate):
    model = toy.network()
    optimizer = sgd(model, rate)
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 260, before=lambda s, x, y: (x, toy.batch(-s)[1]))
    kinds = [d.evidence["kind"] for d in pilot.decisions]
    assert kinds == ["too_low"] * (rate == 1e-6) + ["never_learned"]


def test_a_tight_clip_that_adam_does_not_feel_is_left_alone():
    model = toy.network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with toy.wrap(model, optimizer, clip_norm=1e-3) as pilot:
        toy.train(pilot, model, optimizer, 400)
    assert pilot.decisions == [] and toy.val_loss(model) < 0.4


def test_a_clip_that_is_written_by_hand_gets_a_warning():
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with toy.wrap(model, optimizer) as pilot:
        for step in range(20):
            optimizer.zero_grad()
            toy.loss_of(model)(toy.batch(step)).backward()
            norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
            for parameter in model.parameters():
                parameter.grad *= 0.05 / norm
            optimizer.step()
    (warning,) = toy.warnings(pilot)
    assert "clip_grad_norm_" in warning and "clip_norm: 0.05" in warning


def test_the_automatic_clip_follows_the_run_and_blunts_an_outlier():
    model = toy.network()
    optimizer = sgd(model)
    with toy.wrap(model, optimizer, clip_norm="auto", defaults=False) as pilot:
        toy.train(pilot, model, optimizer, 100)
        before = model[4].weight.detach().clone()
        pilot.step(lambda data: 1e4 * toy.loss_of(model)(data), toy.batch(0))
    clips, norms = toy.logged(pilot, "clip_norm"), toy.logged(pilot, "grad_norm")
    assert [step for step in clips if norms[step] > clips[step]] == [101]
    assert (model[4].weight - before).norm() <= 0.1 * clips[101] < 0.2


@pytest.mark.parametrize("monitor", ["val_loss", "fit"])
def test_overfitting_stops_on_the_best_weights(monitor):
    model = toy.network(batch_norm=True)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    x, y = toy.batch(0, rows=48)
    y[:10] = (y[:10] + 1) % 3
    seen = []
    tuning = {"overfitting": {"monitor": monitor, "mode": "max" if monitor == "fit" else "min"}}
    with toy.wrap(model, optimizer, defaults="bold", detectors=tuning) as pilot:
        for _ in range(100):  # ignores should_stop, and `with` swallows what that raises
            for _ in range(3):
                optimizer.zero_grad()
                loss = toy.loss_of(model)((x, y))
                pilot.observe(loss=loss)
                loss.backward()
                optimizer.step()
            seen.append((toy.val_loss(model), toy.weights(model)))
            pilot.observe(**{monitor: seen[-1][0] * (-1 if monitor == "fit" else 1)})
    best, weights = min(seen, key=lambda entry: entry[0])
    assert len(seen) < 30 and seen[-1][0] > 1.1 * best and toy.same(weights, model.state_dict())
    assert toy.acts(pilot) == [(3 * len(seen), "overfitting", ["restore_best", "stop"])]
    assert pilot.summary().status == "stopped" and toy.verified(pilot)


def test_a_condition_stops_the_run_and_batches_ends_early():
    model = toy.network()
    optimizer = sgd(model, 1e-5)
    rule = {"when": {"metric": "loss", "above": 0.6, "after_step": 20}, "do": "stop"}
    with toy.wrap(model, optimizer, policies=[rule]) as pilot:
        for _ in range(3):
            for data in pilot.batches(map(toy.batch, range(15))):
                pilot.step(toy.loss_of(model), data)
    assert toy.acts(pilot) == [(21, "loss > 0.6 after step 20", ["stop"])] and pilot.steps == 21


@pytest.mark.parametrize("fault", ["ruined", "surge", "stays high", "outlier"])
def test_finite_faults_are_rescued_by_the_defaults(fault):
    def run(wrapped, faulty):
        model = toy.network()
        optimizer = sgd(model, momentum=0.9, lr=0.05)

        def plant(step, x, y):
            if fault == "ruined" and step == 199:
                toy.damage(optimizer, lambda: model[0].weight.normal_(0, 30))
            if fault in ("surge", "stays high"):
                high = step >= 200 and (fault != "surge" or step < 208)
                optimizer.param_groups[0]["lr"] = 50 if high else 0.05
            if fault == "outlier":
                scale[0] = 1e4 if step == 200 else 1

        scale = [1]
        model[4].weight.register_hook(lambda grad: grad * scale[0])
        pilot = toy.wrap(model, optimizer) if wrapped else None
        toy.train(pilot, model, optimizer, 300, before=plant if faulty else None)
        if pilot:
            pilot.close()
            assert toy.verified(pilot)
        return toy.val_loss(model)

    clean = run(False, False)
    assert run(True, True) < clean + 0.03 < run(False, True) - 0.1


TRIAL = {"when": "stall", "do": [{"scale_lr": 10}], "trial": 90, "limit": 3}


def test_a_trial_that_helps_is_kept():
    model = toy.network()
    optimizer = sgd(model, 2e-4)
    with toy.wrap(model, optimizer, policies=[TRIAL]) as pilot:
        toy.train(pilot, model, optimizer, 300)
    trial = next(decision for decision in pilot.decisions if decision.intervention)
    assert trial.outcome == "recovered" and toy.verified(pilot)
    assert toy.logged(pilot, "lr")[300] == pytest.approx(2e-3)


@pytest.mark.parametrize("factor", [10, 1e6], ids=["useless", "ruinous"])
def test_a_trial_that_does_not_help_is_undone_with_its_state(factor):
    model = toy.network()
    optimizer = sgd(model, 1e-3, momentum=0.9)
    states = {}
    with toy.wrap(
        model, optimizer, policies=[{**TRIAL, "do": {"scale_lr": factor}, "limit": 1}]
    ) as pilot:
        for step in range(1, 351):
            noise = lambda step, x, y: (x, toy.batch(-step)[1])  # noqa: E731
            toy.train(pilot, model, optimizer, 1, before=noise, first=step)
            states[step] = toy.weights(model)
    (trial,) = [d for d in pilot.decisions if d.detector == "stall"]
    assert trial.outcome == ("no_effect" if factor == 10 else "worse")
    assert any(toy.same(states[trial.step - 1], states[step]) for step in range(trial.step, 351))
    assert toy.logged(pilot, "lr")[350] == 1e-3 and toy.verified(pilot)


def test_dropout_and_weight_decay_are_scaled_for_the_run_only():
    model = toy.network(dropout=0.2)
    optimizer = sgd(model, weight_decay=0.1)
    rule = {"metric": "lr", "above": 0}
    policy = {"when": rule, "do": [{"scale_dropout": 2}, {"scale_weight_decay": 3}], "limit": 1}
    with toy.wrap(model, optimizer, policies=policy) as pilot:
        toy.train(pilot, model, optimizer, 1)
        before = model[0].weight.detach().clone()
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()
        assert model[3].p == 0.4
    torch.testing.assert_close(model[0].weight.data, before * (1 - 0.1 * 0.3))
    assert model[3].p == 0.2 and optimizer.param_groups[0]["weight_decay"] == 0.1


def test_weights_unfrozen_mid_run_are_rolled_back_too():
    model = toy.network()
    model[0].requires_grad_(False)
    initial = model[0].weight.detach().clone()
    optimizer = sgd(model)

    def plant(step, x, y):
        model[0].requires_grad_(step > 40)
        toy.poison(model, 50)(step, x, y)

    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 50, before=plant)
    assert pilot.decisions[0].restored_step == 25 and torch.equal(model[0].weight, initial)


@autopilot.register
class TooGood(autopilot.Detector):
    class Settings(autopilot.Detector.Settings):
        below: float = 0.0

    name = "too_good"

    def check(self, seen):
        if seen.metrics["loss"] < self.settings.below:
            return self.found(seen, "the loss is suspiciously low", "Look for a leak.")
        return None


@autopilot.register
class ZeroBias(autopilot.Action):
    name = "zero_bias"
    layer: int

    def apply(self, run, decision):
        run.model[self.layer].bias.data.zero_()


@pytest.mark.parametrize("layer", [4, 99])
def test_a_users_detector_and_action_work_from_yaml(layer, tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "tracker: none\ndetectors: {too_good: {below: 0.7}}\n"
        f"policies: [{{when: too_good, do: [skip_step, zero_bias: {layer}], limit: 1}}]\n"
    )
    model = toy.network()
    optimizer = sgd(model)
    with autopilot.wrap(model, optimizer, config="mine.yaml") as pilot:
        while not pilot.decisions:
            toy.train(pilot, model, optimizer, 1, first=pilot.steps + 1)
    assert pilot.decisions[0].actions == ["skip_step", "zero_bias"] and toy.verified(pilot)
    if layer == 4:
        assert not model[4].bias.any()
    else:  # it fails, and training goes on
        assert "zero_bias failed (IndexError" in toy.warnings(pilot)[0]
        assert pilot.decisions[0].outcome == "no_effect"


def test_targets_that_shift_for_good_are_learned():
    """Gradients explode and the loss diverges, and both detectors must come to accept it."""
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    with toy.wrap(model, sgd(model, 0.05)) as pilot:
        for step in range(500):
            x = torch.randn(8, 4)
            y = x[:, :1] + 0.3 * torch.randn(8, 1) + 30 * (step >= 200)
            pilot.step(lambda batch: (model(batch[0]) - batch[1]).square().mean(), (x, y))
    assert model.bias.item() == pytest.approx(30, abs=0.3)
    assert toy.logged(pilot, "lr")[500] == 0.05
    assert not any(decision.restored_step for decision in pilot.decisions) and toy.verified(pilot)
