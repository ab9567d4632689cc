"""Differentially private training is only watched, and its un-noised values stay at home."""

import sys
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import autopilot
from autopilot import trackers
from tests import toy
from tests.trackers.support import new_store

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ORDERS = ["wrap first", "make_private first"]


@cache
def _opacus():
    return import_module("opacus")


@pytest.fixture(autouse=True)
def opacus_for_this_test_only():
    """While it is imported, every run waits for its first update to begin the journal."""
    sys.modules["opacus"] = _opacus()
    yield
    del sys.modules["opacus"]


def private_objects(order, rate=0.1, **config):
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), rate)
    pilot = toy.wrap(model, optimizer, **config) if order == "wrap first" else None
    model, optimizer, loader = (
        _opacus()
        .PrivacyEngine(accountant="rdp")
        .make_private(
            module=model,
            optimizer=optimizer,
            data_loader=DataLoader(TensorDataset(*toy.batch(0, rows=120)), batch_size=2),
            noise_multiplier=1.0,
            max_grad_norm=1.0,
        )
    )
    if order == "make_private first":
        pilot = toy.wrap(model, optimizer, **config)
    return pilot, model, optimizer, loader


def train(order, rate=0.1, before=None, **config):
    """Sampling two rows on average draws some empty batches."""
    pilot, model, optimizer, loader = private_objects(order, rate, **config)
    for step, data in enumerate(loader, start=1):
        optimizer.zero_grad()
        toy.loss_of(model)((before and before(step, *data)) or data).backward()
        optimizer.step()
    if pilot:
        pilot.close()
    return pilot, toy.weights(model)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("rate", [0.1, 30.0])
def test_it_keeps_the_bits_of_the_bare_run(order, rate):
    pilot, weights = train(order, rate, defaults="bold")
    assert toy.same(weights, train(None, rate)[1]) and toy.verified(pilot)
    assert not any(d.intervention or d.detector == "nan" for d in pilot.decisions)


@pytest.mark.parametrize("order", ORDERS)
def test_not_even_a_bad_batch_is_skipped(order):
    pilot, weights = train(order, before=toy.bad_batches(*range(20, 25)))
    assert [d.actions for d in pilot.decisions if d.detector == "nan"] == [["mute"]]
    assert all(value.isnan().all() for value in weights.values())


@pytest.mark.parametrize("order", ORDERS)
def test_its_own_policies_act_and_tell_nobody_why(order, hook):
    policy = {"when": {"metric": "loss", "above": 0.1, "after_step": 59}, "do": "stop"}
    pilot, _ = train(order, policies=policy, tracker="mlflow", notify=hook.url)
    assert pilot.should_stop and toy.verified(pilot)
    assert [(sent["event"], sent["cause"]) for sent in hook.received] == [("stopped", "")]
    with pytest.raises(autopilot.AutopilotError, match="private"):
        trackers.sync(pilot.run_dir)
    assert not Path("mlflow.db").exists() and not (pilot.run_dir / "trackers.json").exists()


@pytest.mark.parametrize("order", ORDERS)
def test_a_step_that_would_leave_out_the_noise_is_refused(order):
    pilot, model, _, _ = private_objects(order)
    with pilot, pytest.raises(autopilot.AutopilotError, match="noise"):
        pilot.step(toy.loss_of(model), toy.batch(1))


def test_a_run_that_turns_private_stops_publishing():
    from mlflow import MlflowClient

    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    store = new_store("mlflow.db")
    with toy.wrap(model, optimizer, tracker={"mlflow": {"uri": store}}, close_seconds=120) as pilot:
        toy.train(None, model, optimizer, 3)
        private = _opacus().optimizers.DPOptimizer(
            optimizer, noise_multiplier=1.0, max_grad_norm=1.0, expected_batch_size=32
        )
        toy.train(None, _opacus().GradSampleModule(model), private, 5)
    client = MlflowClient(store)
    (run,) = client.search_runs([one.experiment_id for one in client.search_experiments()])
    sent = client.get_metric_history(run.info.run_id, "autopilot/loss")
    assert pilot.steps == 8 and max(point.step for point in sent) == 3
