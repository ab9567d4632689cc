"""A trial of a hyperparameter search keeps the hyperparameters under test."""

import sys
from types import SimpleNamespace

import optuna
import pytest
import torch
from sklearn.base import BaseEstimator
from sklearn.model_selection import GridSearchCV, cross_val_score

from autopilot.loop import run_kinds
from tests import toy

RATES = [0.01, 0.1, 3.0]
ONE_SPLIT = [([0], [1])]


def fit(rate, wrapped=True, before=None, **config):
    """A regression, which overflows at the highest of the `RATES`. Returns its loss and pilot."""
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), rate)
    pilot = toy.wrap(model, optimizer, **config) if wrapped else None
    for step in range(150):
        x, _ = (before and before(step, *toy.batch(step))) or toy.batch(step)
        optimizer.zero_grad()
        loss = (model(x) - x[:, :3]).square().mean()
        loss.backward()
        optimizer.step()
    if pilot:
        pilot.close()
    return loss.nan_to_num(1e9, 1e9).item(), pilot


class Regressor(BaseEstimator):
    def __init__(self, rate=0.1, wrapped=True):
        self.rate, self.wrapped = rate, wrapped

    def fit(self, x):
        self.loss_, _ = fit(self.rate, self.wrapped)
        return self

    def score(self, x):
        return -self.loss_


def bare_losses():
    return [fit(rate, wrapped=False)[0] for rate in RATES]


def test_a_grid_search_gets_the_bare_scores():
    search = GridSearchCV(Regressor(), {"rate": RATES}, cv=ONE_SPLIT, refit=False).fit([0, 1])
    assert list(-search.cv_results_["mean_test_score"]) == bare_losses()


def test_plain_cross_validation_is_rescued():
    assert cross_val_score(Regressor(RATES[-1]), [0, 1], cv=ONE_SPLIT)[0] > -0.1


@pytest.mark.parametrize("preset", [True, "cautious", "bold"])
def test_a_study_gets_the_bare_values(preset):
    study = optuna.create_study()
    study.optimize(lambda trial: fit(RATES[trial.number], defaults=preset)[0], n_trials=3)
    assert [trial.value for trial in study.trials] == bare_losses()


def test_a_trial_lasts_from_ask_to_tell():
    study = optuna.create_study()
    trial = study.ask()
    loss, pilot = fit(RATES[-1])
    assert loss == 1e9 and pilot.decisions[-1].actions == ["mute"] and toy.verified(pilot)
    study.tell(trial, loss)
    assert not run_kinds.in_trial()


def test_the_overflow_of_a_diverging_trial_is_not_taken_for_a_bad_batch(monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "a1b2")
    _, pilot = fit(RATES[-1])
    assert [d.actions for d in pilot.decisions if d.detector == "nan"] == [["mute"]]


def test_a_trial_whose_own_weights_cause_a_streak_of_nans_diverges(monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "a1b2")
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    limit = model[4].weight.norm().item() * 1.5  # as where a logit overflows float16
    model.register_forward_hook(
        lambda _, args, out: out * (torch.nan if model[4].weight.norm() > limit else 1)
    )
    with toy.wrap(model, optimizer) as pilot:
        toy.train(None, model, optimizer, 200)
    assert model[4].weight.isnan().all() and toy.verified(pilot)


@pytest.mark.parametrize("tuned", [False, True])
def test_a_ray_train_worker_is_a_trial_if_it_reports_to_tune(monkeypatch, tuned):
    """Stands in for the two modules of Ray that a worker has loaded."""
    reporter = type("TuneReportCallback", (), {})
    run = SimpleNamespace(run_config=SimpleNamespace(callbacks=[reporter()] if tuned else None))
    context = SimpleNamespace(get_train_context=lambda: SimpleNamespace(train_run_context=run))
    monkeypatch.setitem(sys.modules, "ray.train.v2._internal.execution.context", context)
    tune = SimpleNamespace(TuneReportCallback=reporter)
    monkeypatch.setitem(sys.modules, "ray.tune.integration.ray_train", tune)
    assert run_kinds.in_trial() == tuned


def test_a_sweeps_trial_drops_a_bad_batch_and_obeys_its_own_policies(monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "a1b2")
    loss, pilot = fit(0.1, before=toy.bad_batches(40))
    assert loss < 0.1 and toy.acts(pilot) == [(41, "nan", ["skip_step"])]
    cut = {"when": ["nan", "divergence"], "do": ["rollback", {"scale_lr": 0.03}]}
    assert fit(RATES[-1], policies=cut)[0] < 0.1
