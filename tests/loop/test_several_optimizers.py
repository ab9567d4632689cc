"""Optimizers that train one model together are one run: one rollback, reported once."""

import copy
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import autopilot
from tests import toy


class Job:
    """Muon for the matrices and AdamW for the rest, with a scheduler each."""

    def __init__(self, style, scaled=False, resume=False, second=None, **config):
        self.model = model = toy.network()
        self.optimizers = [
            torch.optim.Muon([p for p in model.parameters() if p.ndim == 2], 0.01),
            torch.optim.AdamW([p for p in model.parameters() if p.ndim < 2], 0.01),
        ]
        self.schedulers = [torch.optim.lr_scheduler.StepLR(o, 7, 0.9) for o in self.optimizers]
        self.scaler = torch.amp.GradScaler("cpu", 256.0, enabled=scaled)
        pairs = {
            None: [],
            "list": [(self.optimizers, self.schedulers)],
            "each": list(zip(self.optimizers, self.schedulers, strict=True)),
        }[style]
        self.pilots = [
            autopilot.wrap(
                model,
                *pair,
                scaler=self.scaler,
                config=toy.QUIET | config | ((second or {}) if index else {}),
                run_dir=f"run-{index}",
                resume=resume,
            )
            for index, pair in enumerate(pairs)
        ]

    def train(self, steps, before=None, clip=None):
        for step in steps:
            data = toy.batch(step)
            data = (before and before(step, *data)) or data
            self.model.zero_grad()
            self.scaler.scale(toy.loss_of(self.model)(data)).backward()
            for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
                if clip:
                    self.scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip)
                self.scaler.step(optimizer)
                scheduler.step()
            self.scaler.update()
        return self

    def close(self):
        for pilot in self.pilots:
            pilot.close()
        return toy.weights(self.model)

    def state(self):
        return copy.deepcopy(
            [self.model.state_dict(), [o.state_dict()["state"] for o in self.optimizers]]
        )


STYLES = pytest.mark.parametrize("style", ["list", "each"])


@STYLES
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("clip", [None, "loop", "config"])
def test_a_healthy_run_keeps_its_bits(style, scaled, clip):
    job = Job(style, scaled, clip_norm=0.05 if clip == "config" else None)
    weights = job.train(range(30), clip=0.05 if clip == "loop" else None).close()
    assert toy.same(weights, Job(None, scaled).train(range(30), clip=clip and 0.05).close())
    assert [(pilot.steps, pilot.decisions) for pilot in job.pilots] == [(30, [])] * len(job.pilots)
    assert max(toy.logged(job.pilots[0], "grad_norm").values()) < 5
    assert toy.warnings(job.pilots[0]) == [] and toy.verified(job.pilots[0])


@STYLES
@pytest.mark.parametrize("broken", [0, 1])
@pytest.mark.parametrize(("fault", "target"), [(8, 0), (40, 25)])
def test_damage_to_either_rolls_both_back_once(style, broken, fault, target, capsys):
    job = Job(style)
    kept = job.train(range(target)).state()
    job.train(range(target, fault))
    job.optimizers[broken].param_groups[0]["params"][0].data.fill_(torch.nan)
    torch.testing.assert_close(job.train([fault]).state(), kept, rtol=0, atol=0)
    job.close()
    assert [decision.restored_step for decision in job.pilots[-1].decisions] == [target]
    assert capsys.readouterr().err.count("rolled back") == 1 and toy.verified(job.pilots[0])


def test_two_runs_join_in_a_script_that_has_imported_deepspeed(monkeypatch):
    monkeypatch.setattr("autopilot.pilot.deepspeed_engines", mock.Mock(is_imported=lambda: True))
    monkeypatch.setattr("autopilot.backends.deepspeed_engines._waiting", mock.Mock())
    model = toy.network()
    first, second = (torch.optim.SGD(model[i].parameters(), 0.1) for i in (0, -1))
    config = toy.QUIET
    for _ in range(2):  # the second time is a resume, which knows that the two belong together
        with (
            autopilot.wrap(model, first, config=config, run_dir="a", resume=True) as pilot,
            autopilot.wrap(model, second, config=config, run_dir="b", resume=True) as other,
        ):
            for step in range(3):
                model.zero_grad()
                toy.loss_of(model)(toy.batch(step)).backward()
                first.step(), second.step()
    assert pilot.steps == other.steps == 6


