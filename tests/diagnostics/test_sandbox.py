from pathlib import Path

import pytest
import torch
from torch import nn

from autopilot import diagnostics
from autopilot.diagnostics import model_state
from autopilot.diagnostics.preflight import preflight
from tests.diagnostics.kit import classify, diagnoser_of, mlp, rows, untouched


class Restless(nn.Module):
    """Changes itself in its forward pass, as codebooks and momentum encoders do."""

    def __init__(self, change, trainable):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(32), trainable)
        self.change = change

    def forward(self, x):
        with torch.no_grad():
            self.change(self)
        return x + self.shift


CHANGES = {
    "in place": lambda m: m.shift.mul_(0.9),
    "a view of its data": lambda m: m.shift.data[:4].add_(0.1),
    "out": lambda m: torch.mul(m.shift, 0.9, out=m.shift.data),
    "foreach": lambda m: torch._foreach_mul_([m.shift], 0.9),
    "new data": lambda m: setattr(m.shift, "data", m.shift * 0.9),
    "new parts": lambda m: setattr(m, "late", nn.Linear(1, 1)),
}


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_changes_its_own_weights_is_put_back(change, trainable):
    model, batch = mlp(odd=Restless(CHANGES[change], trainable)), rows(4)
    optimizer, loss_fn = torch.optim.Adam(model.parameters()), classify(model)
    with untouched(model):
        found = diagnoser_of(model, optimizer, Path()).explain(
            "stall", 1, loss_fn=loss_fn, batch=batch
        )
        diagnostics.activation_stats(model, loss_fn, batch)
        assert trainable or preflight(model, optimizer, loss_fn, batch).ok
    assert "rerun_failed" not in found


def test_only_the_weights_that_are_written_are_copied(monkeypatch):
    copied = []
    monkeypatch.setattr(model_state, "_host_copy", lambda t: copied.append(t.shape) or t.clone())
    model = nn.Sequential(nn.Embedding(5, 8, max_norm=0.1), mlp())
    with untouched(model):
        diagnostics.activation_stats(model, model, torch.arange(5))
    assert copied == [(5, 8)]


def test_explaining_dead_units_does_not_advance_spectral_norm():
    model = mlp(odd=nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32)))
    classify(model)(rows()).backward()
    with untouched(model):
        diagnoser_of(model, torch.optim.SGD(model.parameters()), Path()).explain("dead_neurons", 1)
