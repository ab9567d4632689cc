import pytest
import torch
from torch import nn

from autopilot import diagnostics
from autopilot.errors import AutopilotError
from tests.diagnostics.kit import Apply, classify, mlp, rows, stateful_mlp, untouched


def test_gradient_stats_predict_the_real_update():
    model = stateful_mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(AutopilotError, match="no gradients"):
        diagnostics.gradient_stats(model)
    classify(model)(rows()).backward()
    with untouched(model, optimizer):
        row = diagnostics.gradient_stats(model, optimizer)["head.weight"]
    weight, before = model.head.weight, model.head.weight.detach().clone()
    optimizer.step()
    assert row["std"] == pytest.approx(weight.grad.std(correction=0).item())
    assert row["max"] == weight.grad.max().item()
    assert row["update_ratio"] == pytest.approx(((weight - before).norm() / before.norm()).item())


def test_statistics_survive_huge_and_non_finite_values():
    model = nn.Linear(3, 1)
    model.weight.grad = torch.tensor([[3e38, -3e38, torch.nan]])
    table = diagnostics.gradient_stats(model)
    assert (table["weight"]["std"], table["weight"]["non_finite"]) == (pytest.approx(3e38), 1)
    assert table["bias"]["mean"] is None


def test_activations_are_measured_before_an_in_place_change():
    model = mlp(act=nn.ReLU(inplace=True), drop=nn.Dropout(), log=Apply(torch.log))
    x, _ = rows()
    with untouched(model):
        table = diagnostics.activation_stats(model, model, x)
    assert table["first"]["min"] == model.first(x).min().item() < 0
    assert table["act"]["zeros"] == (model.first(x) <= 0).float().mean().item()
    assert table["drop"]["non_finite"] == 0 < table["log"]["non_finite"]


def test_dead_neurons_by_weight_and_by_activation():
    model = mlp()
    model.first.weight.data[:4] = 0
    model.first.bias.data[:8] = -100
    assert diagnostics.dead_neurons(model)["first"]["dead"] == 4
    assert diagnostics.dead_neurons(model, classify(model), rows(), rows())["act"]["share"] == 0.25
    with pytest.raises(AutopilotError, match="at least one batch"):
        diagnostics.dead_neurons(model, model)


def test_memory_report():
    model = nn.Linear(512, 512, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(512)).sum().backward()
    optimizer.step()
    sizes = {row["what"]: row["MiB"] for row in diagnostics.memory_report(model, optimizer)}
    assert sizes["parameters on cpu"] == sizes["gradients on cpu"] == 1
    assert sizes["optimizer state on cpu"] == pytest.approx(2, abs=0.001)
    assert 4 < sizes["this process"] < sizes["host total"]


def test_batch_summary_prints_long_and_hostile_names_as_text():
    long = "very_long_name_" * 4
    batch = {long: [torch.tensor([1.0, torch.inf, 3.0])], "\x1b[2J": torch.ones(2, 3).bool()}
    table = diagnostics.batch_summary(batch | {"text": ["a"]})
    assert [(row["shape"], row["mean"], row["non_finite"]) for row in table] == [
        ((3,), pytest.approx(2), 1),
        ((2, 3), 1, 0),
    ]
    assert long in str(table) and "\x1b" not in str(table)
    assert max(map(len, str(table).splitlines())) <= 80
