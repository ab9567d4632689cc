"""An action on any key of the parameter groups is one class, shown here with Adam's betas."""

import pytest
import torch

import autopilot
from autopilot import journal
from autopilot.engine.overrides import Overrides
from autopilot.engine.registry import ACTIONS
from autopilot.journal.verify import replay
from autopilot.loop.hyperparams import HyperparamOverride
from autopilot.state.objects import TrainingObjects
from tests import toy

AT_STEP_5 = {"when": {"metric": "loss", "above": 0, "after_step": 4}, "limit": 1}


class SetBeta2(autopilot.Action):
    """Sets the decay of Adam's second moment."""

    name = "set_beta2"
    needs = "betas"

    beta2: float

    def plan(self, context):
        context.overrides.set("betas", (None, self.beta2))
        return f"set beta2 to {self.beta2:g}"


@pytest.fixture(autouse=True)
def registered():
    autopilot.register(SetBeta2)
    yield
    del ACTIONS[SetBeta2.name]


def parts():
    model = toy.network()
    optimizer = torch.optim.Adam(model.parameters())
    return model, optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=40)


def train(until, before=None, **policy):
    model, optimizer, scheduler = parts()
    policies = [AT_STEP_5 | {"do": {"set_beta2": 0.5}} | policy]
    config = toy.QUIET | {
        "defaults": False,
        "policies": policies,
        "checkpoint": {"every_steps": 10},
    }
    options = {"config": config, "run_dir": "run", "resume": True}
    with autopilot.wrap(model, optimizer, scheduler, **options) as pilot:
        for step in pilot.batches(range(pilot.steps + 1, until + 1)):
            toy.train(pilot, model, optimizer, 1, scheduler, before, first=step)
            assert optimizer.param_groups[0]["betas"][1] == 0.999
    return pilot, model


def test_it_holds_under_a_scheduler_and_a_resume_and_replays():
    train(10)
    _, model = train(20)

    by_hand, optimizer, scheduler = parts()  # which cycles beta1, and goes on doing so
    toy.train(None, by_hand, optimizer, 5, scheduler)
    (group,) = optimizer.param_groups
    group["betas"] = (group["betas"][0], 0.5)
    toy.train(None, by_hand, optimizer, 15, scheduler, first=6)
    assert toy.same(toy.weights(model), toy.weights(by_hand))

    (decision,) = (r for r in journal.read("run") if isinstance(r, autopilot.Decision))
    assert (decision.step, decision.effects["betas"]) == (5, [None, 0.5])
    result = replay(journal.read("run"))
    assert result.verified and {check.result for check in result.checks} == {"passed"}


def test_a_failed_trial_takes_it_back():
    def wrong_labels(step, x, y):
        return (x, (y + 1) % 3) if step > 25 else None

    trial = {"when": AT_STEP_5["when"] | {"after_step": 24}, "trial": 10}
    pilot, _ = train(30, wrong_labels, **trial)
    assert "betas" in pilot.state_dict()["engine"]["overrides"]["groups"]
    pilot, _ = train(39, wrong_labels, **trial)
    assert pilot.decisions[0].outcome in ("no_effect", "worse")
    assert pilot.state_dict()["engine"]["overrides"]["groups"] == {}


def test_it_is_refused_for_an_optimizer_without_the_key():
    model = toy.network()
    policy = AT_STEP_5 | {"do": {"set_beta2": 0.5}}
    with pytest.raises(autopilot.ConfigError, match="betas"):
        toy.wrap(model, torch.optim.SGD(model.parameters(), 0.1), policies=[policy])


def test_tensors_stay_tensors_and_a_scale_comes_on_top_of_a_value():
    model = toy.network()
    own = (torch.tensor(0.75), torch.tensor(0.875))
    optimizer = torch.optim.Adam(model.parameters(), 0.5, betas=own)
    hyperparams, overrides = (
        HyperparamOverride(TrainingObjects.of(model, optimizer, None, None)),
        Overrides(),
    )
    overrides.set("betas", (None, 0.5))
    overrides.scale("betas", 0.5)
    hyperparams.override_groups(0.5, overrides.groups)
    (group,) = optimizer.param_groups
    assert [beta.item() for beta in group["betas"]] == [0.375, 0.25] and group["lr"] == 0.25
    hyperparams.restore_groups()
    assert [beta.item() for beta in group["betas"]] == [0.75, 0.875] and group["lr"] == 0.5
