"""Overfitting alerts and keeps the best weights. It stops only where that was asked for."""

import pytest
import torch

from autopilot.config.loading import load_config
from autopilot.scan.findings import scan
from tests import toy

V = [1 + 0.1 * abs(epoch - 3) for epoch in range(30)]
STOP = {"policies": {"when": "overfitting", "do": ["restore_best", "stop"]}}
BOLD = {"defaults": "bold"}


class Run:
    """Trains a real model, and reports the given validations."""

    def __init__(self, val_losses, accuracies=None, apart=False, **config):
        self.model = model = toy.network()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        self.pilot = pilot = toy.wrap(model, optimizer, **config)
        self.weights = []
        for epoch, val_loss in enumerate(val_losses):
            if pilot.should_stop:
                break
            toy.train(pilot, model, optimizer, 10, first=10 * epoch)
            self.weights.append(toy.weights(model))
            other = {"val_accuracy": accuracies[epoch]} if accuracies else {}
            pilot.observe(val_loss=val_loss, **({} if apart else other))
            if apart:
                pilot.observe(**other)

    def best_file(self):
        return torch.load(self.pilot.run_dir / "best.pt", weights_only=True)


def test_by_default_it_alerts_and_writes_the_best_weights_at_once():
    run = Run(V)
    assert toy.same(run.best_file(), run.weights[3])
    run.pilot.close()
    assert [d.actions for d in run.pilot.decisions] == [["alert"]]
    assert toy.same(toy.weights(run.model), Run(V, defaults=False).weights[-1])


@pytest.mark.parametrize("config", [{}, BOLD], ids=["default", "bold"])
def test_grokking_runs_on_and_its_best_weights_are_the_late_ones(config):
    run = Run([3 + 0.5 * epoch for epoch in range(15)] + [4, 1, 0.1, 0.11], **config)
    run.pilot.close()
    assert [d.actions for d in run.pilot.decisions] == [["alert"]]
    assert toy.same(run.best_file(), run.weights[-2])


@pytest.mark.parametrize("config", [BOLD, STOP], ids=["bold", "policy"])
@pytest.mark.parametrize("apart", [False, True])
def test_it_stops_only_once_no_other_metric_improves(config, apart):
    rising = Run(
        V, [0.5 + 0.005 * epoch - 0.008 * (epoch % 3) for epoch in range(30)], apart, **config
    )
    assert rising.pilot.decisions == []
    falling = Run(V, [1 / val_loss for val_loss in V], apart, **config)
    assert falling.pilot.should_stop and toy.same(toy.weights(falling.model), falling.weights[3])


def test_bold_does_not_go_back_to_weights_that_are_worse_by_another_metric():
    run = Run(V, [min(0.45 + 0.02 * epoch, 0.68) for epoch in range(30)], **BOLD)
    assert [d.actions for d in run.pilot.decisions] == [["stop"]] and len(run.weights) > 13
    assert toy.same(toy.weights(run.model), run.weights[-1])
    assert toy.same(run.best_file(), run.weights[3])


def scanned(losses, val_losses):
    pairs = zip(losses, val_losses, strict=True)
    rows = [{"val_loss": val_loss} | ({"loss": loss} if loss else {}) for loss, val_loss in pairs]
    return scan(enumerate(rows), load_config(BOLD)).findings


def test_early_noise_in_a_log_is_no_overfitting():
    assert scanned([9, 80, 40, 20, 12, 19, 18, 20, 13], [80, 41, 22, 13, 19, 21, 20, 23, 12]) == []
    assert scanned([None] * 10, [2.0, 1.5, 1.1, 0.8, 0.6, 0.7, 0.8, 0.9, 0.6, 0.5]) == []