@STYLES
def test_a_resume_restores_every_optimizer_and_scheduler(style):
    def run(folder, stops):
        with pytest.MonkeyPatch.context() as patch:
            folder.mkdir(), patch.chdir(folder)
            for stop in stops:
                job = Job(style, resume=True)
                steps = range(job.pilots[0].steps, stop)
                weights = job.train(steps, toy.poison(job.model, 10, 45)).close()
            assert len(job.pilots[0].decisions) == 2 and toy.verified(job.pilots[0])
        return weights

    assert toy.same(run(Path("whole").absolute(), [50]), run(Path("parts").absolute(), [20, 50]))


def test_pilots_with_different_policies_stay_apart_and_say_so():
    job = Job("each", second={"defaults": False})
    job.train(range(3)).close()
    assert job.pilots[0].run_dir != job.pilots[1].run_dir
    assert "their policies differ" in toy.warnings(job.pilots[0])[0]


def test_pilot_step_steps_them_all():
    job = Job("list")
    for step in range(5):
        job.pilots[0].step(toy.loss_of(job.model), toy.batch(step))
    assert toy.same(job.close(), Job(None).train(range(5)).close())


def train_gan(wrap, poisoned=()):
    torch.manual_seed(0)
    gan = nn.ModuleList([nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 4)), nn.Linear(4, 1)])
    generator, critic = gan
    optimizers = [torch.optim.Adam(part.parameters(), 1e-3) for part in gan]
    pilots, losses = wrap(gan, optimizers), []
    for step in range(12):
        if step in poisoned:
            generator[0].weight.data[0, 0] = torch.nan
        fake = generator(torch.randn(16, 2))
        critic.zero_grad()
        loss = critic(torch.randn(16, 4)).exp().mean() + (-critic(fake.detach())).exp().mean()
        loss.backward()
        optimizers[1].step()
        generator.zero_grad()
        critic(fake).exp().mean().backward()  # through a graph from before the critic's step
        optimizers[0].step()
        losses.append(loss.item())
    for pilot in pilots:
        pilot.close()
    return toy.weights(gan), pilots, losses


def test_the_networks_of_a_gan_stay_apart_even_in_one_module():
    _, pilots, _ = train_gan(lambda gan, optimizers: [toy.wrap(gan, o) for o in optimizers])
    assert pilots[0].run_dir != pilots[1].run_dir
    assert [len(toy.logged(pilot, "loss")) for pilot in pilots] == [12, 12]


def test_optimizers_that_take_turns_are_one_run_if_given_as_a_list():
    def together(gan, optimizers):
        return [toy.wrap(gan, optimizers)]

    weights, (pilot,), losses = train_gan(together)
    assert toy.same(weights, train_gan(lambda *_: [])[0])
    assert list(toy.logged(pilot, "loss").values()) == pytest.approx(losses)
    weights, (pilot,), _ = train_gan(together, poisoned=[5])
    assert [decision.restored_step for decision in pilot.decisions] == [0]
    assert all(tensor.isfinite().all() for tensor in weights.values())


class Sharpness(torch.optim.Optimizer):
    """Sharpness-aware minimization, with the methods that its usual implementation has."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base_optimizer = torch.optim.SGD(self.param_groups, 0.1, momentum=0.9)
        self.parameters = self.param_groups[0]["params"]

    @torch.no_grad()
    def first_step(self):
        self.before = [p.clone() for p in self.parameters]
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters])
        for parameter in self.parameters:
            parameter += 0.05 * parameter.grad / norm
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for parameter, before in zip(self.parameters, self.before, strict=True):
            parameter.copy_(before)
        self.base_optimizer.step()
        self.zero_grad()


def test_sam_is_guarded_at_its_real_update():
    def run(wrapped, poisoned=()):
        model = toy.network()
        optimizer = Sharpness(model.parameters())
        pilot = wrapped and toy.wrap(model, optimizer)
        for step in range(45):
            toy.poison(model, *poisoned)(step, None, None)
            for half in (optimizer.first_step, optimizer.second_step):
                toy.loss_of(model)(toy.batch(step)).backward()
                half()
        if pilot:
            pilot.close()
            assert pilot.steps == 45
            assert [decision.restored_step for decision in pilot.decisions] == [25] * len(poisoned)
        return model

    assert toy.same(toy.weights(run(True)), toy.weights(run(False)))
    assert toy.val_loss(run(True, poisoned=[40])) < 0.5
